"""Diagnoses what a run is waiting for, as a state and a sentence. The rules are tried in order of severity."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollstream.store.tasks.ledger import Breaker
from rollstream.util.formatting import counted, duration, one_line, size

StatusFields = Mapping[str, Any]
"""The dict that `monitoring.status.status` returns, or one of the tasks in it."""

STATES = ("failed", "stopped", "done", "idle", "stalled", "starting", "paused", "running")


class Diagnosis(NamedTuple):
    """A run's state, and a sentence that explains it."""

    state: str
    """One of STATES."""
    sentence: str


def diagnose(run: StatusFields) -> Diagnosis:
    """Return the diagnosis of the first rule that applies to a run's status."""
    for rule in (
        _failed_or_stopped,
        _silent_service,
        _storage_problem,
        _missing_service,
        _breaker_tripped,
        _engine_stalled,
        _weights_not_ready,
        _starting_up,
        _nothing_queued,
        _missing_actors,
        _admission_paused,
    ):
        if found := rule(run):
            return found
    return Diagnosis("running", _describe_wait(run))


def _failed_or_stopped(run: StatusFields) -> Diagnosis | None:
    if run["error"]:
        return Diagnosis("failed", run["error"])
    if not run["stopped"]:
        return None
    if run["pending"]:
        return Diagnosis("stopped", f"the run is stopped with {counted(run['pending'], 'task')} pending")
    if run["lost"]:
        missing = f"{counted(run['lost'], 'task')} missing"
        return Diagnosis("stopped", f"the run is stopped with {missing}: resume it, or see `rollstream verify CONFIG`")
    return Diagnosis("done", "all tasks are done") if run["ended"] else Diagnosis("stopped", "the run is stopped")


def _silent_service(run: StatusFields) -> Diagnosis | None:
    """Diagnose a service that does not answer its supervisor, which lists those that others need first."""
    for process in run["processes"]:
        if process["role"] == "supervisor" and (troubles := process["detail"].get("troubles")):
            return Diagnosis("stalled", troubles[0])
    return None


def _storage_problem(run: StatusFields) -> Diagnosis | None:
    if run["full"]:
        return Diagnosis("paused", f"paused: {run['full']}; nothing is lost, and the run goes on once there is room")
    if run["lost"] and not run["pending"]:
        remedy = "submit the same batches again; `rollstream verify CONFIG` lists them"
        return Diagnosis("stalled", f"the run has lost {counted(run['lost'], 'task')}: {remedy}")
    return None


def _missing_service(run: StatusFields) -> Diagnosis | None:
    if not run["pending"]:
        return None
    roles = {process["role"] for process in run["processes"]}
    if not run["leading"] and run["pending"] > run["scoring"]:
        if "scheduler" in roles:
            return Diagnosis("starting", "a scheduler is about to take the lead")
        if "supervisor" in roles:
            return Diagnosis("starting", "Ray and the scheduler are starting")
        return Diagnosis("stalled", "no scheduler is alive")
    if "pipeline" not in roles and (run["scoring"] or run["held"] == "archive"):
        return Diagnosis("stalled", f"no pipeline is alive, and {counted(run['scoring'], 'group')} cannot be scored")
    jobs = sum(process["detail"].get("jobs", 0) for process in run["processes"] if process["role"] == "pipeline")
    if jobs and "scorer" not in roles:
        return Diagnosis("stalled", f"no scorer is alive to take the {counted(jobs, 'scoring job')}")
    return None


def _breaker_tripped(run: StatusFields) -> Diagnosis | None:
    return Diagnosis("paused", Breaker(**run["breaker"]).explain()) if run["breaker"] else None


def _engine_stalled(run: StatusFields) -> Diagnosis | None:
    stalled = [p for p in run["processes"] if p["role"] == "engine" and p["detail"].get("stalled")]
    if not stalled:
        return None
    name, detail = stalled[0]["name"], stalled[0]["detail"]
    return Diagnosis("stalled" if detail["needs_restart"] else "running", f"{name}: {detail['stalled']}")


def _weights_not_ready(run: StatusFields) -> Diagnosis | None:
    weights = run["weights"]
    if weights["lost"]:
        return Diagnosis("stalled", weights["lost"])
    if weights["loading"] and run["engines"]["healthy"]:
        return Diagnosis("running", f"the engines are taking version {weights['loading'][-1]} of the weights")
    if run["held"] == "rewind":
        return Diagnosis("paused", "paused: the trainer is taking the run back to an earlier step")
    if run["held"] == "weights":
        return Diagnosis(
            "paused", f"paused: the run waits for publish_weights with the weights of step {run['sealed']}"
        )
    if weights["asleep"]:
        return Diagnosis("paused", "paused: the engines sleep while the trainer has their GPUs, until publish_weights")
    return None


def _starting_up(run: StatusFields) -> Diagnosis | None:
    """Diagnose a stack that is still starting and has no tasks.

    `rs.start` waits for every engine and runner before its caller can submit, so the lack of tasks is not the cause.
    """
    if run["pending"] or run["notes"]["runners"] == 0 or all(p["role"] != "supervisor" for p in run["processes"]):
        return None
    if not run["leading"]:
        return Diagnosis("starting", "Ray and the scheduler are starting")
    return _unready_actors(run, require_all=True)


def _nothing_queued(run: StatusFields) -> Diagnosis | None:
    if run["pending"]:
        return None
    if run["ended"]:
        return Diagnosis("done", "all tasks are done")
    if run["notes"]["feeding"] and all(process["role"] != "feeder" for process in run["processes"]):
        return Diagnosis("stalled", "no feeder is alive to submit the rest of the config's tasks")
    if run["notes"]["feeder"]:
        return Diagnosis("starting", f"no tasks are queued yet; the feeder says: {run['notes']['feeder']}")
    step = run["next_step"]
    if run["trainer"] and run["unsealed"] and step["missing"]:
        lack = f"step {step['number']} lacks {counted(step['missing'], 'group')}"
        return Diagnosis("idle", f"{lack} and no tasks are queued: submit more, or call end_of_data")
    return Diagnosis("idle", "no tasks are queued")


def _missing_actors(run: StatusFields) -> Diagnosis | None:
    """Diagnose tasks that still need generating while there is no healthy runner or engine."""
    if run["pending"] == run["scoring"]:
        return None
    if run["notes"]["runners"] == 0:
        return Diagnosis("paused", "paused: the runners are scaled to 0")
    return _unready_actors(run, require_all=False)


def _unready_actors(run: StatusFields, *, require_all: bool) -> Diagnosis | None:
    """Diagnose engines or runners that are not up. One healthy actor of each role is enough, unless `require_all`."""
    starting = {process["role"] for process in run["processes"] if process["state"] == "starting"}
    for role, activity in (("engine", "loading"), ("runner", "starting")):
        actors = run[f"{role}s"]
        if actors["healthy"] and not (require_all and role in starting):
            continue
        if run["notes"]["placement"]:
            return Diagnosis("stalled", run["notes"]["placement"])
        who = f"the {role} is" if actors["count"] == 1 else f"the {role}s are"
        again = f" again, after {counted(actors['restarts'], 'restart')}" if actors["restarts"] else ""
        losses = (p["detail"].get("last_loss") for p in run["processes"] if p["role"] == role)
        cause = next((f": {loss}" for loss in losses if loss), "")
        return Diagnosis("starting", f"{who} {activity}{again}{cause}")
    return None


def _admission_paused(run: StatusFields) -> Diagnosis | None:
    """Diagnose a pause in admission, but only if none of the awaited tasks has been admitted.

    Pacing keeps tasks queued most of the time in a healthy run, so by itself it explains nothing.
    """
    awaited = run["batch"]["tasks"] if "batch" in run else run["oldest"]
    all_scoring = run["held"] == "pipeline" and not run["running"]
    if not all_scoring and (not run["held"] or any(task["seconds"] is not None for task in awaited)):
        return None
    held = run["bytes"] + run["journal_bytes"] + run["other_bytes"]
    usage = f"{size(held)} (pipeline.max_bytes is {size(run['max_bytes'])})"
    if run["held"] == "journals":
        return Diagnosis("paused", f"paused: Redis holds {usage}, most of it in the journals of running samples")
    if run["held"] == "pipeline":
        waiting = counted(run["scoring"], "group")
        return Diagnosis("paused", f"paused: Redis holds {usage}, and rewards or operators have {waiting} to finish")
    if run["held"] == "archive" or not run["trainer"]:
        return Diagnosis("paused", f"paused: the archive has yet to take {usage}")
    unacked = ""
    if steps := run["trainer"]["unacknowledged"]:
        unacked = f"; {counted(steps, 'step')} not acknowledged"
        if (age := run["trainer"]["oldest_seconds"]) is not None:
            unacked += f", the oldest ready for {duration(age)}"
    if run["held"] == "backpressure":
        return Diagnosis("paused", f"paused for backpressure: Redis holds {usage}{unacked}")
    weights = f"the engines have the weights of step {run['weights_step']}"
    return Diagnosis(
        "paused", f"paused for staleness: {weights}, and step {run['limit'] + 1} waits for publish_weights{unacked}"
    )


def _describe_wait(run: StatusFields) -> str:
    """Return a sentence on the task that the chosen batch, the next step or else the whole run is waiting for."""
    if "batch" in run and run["batch"]["tasks"]:
        who, waits = f"batch {run['batch']['id']!r}", run["batch"]
    elif run["trainer"] and run["next_step"]["tasks"]:
        who, waits = f"step {run['next_step']['number']}", run["next_step"]
    elif run["oldest"]:
        first = run["oldest"][0]
        return f"the oldest task is {first['task']!r} of batch {first['batch']!r}, {describe_task(first)}"
    else:
        return "tasks are about to be admitted"
    first = waits["tasks"][0]
    of = "" if waits is run.get("batch") else f" of batch {first['batch']!r}"
    more = f", and for {waits['missing'] - 1:,} more" if waits["missing"] > 1 else ""
    return f"{who} waits for task {first['task']!r}{of}, {describe_task(first)}{more}"


def describe_task(task: StatusFields) -> str:
    """Describe what one of the tasks in a run's status is doing."""
    state: str = {"scoring": "being scored", "retrying": "waiting for a retry"}.get(task["state"]) or task["state"]
    if task["state"] == "running":
        state += f" for {duration(task['seconds'])} on {task['runner']}"
    elif task["seconds"] is not None:
        state += f", {duration(task['seconds'])} after its admission"
    notes = [f"attempt {task['attempt']}"] if task["attempt"] > 1 and task["state"] == "running" else []
    if task.get("waiting_for"):
        notes.append(f"waiting for {one_line(str(task['waiting_for']), 100)}")
    if task["last_failure"]:
        notes.append(f"last failure: {one_line(task['last_failure'], 100)}")
    return f"{state} ({'; '.join(notes)})" if notes else state
