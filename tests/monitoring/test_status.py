"""The status names each thing that a run can wait for."""

import asyncio
import json
import re
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest

from rollstream import Task
from rollstream.cli.display.report import report
from rollstream.engines.sim import SimEngine
from rollstream.monitoring.status import status
from rollstream.runners.runner import Runner
from rollstream.store.registry import Process, this_process
from tests.support.rig import tasks
from tests.support.waiting import eventually

QUICK = {"heartbeat": 2}


def hanging(name="slow", **data):
    return Task(id=name, prompt="?", data={"hang": True} | data)


async def says(store, pattern, **options):
    """Wait until the status's sentence matches `pattern`, and return that status."""
    sentences = []

    async def matches():
        snapshot = await status(store, **options)
        sentences[:] = [snapshot["waiting_for"]]
        return re.fullmatch(pattern, snapshot["waiting_for"]) and snapshot

    try:
        return await eventually(matches, limit=30)
    except AssertionError:
        pytest.fail(f"it says {sentences[0]!r}, not {pattern!r}")


@pytest.fixture(autouse=True)
def fast_heartbeats(monkeypatch):
    monkeypatch.setattr("rollstream.scheduler.leader.HEARTBEAT_INTERVAL", 0.02)


async def test_a_run_without_services(open_store):
    store = await open_store()
    assert (await says(store, "no tasks are queued"))["state"] == "idle"
    await store.batches.submit("b", tasks(3))
    assert (await says(store, "no scheduler is alive"))["state"] == "stalled"
    await store.registry.heartbeat([this_process("supervisor")])
    await says(store, "Ray and the scheduler are starting")
    await store.registry.heartbeat([Process("scheduler", "other", "host", 1, "standby")])
    await says(store, "a scheduler is about to take the lead")
    assert (await says(store, "the run is stopped with 3 tasks pending", stopped=True))["processes"] == []
    await store.control.fatal_error.set("engine-policy-0 could not start")
    assert (await says(store, "engine-policy-0 could not start"))["state"] == "failed"


async def test_a_feeder_that_has_gone_silent_before_the_end_is_named(open_store):
    store = await open_store()
    await store.notes.feeding.set(True)
    assert (await says(store, "no feeder is alive to submit .*"))["state"] == "stalled"
    await store.registry.heartbeat([this_process("feeder")])
    await says(store, "no tasks are queued")


async def test_a_stack_that_is_starting_says_so_though_no_task_is_queued(open_store):
    store = await open_store()
    await store.registry.heartbeat([this_process("supervisor")])
    await says(store, "Ray and the scheduler are starting")
    await store.leases.lead("me", 600)
    actors = [Process("runner", "r", "host", 1), Process("engine", "a", "host", 2)]
    await store.registry.heartbeat([*actors, Process("engine", "b", "host", 3, "starting")])
    await says(store, "the engines are loading")
    await store.registry.heartbeat([Process("engine", "b", "host", 3)])
    await says(store, "no tasks are queued")


async def test_a_host_whose_clock_is_behind_is_not_taken_for_dead(open_store, monkeypatch):
    store, behind = await open_store(), time.time() - 3600
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(time, "time", lambda: behind)
        await store.registry.heartbeat([this_process("pipeline")])
    assert [process["role"] for process in (await status(store))["processes"]] == ["pipeline"]
    monkeypatch.setattr("rollstream.store.registry.HEARTBEAT_TIMEOUT", -1)
    assert (await status(store))["processes"] == []


async def test_a_failure_gives_away_no_password(rig, workflow):
    started = await rig(workflow=workflow, scheduler={"backoff": 600})
    await started.run.submit([Task(prompt="?", data={"fail": "postgres://me:hush@localhost"})])
    await says(started.store, r".*last failure: ValueError: postgres://me:\*\*\*@localhost\)")
    await started.store.control.fatal_error.set("cannot open http://me:hush@localhost")
    assert "hush" not in json.dumps(await says(started.store, "cannot open .*"))


@pytest.mark.parametrize(
    ("part", "sentence"), [(SimEngine, "the engine is loading"), (Runner, "the runners are starting")]
)
async def test_actors_that_are_not_ready(rig, monkeypatch, part, sentence):
    monkeypatch.setattr(part, "start", lambda _: asyncio.Event().wait())
    started = await rig()
    await started.run.submit(tasks(1))
    assert (await says(started.store, sentence))["state"] == "starting"


async def test_no_pipeline(rig):
    started = await rig()
    await started.kill_service("pipeline")
    await started.store.registry.heartbeat([], [this_process("pipeline").name])
    await started.run.submit(tasks(2))
    await says(started.store, "no pipeline is alive, and 2 groups cannot be scored")


async def test_a_task_that_never_returns_is_named_with_its_runners_live_state(rig, workflow):
    started = await rig(workflow=workflow, scheduler=QUICK)
    await started.run.submit([*tasks(7), hanging(phase="\x1b[2Jsearching")], "first")
    await started.run.submit([hanging("later"), hanging("last")], "second")

    await says(started.store, r"the oldest task is 'slow' of batch 'first', running for \d+ s on runner-\d")
    await says(started.store, r"batch 'second' waits for task 'later', running .*, and for 1 more", batch="second")

    async def reported():
        snapshot = await status(started.store)
        return snapshot["runners"] == {"count": 2, "healthy": 2, "in_flight": 3, "restarts": 0} and snapshot

    snapshot = await eventually(reported)
    assert [task["task"] for task in snapshot["oldest"]] == ["slow", "later", "last"]
    assert re.search(r"task 'slow', \d+ s, attempt 1, .*1 sample left, phase=\\x1b\[2Jsearching", report(snapshot))
    assert "\x1b" not in report(snapshot)
    assert json.loads(json.dumps(snapshot))["processes"][0].keys() >= {"role", "host", "pid"}


async def test_a_replaced_runner_is_counted(rig):
    started = await rig()
    await started.roll(tasks(4))
    await eventually(lambda: len(started.scheduler.leader.dispatcher.runners) == 2)
    await started.live("runner")[0].kill()

    async def runners():
        return (await status(started.store))["runners"] == {"count": 2, "healthy": 2, "in_flight": 0, "restarts": 1}

    await eventually(runners)


async def test_a_failing_task_is_named_with_its_failure(rig, workflow):
    started = await rig(workflow=workflow, scheduler={"backoff": 600})
    await started.run.submit([Task(id="bad", prompt="?", data={"fail": "no\nsandbox"})], "b")
    await says(started.store, r".*'bad' of batch 'b', waiting for a retry, .* \(last failure: ValueError: no sandbox\)")


async def test_a_step_names_its_own_straggler_and_not_a_later_steps(rig, workflow):
    started = await rig(workflow=workflow, training={"groups_per_step": 4, "max_staleness": 1})
    await started.run.submit([hanging(), *tasks(5), hanging("of step 2")], "b")

    await eventually(lambda: _is(started.store, "unsealed", 5))
    snapshot = await says(started.store, r"step 1 waits for task 'slow' of batch 'b', running for \d+ s on runner-\d")
    assert [task["task"] for task in snapshot["next_step"]["tasks"]] == ["slow"]


async def test_a_step_that_is_a_batch_names_its_task(rig, workflow):
    started = await rig(workflow=workflow, training={})
    await started.roll(tasks(2))
    await started.run.submit([*tasks(2), hanging()], "b")
    await says(started.store, r"step 2 waits for task 'slow' of batch 'b', running for \d+ s on runner-\d")


async def test_a_step_that_no_task_will_fill(rig):
    started = await rig(training={"groups_per_step": 4})
    await started.roll(tasks(5))
    await says(started.store, "step 2 lacks 3 groups and no tasks are queued: submit more, or call end_of_data")
    await started.run.end_of_data()
    assert (await says(started.store, "all tasks are done"))["state"] == "done"


async def test_staleness(rig):
    started = await rig(training={"groups_per_step": 2, "max_staleness": 1})
    await started.run.submit(tasks(9), "b")
    sentence = (
        "paused for staleness: the engines have the weights of step 0, and step 3 waits for publish_weights; "
        r"2 steps not acknowledged, the oldest ready for \d+ s"
    )
    assert (await says(started.store, sentence))["state"] == "paused"
    await says(started.store, sentence, batch="b")


async def test_backpressure_shows_depth_and_age(rig):
    started = await rig(training={"groups_per_step": 2}, pipeline={"max_bytes": 100})
    await started.roll(tasks(2))
    await started.history.flush(timeout=60)
    await started.run.submit(tasks(2))
    await says(
        started.store,
        r"paused for backpressure: Redis holds \d+ \w+ \(pipeline.max_bytes is 100 bytes\); "
        r"1 step not acknowledged, the oldest ready for \d+ s",
    )


async def test_an_archive_that_lags(rig, monkeypatch):
    monkeypatch.setattr("rollstream.pipeline.archiver.Archiver.run", lambda _: asyncio.Event().wait())
    started = await rig(pipeline={"max_bytes": 100})
    await started.roll(tasks(2))
    await started.run.submit(tasks(2))
    await says(started.store, r"paused: the archive has yet to take \d+ \w+ .*")


async def test_weights_that_are_loading_and_then_the_version_that_each_runner_calls(rig, monkeypatch):
    go, load = asyncio.Event(), SimEngine.load

    async def slow_load(*args):
        await go.wait()
        await load(*args)

    monkeypatch.setattr(SimEngine, "load", slow_load)
    started = await rig(scheduler=QUICK)
    await started.run.publish_weights(None, step=1, wait=False)
    await says(started.store, "the engines are taking version 1 of the weights")
    go.set()

    async def versions():
        processes = (await status(started.store))["processes"]
        return [process["detail"]["version"] for process in processes if process["role"] == "runner"] == [1, 1]

    await eventually(versions)


async def test_weights_that_are_gone(rig):
    started = await rig()
    await started.run.publish_weights({"w": np.ones(4, np.float32)}, step=1)
    shutil.rmtree(started.config.dir / "weights")
    await started.live("engine")[0].kill()
    assert (await says(started.store, r"version 1 \(step 1\) cannot be loaded again.*"))["state"] == "stalled"


async def test_engines_that_sleep_for_the_trainer(rig):
    started = await rig(engine={"colocate": True}, training={"groups_per_step": 2, "max_staleness": 0})
    await started.run.submit(tasks(4))
    await says(started.store, "paused: the engines sleep while the trainer has their GPUs, until publish_weights")


async def test_what_other_services_report_is_shown(open_store):
    store = await open_store()
    await store.notes.feeder.set("reading train.parquet")
    await says(store, "no tasks are queued yet; the feeder says: reading train.parquet")
    await store.batches.submit("b", tasks(1))
    await store.leases.lead("me", 600)
    await store.notes.placement.set("engine-policy-0 is waiting for a node")
    await says(store, "engine-policy-0 is waiting for a node")
    await store.control.runner_count.set(0)
    await says(store, "paused: the runners are scaled to 0")
    await store.registry.heartbeat([Process("pipeline", "pipeline", "host", 1, detail={"jobs": 3})])
    await says(store, "no scorer is alive to take the 3 scoring jobs")


async def test_a_full_disk(rig, monkeypatch):
    monkeypatch.setattr("rollstream.store.capacity.shutil.disk_usage", lambda _: SimpleNamespace(free=0, total=1 << 40))
    started = await rig()
    await says(
        started.store, "paused: the disk of .* is full .*; nothing is lost, and the run goes on once there is room"
    )


async def test_what_an_operator_drops_is_shown_beside_what_is_delivered(rig, workflow, monkeypatch):
    monkeypatch.setattr("rollstream.store.registry.HEARTBEAT_INTERVAL", 0.02)
    started = await rig(workflow=workflow, pipeline={"operators": ["zero_variance"]})
    await started.roll([*tasks(3, n=2), Task(prompt="?", n=1, sampling={"max_tokens": 30})])

    async def counted():
        snapshot = await status(started.store)
        return snapshot["operators"].get("zero_variance", {}).get("groups") == 4 and snapshot

    snapshot = await eventually(counted)
    assert snapshot["mean_length"] == {"delivered": 8, "filtered": 30}
    assert re.search(r"delivered +3 +6 +8.0\nfiltered +1 +1 +30.0\n\n.*\nzero_variance +4 +1 +0 ", report(snapshot))


async def test_a_wait_that_times_out_names_its_own_batchs_task(rig, workflow):
    started = await rig(workflow=workflow)
    await started.run.submit([hanging("other")])
    batch = await started.run.submit([hanging("mine")], "b")
    await says(started.store, "batch 'b' waits for task 'mine', running.*", batch="b")
    with pytest.raises(TimeoutError, match="waits for task 'mine'"):
        await batch.wait(timeout=0)


async def test_it_reads_as_little_with_thousands_in_flight_as_with_ten(open_store):
    store = await open_store(training={"groups_per_step": 4, "max_staleness": 10_000})
    epoch, seen, call = await store.leases.lead("me", 600), {}, store.client.call
    replies = []

    async def recording(*command):
        replies.append(await call(*command))
        return replies[-1]

    read = []
    for count in (10, 3000):
        await store.batches.submit(str(count), tasks(count))
        seen = (await store.leases.admit(epoch, seen, count, 1)).seen
        store.client.call = recording
        snapshot = await status(store)
        store.client.call = call
        read.append(len(repr(replies)))
        replies.clear()
    assert snapshot["running"] == 3010 and read[1] < 1.2 * read[0]


async def _is(store, name, value):
    return getattr(await store.ledger(), name) == value
