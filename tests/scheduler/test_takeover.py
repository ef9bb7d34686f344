"""What a new leader makes of the actors that it finds."""

import pytest

from rollstream.engines.host import EngineDiedError
from rollstream.store.tasks.leases import Leases
from tests.support.rig import tasks
from tests.support.waiting import eventually


async def depose(rig):
    await rig.kill_service("scheduler")
    await rig.scheduler.step_down(kill_actors=False)


async def until_up(rig, engines=1):
    await eventually(lambda: rig.scheduler.leader and len(rig.scheduler.leader.dispatcher.engines) == engines)


async def test_an_engine_that_broke_while_no_one_led_is_replaced_and_the_run_goes_on(rig):
    started = await rig()
    await started.roll(tasks(1))
    await depose(started)
    (broken,) = started.live("engine")

    def check():
        raise EngineDiedError("its core process has exited")

    broken.target._engine.check = check
    await started.start_scheduler("next")
    assert (await started.roll(tasks(4))).outcomes["delivered"] == 4
    await eventually(lambda: [str(actor.id) for actor in started.live("engine")] == ["engine-policy-0.2"], limit=30)


async def test_a_leader_that_wants_fewer_engines_does_not_wait_for_the_others(rig, make_config):
    started = await rig(engine={"count": 2})
    await until_up(started, engines=2)
    await depose(started)
    started.config = make_config(engine={"count": 1})
    started.scheduler = await started.start_scheduler("next")
    await until_up(started)

    assert [str(actor.id) for actor in started.live("engine")] == ["engine-policy-0.1"]
    # While an engine is expected, no version of the weights counts as served.
    assert not [actor for actor in started.scheduler.leader.dispatcher.unadopted if actor.replica.role == "engine"]


async def test_a_draining_runner_gets_no_new_work_from_the_next_leader(staged, stage):
    rig = await staged(runners={"count": 1})
    held = await rig.run.submit(stage.tasks("wait"))
    await eventually(lambda: stage.events("t0"))
    await depose(rig)
    (leaving,) = rig.live("runner")
    leaving.target.leaving = True
    batch = await rig.run.submit(stage.tasks("", prefix="u"))
    scheduler = await rig.start_scheduler("next")
    await eventually(lambda: scheduler.leader and scheduler.leader.dispatcher.runners)
    stage.open()

    assert [(await each.wait(60)).outcomes["delivered"] for each in (held, batch)] == [1, 1]
    assert leaving.target._served == 1 and stage.events("t0") == ["start", "end"]


async def test_runners_obey_a_leader_whose_redis_has_forgotten_earlier_ones(rig):
    started = await rig()
    await started.roll(tasks(1))
    client, first = started.store.client, started.scheduler.epoch
    for name in ("second", "third"):
        await depose(started)
        started.scheduler = await started.start_scheduler(name)
        started.services["scheduler"] = started.services.pop(name)
        await started.roll(tasks(1))
    await depose(started)
    await client.call("HSET", client.key("meta"), "epoch", first)

    await started.start_scheduler("fourth")
    assert (await (await started.run.submit(tasks(4))).wait(30)).outcomes["delivered"] == 4


async def test_an_error_in_the_loop_that_grants_leases_ends_the_scheduler_and_costs_no_task(staged, stage, monkeypatch):
    grant = Leases.grant

    async def grant_and_fail(self, epoch, grants):
        await grant(self, epoch, grants)
        raise ZeroDivisionError

    rig = await staged(scheduler={"retries": 0})
    with monkeypatch.context() as patch:
        patch.setattr(Leases, "grant", grant_and_fail)
        batch = await rig.run.submit(stage.tasks("", "", ""))
        with pytest.raises(ZeroDivisionError):
            await rig.services.pop("scheduler")
    await rig.scheduler.step_down(kill_actors=False)
    scheduler = await rig.start_scheduler("next")

    assert (await batch.wait(60)).outcomes["delivered"] == 3
    assert all(stage.events(task) == ["start", "end"] for task in ("t0", "t1", "t2"))
    await eventually(
        lambda: not any(load.jobs or load.samples.total() for load in scheduler.leader.assigner.loads.values())
    )
    assert not any(record.restarts for record in (await rig.store.registry.replicas()).values())
