"""The actor manager and the leader, with actors in this process. test_processes.py does the same to real ones."""

import asyncio

import pytest

from rollstream.cluster import actors
from rollstream.cluster.ids import ReplicaId
from rollstream.errors import FencedError, RollstreamError
from rollstream.runners.runner import Runner
from tests.support.rig import tasks
from tests.support.waiting import eventually


def names(rig, prefix="runner"):
    return [str(actor.id) for actor in rig.live(prefix)]


async def test_a_lost_runner_is_replaced_and_its_loss_uses_no_attempt(staged, stage):
    rig = await staged(runners={"count": 1}, scheduler={"retries": 0})
    batch = await rig.run.submit(stage.tasks("wait"))
    await eventually(lambda: stage.events("t0"))
    await rig.live("runner")[0].kill()
    await eventually(lambda: stage.events("t0").count("start") == 2)
    stage.open()
    assert (await batch.wait(60)).outcomes["delivered"] == 1
    record = (await rig.store.registry.replicas())[ReplicaId.runner(0)]
    assert (record.incarnation, record.restarts, record.retired) == (2, 1, False)


async def test_a_request_whose_engine_dies_goes_on_with_its_replacement(staged, stage):
    rig = await staged(engine={"args": {"latency": 0.2}}, scheduler={"retries": 0})
    batch = await rig.run.submit(stage.tasks("", turns=3))
    await eventually(lambda: rig.live("engine") and rig.live("engine")[0].target.report()["requests"])
    await rig.live("engine")[0].kill()
    assert (await batch.wait(60)).outcomes["delivered"] == 1 and stage.events("t0") == ["start", "end"]


async def test_a_standby_adopts_running_work_and_the_old_leader_can_do_no_harm(staged, stage):
    rig = await staged(scheduler={"leader_ttl": 0.5})
    batch = await rig.run.submit(stage.tasks("wait", "wait"))
    await eventually(lambda: stage.events("t0") and stage.events("t1"))
    before, old_epoch = names(rig, ""), rig.scheduler.epoch
    standby = await rig.start_scheduler("standby")
    await rig.kill_service("scheduler")
    await eventually(lambda: standby.leader and len(standby.leader.dispatcher.runners) == 2)
    with pytest.raises(FencedError):
        await rig.scheduler.step_down(kill_actors=True)

    stage.open()
    assert (await batch.wait(60)).outcomes["delivered"] == 2 and standby.epoch > old_epoch
    assert stage.events("t0") == stage.events("t1") == ["start", "end"] and names(rig, "") == before


async def test_a_lease_that_was_granted_but_never_sent_is_taken_back(rig, monkeypatch):
    dropped = []

    async def drop(self, epoch, leases):
        dropped.extend(leases)

    started = await rig()
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "assign", drop)
        batch = await started.run.submit(tasks(1))
        await eventually(lambda: dropped)
        await started.kill_service("scheduler")
    await started.scheduler.step_down(kill_actors=False)
    await started.start_scheduler("next")
    assert (await batch.wait(60)).outcomes["delivered"] == 1


@pytest.mark.slow
async def test_redis_down_for_longer_than_the_lock_kills_no_runner_and_refuses_no_work(staged, stage, own_redis):
    rig = await staged(redis=own_redis.url, scheduler={"leader_ttl": 0.2, "retries": 0})
    batch = await rig.run.submit(stage.tasks("wait", "wait", n=2))
    await eventually(lambda: stage.events("t0", 1) and stage.events("t1", 1))
    before = names(rig, "")
    own_redis.kill()
    stage.open()
    # Each try waits longer than the last, so by the seventh the outage has outlasted the lock.
    await eventually(lambda: all(actor.target._store.client.outages > 7 for actor in rig.live("runner")))
    own_redis.start()

    assert (await batch.wait(60)).outcomes["delivered"] == 2 and names(rig, "") == before
    assert all(stage.events(task, sample) == ["start", "end"] for task in ("t0", "t1") for sample in (0, 1))


@pytest.mark.slow
async def test_scaling_adds_runners_and_drains_them_without_redoing_work(staged, stage):
    rig = await staged(runners={"count": 1, "slots": 1})
    batch = await rig.run.submit(stage.tasks(*["wait"] * 6))
    await rig.run.scale(3)
    await eventually(lambda: sum(bool(stage.events(f"t{i}")) for i in range(6)) == 3)
    await rig.run.scale(1)
    await eventually(lambda: sum(m.state == "draining" for m in rig.scheduler.leader.actors.replicas.values()) == 2)
    stage.open()

    assert (await batch.wait(60)).outcomes["delivered"] == 6
    await eventually(lambda: names(rig) == ["runner-0.1"])
    assert all(stage.events(f"t{i}") == ["start", "end"] for i in range(6))


@pytest.mark.parametrize(
    ("config", "message"),
    [({"engine": {"args": {"latnecy": 1}}}, "did you mean 'latency'"), ({"workflow": "gone.py:f"}, "no such file")],
)
@pytest.mark.slow
async def test_what_cannot_start_stops_the_run_with_its_own_error(rig, config, message):
    started = await rig(**config)
    scheduler = started.services.pop("scheduler")
    with pytest.raises(RollstreamError, match=message):
        await started.roll(tasks(1))
    with pytest.raises(RollstreamError, match="could not start"):
        await scheduler
    assert (await started.store.ledger()).pending == 1


async def test_an_actor_that_keeps_dying_ends_the_run_with_a_clear_error(rig):
    started = await rig(scheduler={"max_restarts": 1})
    scheduler = started.services.pop("scheduler")
    for _ in range(2):
        await (await eventually(lambda: started.live("engine")))[0].kill()
    with pytest.raises(RollstreamError, match="engine-policy-0 was lost 2 times in a row"):
        await asyncio.wait_for(scheduler, 60)


async def test_a_call_on_every_runner_has_a_result_or_an_error_for_each(staged, stage):
    rig = await staged(runners={"calls": {"gather": "staged_workflow.py:gather", "share": "staged_workflow.py:share"}})
    later = await rig.run.call_runners("share", {"t0": 5})
    wrong = await (await rig.run.call_runners("share")).wait(60)
    unlisted = await (await rig.run.call_runners("os:getpid")).wait(60)
    gathered = await (await rig.run.call_runners("gather")).wait(60)

    assert {name: answer.value for name, answer in gathered.items()} == {"runner-0": {"t0": 5}, "runner-1": {"t0": 5}}
    assert [answer.error for answer in (await later.wait(60)).values()] == [None, None]
    assert "TypeError" in wrong["runner-1"].error and "lists no 'os:getpid'" in unlisted["runner-0"].error


@pytest.mark.slow
async def test_a_runner_that_finds_no_node_holds_up_no_call_for_good(staged):
    rig = await staged(runners={"count": 1, "calls": {"gather": "staged_workflow.py:gather"}})
    await rig.roll(tasks(1, data={"at": str(rig.config.base)}))
    rig.actors.spawn = lambda *_: asyncio.Future()
    await rig.run.scale(2)
    await eventually(rig.scheduler.leader.actors.missing_runners)
    answers = await (await rig.run.call_runners("gather", timeout=0.5)).wait(60)
    assert answers["runner-0"].error is None and "not there" in answers["runner-1"].error


@pytest.mark.slow
async def test_each_runner_shows_what_it_runs_and_what_that_has_published(staged, stage):
    rig = await staged()
    await rig.run.submit(stage.tasks("wait"), "b")

    async def shown():
        return [task for p in await rig.store.registry.processes() for task in p.detail.get("oldest", [])]

    (task,) = await eventually(shown)
    assert (task["batch"], task["task"], task["published"]) == ("b", "t0", {"doing": "wait"})


async def test_an_engine_that_died_while_no_one_led_is_replaced_under_a_new_name(rig):
    started = await rig()
    await started.roll(tasks(1))
    await started.kill_service("scheduler")
    await started.scheduler.step_down(kill_actors=False)
    await started.live("engine")[0].kill()
    await started.start_scheduler("next")
    assert (await started.roll(tasks(1))).outcomes["delivered"] == 1
    assert names(started, "engine") == ["engine-policy-0.2"]


async def test_a_heartbeat_call_stays_open_until_the_state_changes(monkeypatch):
    monkeypatch.setattr(actors, "_POLL_INTERVAL", 0.001)
    monkeypatch.setattr(actors.Supervised, "__abstractmethods__", frozenset())
    actor, polls = actors.Supervised(), []
    actor.report = lambda: polls.append(1) or {}
    await actor.heartbeat(0)
    # The first call is one that a scheduler has given up on, and it must not hide the change from the second.
    open_calls = [asyncio.create_task(actor.heartbeat(3600)) for _ in range(2)]
    await eventually(lambda: len(polls) > 5 or any(call.done() for call in open_calls))
    assert not any(call.done() for call in open_calls)
    actor.leaving = True
    assert all(heartbeat.leaving for heartbeat in await asyncio.gather(*open_calls))
