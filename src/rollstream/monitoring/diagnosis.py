"""Why a run is waiting, in a word and in a sentence. The rules are tried in order, gravest first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollstream.util.formatting import counted, duration, one_line, size

Facts = Mapping[str, Any]

STATES = ("failed", "stopped", "done", "idle", "stalled", "starting", "paused", "running")


class Diagnosis(NamedTuple):
    state: str
    """One of STATES."""
    sentence: str


def diagnose(run: Facts) -> Diagnosis:
    """`run` is the account that `status` gives."""
    for rule in (_over, _no_room, _missing_service, _weights, _coming_up, _nothing_queued, _missing_fleet, _paused):
        if found := rule(run):
            return found
    return Diagnosis("running", _awaited(run))


def _over(run: Facts) -> Diagnosis | None:
    if run["error"]:
        return Diagnosis("failed", run["error"])
    if not run["stopped"]:
        return None
    if run["pending"]:
        return Diagnosis("stopped", f"the run is stopped with {counted(run['pending'], 'task')} pending")
    return Diagnosis("done", "all tasks are done") if run["ended"] else Diagnosis("stopped", "the run is stopped")


def _no_room(run: Facts) -> Diagnosis | None:
    if run["full"]:
        return Diagnosis("paused", f"paused: {run['full']}; nothing is lost, and the run goes on once there is room")
    if run["lost"] and not run["pending"]:
        return Diagnosis("stalled", f"Redis lost {counted(run['lost'], 'unfinished task')}: submit their batches again")
    return None


def _missing_service(run: Facts) -> Diagnosis | None:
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


def _weights(run: Facts) -> Diagnosis | None:
    weights = run["weights"]
    if weights["lost"]:
        return Diagnosis("stalled", weights["lost"])
    if weights["loading"] and run["engines"]["healthy"]:
        return Diagnosis("running", f"the engines are taking version {weights['loading'][-1]} of the weights")
    if weights["asleep"]:
        return Diagnosis("paused", "paused: the engines sleep while the trainer has their GPUs, until publish_weights")
    return None


def _coming_up(run: Facts) -> Diagnosis | None:
    """`start` waits for the whole fleet before its caller can submit, so the lack of tasks is not the answer."""
    if run["pending"] or run["notes"]["runners"] == 0 or all(p["role"] != "supervisor" for p in run["processes"]):
        return None
    if not run["leading"]:
        return Diagnosis("starting", "Ray and the scheduler are starting")
    return _unready_fleet(run, whole=True)


def _nothing_queued(run: Facts) -> Diagnosis | None:
    if run["pending"]:
        return None
    if run["ended"]:
        return Diagnosis("done", "all tasks are done")
    if run["notes"]["feeder"]:
        return Diagnosis("starting", f"no tasks are queued yet; the feeder says: {run['notes']['feeder']}")
    step = run["next_step"]
    if run["trainer"] and run["unsealed"] and step["missing"]:
        lack = f"step {step['number']} lacks {counted(step['missing'], 'group')}"
        return Diagnosis("idle", f"{lack} and no tasks are queued: submit more, or call end_of_data")
    return Diagnosis("idle", "no tasks are queued")


def _missing_fleet(run: Facts) -> Diagnosis | None:
    if run["pending"] == run["scoring"]:
        return None
    if run["notes"]["runners"] == 0:
        return Diagnosis("paused", "paused: the runners are scaled to 0")
    return _unready_fleet(run, whole=False)


def _unready_fleet(run: Facts, *, whole: bool) -> Diagnosis | None:
    """One healthy engine and runner will do, unless the `whole` fleet is awaited."""
    starting = {process["role"] for process in run["processes"] if process["state"] == "starting"}
    for role, activity in (("engine", "loading"), ("runner", "starting")):
        fleet = run[f"{role}s"]
        if fleet["healthy"] and not (whole and role in starting):
            continue
        if run["notes"]["placement"]:
            return Diagnosis("stalled", run["notes"]["placement"])
        who = f"the {role} is" if fleet["count"] == 1 else f"the {role}s are"
        again = f" again, after {counted(fleet['restarts'], 'restart')}" if fleet["restarts"] else ""
        return Diagnosis("starting", f"{who} {activity}{again}")
    return None


def _paused(run: Facts) -> Diagnosis | None:
    """Pacing holds the queue back most of the time in a healthy run. It is the answer once nothing awaited moves."""
    awaited = run["batch"]["tasks"] if "batch" in run else run["oldest"]
    if not run["held"] or any(task["seconds"] is not None for task in awaited):
        return None
    held = f"{size(run['bytes'])} (pipeline.max_bytes is {size(run['max_bytes'])})"
    if run["held"] == "archive" or not run["trainer"]:
        return Diagnosis("paused", f"paused: the archive has yet to take {held}")
    unread = ""
    if steps := run["trainer"]["unacknowledged"]:
        unread = f"; {counted(steps, 'step')} not acknowledged"
        if (age := run["trainer"]["oldest_seconds"]) is not None:
            unread += f", the oldest ready for {duration(age)}"
    if run["held"] == "backpressure":
        return Diagnosis("paused", f"paused for backpressure: Redis holds {held}{unread}")
    weights = f"the engines have the weights of step {run['weights_step']}"
    return Diagnosis(
        "paused", f"paused for staleness: {weights}, and step {run['limit'] + 1} waits for publish_weights{unread}"
    )


def _awaited(run: Facts) -> str:
    if "batch" in run and run["batch"]["tasks"]:
        who, waits = f"batch {run['batch']['id']!r}", run["batch"]
    elif run["trainer"] and run["next_step"]["tasks"]:
        who, waits = f"step {run['next_step']['number']}", run["next_step"]
    elif run["oldest"]:
        first = run["oldest"][0]
        return f"the oldest task is {first['task']!r} of batch {first['batch']!r}, {doing(first)}"
    else:
        return "tasks are about to be admitted"
    first = waits["tasks"][0]
    of = "" if waits is run.get("batch") else f" of batch {first['batch']!r}"
    more = f", and for {waits['missing'] - 1:,} more" if waits["missing"] > 1 else ""
    return f"{who} waits for task {first['task']!r}{of}, {doing(first)}{more}"


def doing(task: Facts) -> str:
    """What one of the tasks that the account names is doing."""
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
