"""A trainer beside engines: the turns that they take, the cache that it frees, and the warning of a shared card."""

import asyncio

import pytest

import rollstream as rs
from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.engines.sim import SimEngine
from rollstream.errors import RollstreamError
from rollstream.monitoring.waiting import Wait
from tests.support.gpus import uuid
from tests.support.rig import tasks
from tests.support.waiting import eventually

SYNCHRONOUS = {"groups_per_step": 2, "max_staleness": 0}


@pytest.fixture
def starts(monkeypatch):
    """Return a semaphore that each start of an engine takes from, whose `begun` counts those starts."""

    async def start(engine):
        permits.begun += 1
        await permits.acquire()
        return await real(engine)

    permits, real = asyncio.Semaphore(0), SimEngine.start
    permits.begun = 0
    monkeypatch.setattr(SimEngine, "start", start)
    return permits


def replicas(rig):
    leader = rig.scheduler.leader
    return [replica for _, replica in sorted(leader.actors.replicas.items()) if replica.id.model] if leader else []


async def heartbeat(rig):
    """Report the engines now, as the leader does once a second."""
    await rig.store.registry.heartbeat([replica.process() for replica in replicas(rig)])


async def until_up(rig, count):
    await eventually(lambda: sum(replica.state == "up" for replica in replicas(rig)) == count)
    await heartbeat(rig)


async def test_connecting_to_a_colocated_run_waits_for_every_engine(rig, starts, monkeypatch):
    async def check(wait):
        checks.append(wait._what)

    checks = []
    rig = await rig(engine={"colocate": True, "count": 2}, training=SYNCHRONOUS)
    starts.release()
    await until_up(rig, 1)
    monkeypatch.setattr(Wait, "check", check)
    connecting = asyncio.ensure_future(rs.connect_async(rig.config.redis, name=rig.config.name, timeout=0.01))
    await eventually(lambda: len(checks) > 1 or connecting.done())
    assert not connecting.done() and "the colocated engines to start" in checks[0]
    starts.release()
    await until_up(rig, 2)
    await (await connecting).close()


async def test_connecting_raises_if_the_colocated_engines_cannot_start(rig, starts):
    rig = await rig(engine={"colocate": True}, training=SYNCHRONOUS)
    await eventually(lambda: starts.begun)
    await rig.store.control.fatal_error.set("out of memory")
    with pytest.raises(RollstreamError, match="the run has stopped: out of memory"):
        await rs.connect_async(rig.config)


async def test_connecting_does_not_wait_for_engines_that_are_not_colocated(rig, starts):
    rig = await rig(training=SYNCHRONOUS)
    await eventually(lambda: starts.begun)
    await (await asyncio.wait_for(rs.connect_async(rig.config), 60)).close()


async def test_connecting_does_not_wait_for_engines_that_no_scheduler_will_start(open_store, redis_url, caplog):
    store = await open_store(engine={"colocate": True}, training=SYNCHRONOUS)
    await (await rs.connect_async(redis_url, name=store.name, timeout=0.05)).close()
    assert "has no scheduler" in caplog.text


@pytest.mark.parametrize("count", [1, 2])
async def test_an_engine_that_dies_in_the_trainers_step_is_replaced_at_the_next_publication(rig, starts, count):
    for _ in range(count + 1):
        starts.release()
    rig = await rig(engine={"colocate": True, "count": count}, training=SYNCHRONOUS)
    await rig.run.submit(tasks(4))
    early, late = (rig.run.reader(rank=rank, world_size=2).steps(timeout=30) for rank in range(2))
    await anext(early)
    await rig.live("engine")[0].kill()
    await eventually(lambda: any(replica.waits_for_trainer for replica in replicas(rig)) or starts.begun > count)
    await heartbeat(rig)
    # Neither a rank that comes later nor a restarted trainer may wait for that engine, which waits for them.
    assert (await anext(late)).number == 1
    await (await asyncio.wait_for(rs.connect_async(rig.config), 30)).close()
    assert starts.begun == count

    await rig.run.publish_weights(None, step=1, timeout=30)
    step = await anext(early)
    assert set(step.to_numpy()["versions"].max(1)) == {1}
    assert [actor.target.report()["asleep"] for actor in rig.live("engine")] == [True] * count


async def test_an_engine_that_dies_in_the_last_step_is_replaced_for_an_eval(rig):
    rig = await rig(engine={"colocate": True}, training=SYNCHRONOUS)
    await rig.run.submit(tasks(2))
    await rig.run.end_of_data()
    step = await anext(rig.run.reader().steps(timeout=30))
    await rig.live("engine")[0].kill()
    await eventually(lambda: any(replica.waits_for_trainer for replica in replicas(rig)))
    await step.ack()
    assert (await rig.roll(tasks(1), kind="eval")).outcomes["evaluated"] == 1


async def test_no_engine_frees_its_memory_while_another_starts(rig, starts):
    starts.release()
    rig = await rig(engine={"colocate": True, "count": 2}, training=SYNCHRONOUS)
    await rig.roll(tasks(2))
    sync = rig.scheduler.leader.dispatcher.weights
    await sync._reconcile(await eventually(lambda: sealed_view(rig)))
    assert not any(actor.target.report()["asleep"] for actor in rig.live("engine"))
    starts.release()
    await anext(rig.run.reader().steps(timeout=30))


async def sealed_view(rig):
    view = await rig.store.weights.view()
    return view if view.sealed else None


async def test_a_rank_that_does_not_publish_frees_its_cache_when_another_begins_to(rig, cuda):
    rig = await rig(engine={"colocate": True}, training=SYNCHRONOUS)
    await rig.run.submit(tasks(2))
    cuda.used, cuda.cached = {1}, True
    steps = rig.run.reader(rank=1, world_size=2).steps(timeout=30)
    await anext(steps)
    assert not cuda.cached
    cuda.cached = True
    await rig.store.weights.mark_writing(60)
    await eventually(lambda: not cuda.cached, 30)
    # That mark may have been left by the last step's publication, so this step's must free the cache again.
    cuda.cached = True
    await rig.kill_service("scheduler")  # The version then stays `loading` for as long as the test needs.
    await rig.store.weights.publish(1)
    await eventually(lambda: not cuda.cached, 30)
    await steps.aclose()


async def on_cards(rig, shares):
    """Have the engine of each model report this share of GPU 1."""
    await until_up(rig, len(shares))
    for model, share in shares.items():
        target = rig.actors.actors[ActorId(ReplicaId.engine(model, 0), 1)].target
        target.gpus = {uuid(1): share}
        [replica] = (each for each in replicas(rig) if each.id.model == model)
        replica.heartbeat = target.describe()
    await heartbeat(rig)


@pytest.mark.parametrize(
    ("colocate", "shares", "used", "named"),
    [
        (False, {"policy": 1}, 1, "engine-policy-0"),
        (False, {"policy": 1}, 0, None),
        (False, {"policy": 0.5}, 1, None),
        (False, {"policy": 0.5, "judge": 0.5}, 1, "engine-judge-0 and engine-policy-0"),
        (True, {"policy": 1}, 1, None),
        (True, {"policy": 0, "judge": 1}, 1, "engine-judge-0"),
    ],
)
async def test_a_trainer_on_an_engines_card_is_warned_once(rig, cuda, caplog, colocate, shares, used, named):
    models = {model: {"kind": "sim"} for model in shares.keys() - {"policy"}}
    rig = await rig(engine={"colocate": colocate}, models=models, training=SYNCHRONOUS)
    await on_cards(rig, shares)
    await rig.run.end_of_data()
    cuda.used, cuda.cached, reader = {used}, True, rig.run.reader()
    for _ in range(2):
        assert [step async for step in reader.steps(timeout=30)] == []
    warnings = [message for message in caplog.messages if "also uses" in message]
    assert [f"the trainer uses {uuid(1)}, which {named} also" in each for each in warnings] == [True] * bool(named)
    assert cuda.cached != colocate


async def test_connecting_warns_of_the_default_card_without_initialising_cuda(rig, cuda, machine, caplog):
    rig = await rig(training=SYNCHRONOUS)
    await on_cards(rig, {"policy": 1})
    for variables, device in [({}, None), ({"CUDA_VISIBLE_DEVICES": "1,2"}, 0), ({"LOCAL_RANK": "1"}, 1)]:
        machine(4, **variables)
        caplog.clear()
        await (await rs.connect_async(rig.config)).close()
        assert f"use cuda:{device}, {uuid(1)}" in caplog.text if device is not None else not caplog.text
