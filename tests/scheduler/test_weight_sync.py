"""Weight sync, with real Redis and services, and `sim` in place of a model."""

import asyncio
import shutil
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from rollstream.engines.sim import SimEngine
from rollstream.errors import InputError, RollstreamError, WaitTimeoutError
from rollstream.wire.journal import Published, Refused
from tests.support.rig import tasks
from tests.support.waiting import eventually

WEIGHTS = {"w": np.ones(4, np.float32)}
SYNCHRONOUS = {"groups_per_step": 2, "max_staleness": 0}


class Blocker:
    """Blocks every call of one of `sim`'s methods until `go` is set, and counts the calls inside."""

    def __init__(self, monkeypatch, method):
        self.go, self.inside, self.most, real = asyncio.Event(), 0, 0, getattr(SimEngine, method)

        async def blocked(engine, *args):
            self.inside += 1
            self.most = max(self.most, self.inside)
            try:
                await self.go.wait()
                await asyncio.sleep(0.01)
                return await real(engine, *args)
            finally:
                self.inside -= 1

        monkeypatch.setattr(SimEngine, method, blocked)


def reports(rig):
    return [actor.target.report() for actor in rig.live("engine")]


def on_engines(rig):
    return [report["version"] for report in reports(rig)]


def kept(rig):
    return sorted(path.name.rpartition("-")[0] for path in (rig.config.dir / "weights").iterdir())


async def sampled_by(rig, count=4):
    before = len(await rig.delivered())
    await rig.roll(tasks(count))
    return {int(v) for group in (await rig.delivered())[before:] for v in group.experiences[0].versions}


async def all_up(rig):
    await eventually(
        lambda: rig.scheduler.leader and len(rig.scheduler.leader.dispatcher.engines) == rig.config.engine.count
    )
    return rig


async def test_tokens_name_the_version_and_only_the_weights_in_use_are_kept(rig):
    rig = await all_up(await rig(engine={"count": 2}))
    assert await sampled_by(rig) == {0}
    for step in (1, 2, 3):
        publication = await rig.run.publish_weights(WEIGHTS, step=step)
    assert (publication.version, publication.loaded, on_engines(rig)) == (3, True, [3, 3])
    assert publication.seconds > 0
    assert await sampled_by(rig) == {3}
    assert kept(rig) == ["step-3"]
    assert [r.step for r in await rig.history.records(0) if isinstance(r, Published)] == [1, 2, 3]


async def test_running_requests_finish_first_and_new_ones_wait_with_their_clocks_stopped(rig, monkeypatch):
    replies = Blocker(monkeypatch, "generate")
    rig = await rig()
    first = await rig.run.submit(tasks(1))
    await eventually(lambda: replies.inside)
    publication = await rig.run.publish_weights(None, step=1, wait=False)
    await eventually(lambda: reports(rig)[0]["paused"])
    second = await rig.run.submit(tasks(1))
    await eventually(lambda: reports(rig)[0]["requests"] == 2)
    with pytest.raises(WaitTimeoutError, match="version 1"):
        await publication.wait(timeout=0.01)
    replies.go.set()
    await publication.wait(), await first.wait(), await second.wait()
    assert [group.experiences[0].spans for group in await rig.delivered()] == [[(0, 8, 0)], [(0, 8, 1)]]


async def test_an_update_in_flight_waits_for_no_request(rig, monkeypatch):
    replies = Blocker(monkeypatch, "generate")
    rig = await rig()
    await rig.run.submit(tasks(1))
    await eventually(lambda: replies.inside)
    await rig.run.publish_weights(None, step=1, in_flight=True)
    assert (on_engines(rig), replies.inside) == ([1], 1)


@pytest.mark.parametrize(("rolling", "at_once"), [(True, 1), (False, 3)])
async def test_a_rolling_update_pauses_one_engine_at_a_time(rig, monkeypatch, rolling, at_once):
    loads = Blocker(monkeypatch, "load")
    rig = await all_up(await rig(engine={"count": 3}))
    publication = await rig.run.publish_weights(None, step=1, rolling=rolling, wait=False)
    await eventually(lambda: loads.inside == at_once)
    assert sum(report["paused"] for report in reports(rig)) == at_once
    loads.go.set()
    await publication.wait()
    assert (loads.most, on_engines(rig)) == (at_once, [1, 1, 1])


async def test_chosen_engines_alone_take_a_version_and_pacing_goes_by_the_oldest(rig):
    rig = await all_up(await rig(engine={"count": 2}))
    await rig.run.publish_weights(WEIGHTS, step=1)
    await rig.run.publish_weights(WEIGHTS, step=2, engines=[1])
    assert (on_engines(rig), kept(rig), (await rig.store.ledger()).weights_step) == ([1, 2], ["step-1", "step-2"], 1)
    await rig.run.publish_weights(WEIGHTS, step=3, engines=[0])
    assert (on_engines(rig), kept(rig), (await rig.store.ledger()).weights_step) == ([3, 2], ["step-2", "step-3"], 2)


async def test_a_replaced_engine_serves_nothing_until_it_is_current(rig, monkeypatch):
    rig = await rig()
    await rig.run.publish_weights(WEIGHTS, step=1)
    loads = Blocker(monkeypatch, "load")
    await rig.live("engine")[0].kill()
    await eventually(lambda: loads.inside)
    batch = await rig.run.submit(tasks(4))
    with pytest.raises(WaitTimeoutError):
        await batch.wait(timeout=0.1)
    loads.go.set()
    await batch.wait()
    assert {group.experiences[0].spans[0][2] for group in await rig.delivered()} == {1}


async def test_a_restarted_stack_comes_back_on_the_last_weights(rig):
    first = await rig()
    await first.run.publish_weights(WEIGHTS, step=1)
    await first.kill_service("scheduler")
    await first.actors.close()
    assert await sampled_by(await rig()) == {1}


async def test_a_new_leader_finishes_an_update_and_loads_nothing_twice(rig, monkeypatch):
    loads = Blocker(monkeypatch, "load")
    rig = await all_up(await rig(engine={"count": 2}))
    engines = rig.live("engine")
    publication = await rig.run.publish_weights(WEIGHTS, step=1, rolling=True, wait=False)
    await eventually(lambda: loads.inside)
    await rig.kill_service("scheduler")
    await rig.scheduler.step_down(kill_actors=False)
    second = await rig.start_scheduler("second")
    await eventually(lambda: second.leader and second.leader.actors.replicas)
    assert (await rig.store.ledger()).weights_step == 0
    loads.go.set()
    await publication.wait()
    assert (on_engines(rig), rig.live("engine"), (await rig.store.ledger()).weights_step) == ([1, 1], engines, 1)


async def test_an_engine_whose_weights_are_gone_serves_nothing_until_they_are_published_again(rig):
    rig = await rig()
    await rig.run.publish_weights(WEIGHTS, step=1)
    shutil.rmtree(rig.config.dir / "weights")
    await rig.live("engine")[0].kill()
    batch = await rig.run.submit(tasks(2))
    await eventually(lambda: [report for report in reports(rig) if report["paused"] and report["requests"] == 2])
    assert "version 1 (step 1) cannot be loaded again" in (await rig.store.weights.view()).serving.lost
    await rig.run.publish_weights(WEIGHTS, step=1)
    await batch.wait()
    assert {group.experiences[0].spans[0][2] for group in await rig.delivered()} == {2}


async def test_files_damaged_on_the_way_are_refused_before_any_engine_loads(rig):
    rig = await all_up(await rig(engine={"count": 2}))
    await rig.run.publish_weights(WEIGHTS, step=1)
    engines = rig.live("engine")
    await rig.kill_service("scheduler")
    publication = await rig.run.publish_weights(WEIGHTS, step=2, wait=False)
    (file,) = (rig.config.dir / "weights").glob("step-2-*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    await rig.start_scheduler("scheduler")
    with pytest.raises(RollstreamError, match=r"version 2 .* refused .* is damaged"):
        await publication.wait()
    await eventually(lambda: kept(rig) == ["step-1"])
    assert (await sampled_by(rig), rig.live("engine")) == ({1}, engines)
    assert [record.version for record in await rig.history.records(0) if isinstance(record, Refused)] == [2]


@pytest.mark.parametrize("earlier", [0, 1])
async def test_after_a_load_fails_every_engine_is_back_on_the_version_before(rig, monkeypatch, earlier):
    rig = await all_up(await rig(engine={"count": 2}))
    if earlier:
        await rig.run.publish_weights(WEIGHTS, step=1)
    real, tries = SimEngine.load, []

    async def second_fails(engine, folder, version):
        tries.append(version)
        if len(tries) == 2:
            raise MemoryError("no room")
        await real(engine, folder, version)

    monkeypatch.setattr(SimEngine, "load", second_fails)
    with pytest.raises(RollstreamError, match="no room"):
        await rig.run.publish_weights(WEIGHTS, step=2, rolling=True)
    await eventually(lambda: on_engines(rig) == [earlier, earlier])
    assert await sampled_by(rig) == {earlier}


async def test_a_bad_call_says_why_and_publishes_nothing(rig, tmp_path):
    rig = await rig()
    (mixed := tmp_path / "mixed").mkdir()
    for name in ("model", "model-00001-of-00001"):
        save_file(WEIGHTS, mixed / f"{name}.safetensors")
    for weights, options, message in [
        ({"w": np.array([1, np.nan])}, {}, "w holds NaN"),
        ({"model": WEIGHTS, "step": 3}, {}, "'model' is not one"),
        ([1, 2], {}, "not a list"),
        ("nowhere", {}, "not a folder"),
        (mixed, {}, "left from an earlier save"),
        (WEIGHTS, {"step": -1}, "0 or more"),
        (WEIGHTS, {"engines": [1]}, "no engine 1"),
        (WEIGHTS, {"engines": []}, "is empty"),
        (WEIGHTS, {"transport": "nccl"}, "`folder` or `ray`"),
    ]:
        with pytest.raises(InputError, match=message):
            await rig.run.publish_weights(weights, **{"step": 1} | options)
    assert (await rig.store.ledger()).version == 0
    assert not list(rig.config.dir.glob("weights/*"))


async def test_a_saved_adapter_is_merged_into_the_revision_that_the_engines_have(rig, monkeypatch, tmp_path):
    rig = await all_up(await rig())
    rig.config.engine.args = {"revision": "a", "trust_remote_code": True}
    save_file(WEIGHTS, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    load = Mock(side_effect=OSError("far enough"))
    monkeypatch.setitem(sys.modules, "peft", Mock())
    monkeypatch.setitem(sys.modules, "transformers", Mock())
    monkeypatch.setattr("rollstream.weights.architecture.model_classes", lambda _: [Mock(from_pretrained=load)])
    with pytest.raises(InputError, match="far enough"):
        await rig.run.publish_weights(tmp_path, step=1)
    assert load.call_args.kwargs == {"revision": "a", "trust_remote_code": True, "dtype": "auto"}


async def test_announcing_again_after_a_lost_reply_changes_nothing(open_store):
    store = await open_store()
    assert [await store.weights.publish(1, name) for name in ("a", "b", "a")] == [1, 2, 1]
    assert (await store.log.head()).position == 2


async def test_colocated_engines_sleep_while_the_trainer_has_a_step(rig):
    rig = await rig(engine={"count": 2, "colocate": True}, training=SYNCHRONOUS)
    await rig.run.submit(tasks(6))
    await rig.run.end_of_data()
    async for step in rig.run.reader().steps():
        assert [report["asleep"] for report in reports(rig)] == [True, True]
        assert set(step.to_numpy()["versions"].max(1)) == {step.number - 1}
        await rig.run.publish_weights(None, step=step.number, wait=step.number != 2)
        await step.ack()
    assert (step.number, [report["asleep"] for report in reports(rig)]) == (3, [False, False])


async def test_colocated_engines_finish_an_eval_before_they_sleep(rig):
    rig = await rig(engine={"colocate": True}, training=SYNCHRONOUS)
    await rig.run.submit(tasks(2))
    evals = await rig.run.submit(tasks(200), kind="eval")
    await anext(rig.run.reader().steps(timeout=60))
    assert (await evals.status()).pending == 0


async def test_an_engine_that_refuses_a_version_unharmed_goes_on_serving(rig, monkeypatch):
    async def refuse(*_):
        raise InputError("this server takes no weights")

    rig = await all_up(await rig())
    engines = rig.live("engine")
    monkeypatch.setattr(SimEngine, "load", refuse)
    with pytest.raises(RollstreamError, match="takes no weights"):
        await rig.run.publish_weights(WEIGHTS, step=1)
    assert (await sampled_by(rig), rig.live("engine")) == ({0}, engines)


async def test_a_colocated_engine_that_refuses_a_version_is_asleep_again(rig, monkeypatch):
    async def refuse(*_):
        raise InputError("this server takes no weights")

    rig = await rig(engine={"colocate": True}, training=SYNCHRONOUS)
    await rig.run.submit(tasks(2))
    await anext(rig.run.reader().steps(timeout=60))
    with monkeypatch.context() as patch, pytest.raises(RollstreamError, match="takes no weights"):
        patch.setattr(SimEngine, "load", refuse)
        await rig.run.publish_weights(WEIGHTS, step=1)
    assert [report["asleep"] for report in reports(rig)] == [True]
    await rig.run.publish_weights(WEIGHTS, step=1)
    assert await sampled_by(rig, 2) == {2}


async def test_a_sleeping_engine_is_woken_by_the_load_and_keeps_the_folder_to_wake_with(rig, monkeypatch):
    calls = []

    async def wake_and_load(engine, folder, version):
        calls.append(folder)
        await engine.load(folder, version)

    monkeypatch.setattr(SimEngine, "wake_and_load", wake_and_load)
    monkeypatch.setattr(SimEngine, "wake", Mock(side_effect=AssertionError("the old weights were woken first")))
    rig = await rig(engine={"colocate": True}, training=SYNCHRONOUS | {"weights": "delta"})
    await rig.run.submit(tasks(6))
    async for step in rig.run.reader().steps(timeout=60):
        assert all(folder.is_dir() for folder in calls[-1:])
        if step.number == 3:
            break
        await rig.run.publish_weights({"w": np.full(1000, step.number)}, step=step.number)
    assert len(calls) == 2 and calls[1].parent != calls[0].parent


async def test_an_engine_for_adapters_takes_no_full_weights_that_a_new_one_would_lack(rig):
    rig = await all_up(await rig(training={"weights": "adapter"}))
    version = await rig.store.weights.publish(1, "from-before-the-change", "folder")

    async def refusal():
        return (await rig.store.weights.versions([version]))[version].error

    assert "its kind is `full`, and `training.weights` is `adapter`" in await eventually(refusal)


def test_colocation_needs_a_trainer_that_takes_turns(make_config):
    with pytest.raises(InputError, match="max_staleness: 0"):
        make_config(engine={"colocate": True}, training={"max_staleness": 1})
