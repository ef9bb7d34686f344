"""Samples of the `outside` workflow that no agent opens."""

import msgspec
import pytest

from rollstream.cluster import actors
from rollstream.store.tasks.blockers import read_blockers
from rollstream.wire import Task, leases
from rollstream.wire.codec import encode_task
from tests.support.rig import tasks
from tests.support.waiting import eventually

WORKFLOWS = {"agent": "outside", "chat": "chat"}
ONE_SLOT = {"count": 1, "slots": 1}


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(leases, "_MIN_AGENT_SLOTS", 2)
    monkeypatch.setattr(actors, "_POLL_INTERVAL", 0.02)
    monkeypatch.setattr("rollstream.scheduler.dispatcher._POLL_INTERVAL", 0.02)


async def play(agent, group=None):
    sample = await agent.open(group)
    await agent.say(sample, "a")
    await agent.reward(sample, 1)
    return sample["task"]["id"]


async def offered(agent, count):
    async def reached():
        return (await agent.counts())["offered"] == count

    await eventually(reached, 60)


async def test_other_work_passes_unopened_samples_which_stay_bounded_and_in_order(gateway):
    agent = await gateway(workflow=WORKFLOWS, runners=ONE_SLOT, scheduler={"max_in_flight": 4, "leader_ttl": 0.5})
    rig = agent.rig
    waiting = await rig.run.submit(tasks(8))
    unplayed = await rig.run.submit(tasks(1500))
    await rig.run.submit(tasks(3), kind="eval")
    await rig.run.submit(tasks(1, workflow="outside"), "gateway/abandoned")

    assert (await rig.roll(tasks(3, workflow="chat"))).outcomes["delivered"] == 3
    assert (await rig.roll(tasks(2, workflow="chat"), kind="eval")).outcomes["evaluated"] == 2
    assert await play(agent, {"id": "named"}) == "named"
    await agent.groups(4)
    assert (await rig.store.ledger()).running == 5

    await unplayed.cancel()
    await rig.kill_service("scheduler")
    await rig.start_scheduler("next")
    played = [await play(agent) for _ in range(11)]
    assert sorted(played) == sorted([f"q{index}" for index in (*range(8), *range(3))])
    assert played[:4] == ["q0", "q1", "q2", "q3"] and (await waiting.wait(60)).outcomes["delivered"] == 8


async def test_the_admission_of_a_skipped_task_is_safe_to_repeat(open_store):
    store = await open_store()
    epoch = await store.leases.lead("test", 60)
    await store.batches.submit("b", [*tasks(2), Task(id="chat", prompt="?", workflow="chat")])

    async def admit(seen, offered):
        admission = await store.leases.admit(epoch, seen, 8, 8, {"offered": offered}, [""])
        return admission.seen, [(task.id, task.pool) for _, task, _ in admission.tasks]

    seen, admitted = await admit({}, 0)
    assert admitted == [("chat", "workflows")]
    assert (await admit(seen, 1))[1] == (await admit(seen, 1))[1] == [("q0", "offered")]
    assert (await admit({}, 1))[1] == [("q0", "offered"), ("chat", "workflows")]


async def test_a_skipped_task_is_not_listed_as_in_flight(open_store):
    store = await open_store()
    await store.batches.submit("b", [*tasks(1), Task(id="chat", prompt="?", workflow="chat")])
    await store.leases.admit(await store.leases.lead("test", 60), {}, 8, 8, {"offered": 0}, [""])
    assert [task.id for task in (await read_blockers(store.client, 5)).oldest] == ["chat"]


async def test_a_task_that_format_1_queued_without_its_workflow_keeps_the_ordinary_slots(open_store):
    store = await open_store()
    head = msgspec.msgpack.encode({"batch": "b", "id": "old", "kind": "eval", "n": 1})
    task = encode_task(Task(id="old", prompt="?", workflow="chat"))
    await store.client.call("XADD", store.client.key("evals"), "1-0", "head", head, "task", task)
    admission = await store.leases.admit(await store.leases.lead("test", 60), {}, 8, 8, {"offered": 8}, [""])
    assert [task.pool for _, task, _ in admission.tasks] == ["workflows"]


async def test_skipped_tasks_obey_the_staleness_bound_and_status_says_so(gateway):
    training = {"groups_per_step": 5, "max_staleness": 0}
    agent = await gateway(workflow="outside", runners=ONE_SLOT, training=training)
    await agent.rig.run.submit(tasks(9))
    assert [await play(agent) for _ in range(5)] == [f"q{index}" for index in range(5)]
    await agent.groups(5)
    assert "held back (staleness)" in (await agent.post("/samples", {"wait": 0.1}, 503))["message"]
    await agent.rig.run.publish_weights(None, step=1)
    assert await play(agent) == "q5"


async def test_a_dead_task_that_is_retried_keeps_its_pool(gateway):
    agent = await gateway(workflow={"chat": "chat", "agent": "outside"}, runners=ONE_SLOT, scheduler={"retries": 0})
    batch = await agent.rig.run.submit(tasks(1, workflow="agent"))
    await agent.post((await agent.open())["reward_url"], {"error": "no"})
    await batch.wait(60)
    await agent.rig.store.batches.retry([dead.seq for dead in await agent.rig.store.batches.dead()])
    await offered(agent, 1)
    assert (await agent.rig.roll(tasks(1))).outcomes["delivered"] == 1


@pytest.mark.system
async def test_an_unopened_sample_holds_up_neither_quarantine_nor_a_drain(gateway):
    agent = await gateway(workflow="outside", runners=ONE_SLOT)
    rig = agent.rig
    await rig.run.submit(tasks(1))

    def holder(attempt):
        found = [each for each in rig.live("runner") if each.target.describe().unopened]
        return found and found[0].target.report()["oldest"][0]["attempt"] == attempt and found[0]

    for attempt in (1, 2):
        await (await eventually(lambda attempt=attempt: holder(attempt), 60)).kill()
    draining = await eventually(lambda: holder(4), 60)  # The third attempt was in quarantine.
    draining.target.leaving = True
    await eventually(lambda: not draining.alive and not rig.live("quarantine"), 60)
    assert await play(agent) == "q0" and await agent.groups()
