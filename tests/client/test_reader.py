"""The trainer's side of the log: steps, ranks, pacing, and going back to a checkpoint."""

import asyncio
import json

import msgspec
import pytest

from rollstream.client.reading import deadlock
from rollstream.client.run import AsyncRun
from rollstream.errors import FencedError, FormatError, InputError, RollstreamError, UnavailableError, WaitTimeoutError
from rollstream.store.log.history import History
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.wire import Task
from tests.support.rig import tasks
from tests.support.scripted import user_file
from tests.support.waiting import eventually

# The tasks listed in the file `held` do not finish until they are taken out of it.
WORKFLOW = """
import asyncio, pathlib
async def solve(task, ctx):
    with open(pathlib.Path(__file__).with_name("started"), "a") as file:
        print(task.id, file=file)
    chat = ctx.chat(task.messages)
    await chat.generate()
    while task.id in pathlib.Path(__file__).with_name("held").read_text().split():
        await asyncio.sleep(0.005)
    return chat.experience(reward=1.0)
"""


@pytest.fixture
def fed(rig, tmp_path, monkeypatch):
    """A function that starts a run with `count` tasks submitted and no more to come."""
    monkeypatch.setattr(deadlock, "GRACE", 0)
    monkeypatch.setattr("rollstream.monitoring.waiting.Wait.read_timeout", 0.02)
    (tmp_path / "flow.py").write_text(WORKFLOW)

    async def start(count, held=(), pipeline=None, **training):
        (tmp_path / "held").write_text(" ".join(held))
        started = await rig(
            workflow="flow.py:solve", training={"groups_per_step": 2} | training, pipeline=pipeline or {}
        )
        started.release = lambda: (tmp_path / "held").write_text("")
        started.generated = lambda: (tmp_path / "started").read_text().split()
        await started.run.submit(tasks(count))
        await started.run.end_of_data()
        return started

    return start


def ids(*steps):
    return [group.task_id for step in steps for group in step.groups]


def every(count):
    return sorted(task.id for task in tasks(count))


async def train(rig, reader, count=None, publish=False):
    seen = []
    async for step in reader.steps(timeout=60):
        seen.append(step)
        if publish:
            await rig.run.publish_weights(None, step=step.number)
        await step.ack()
        if len(seen) == count:
            break
    return seen


async def test_steps_have_a_fixed_size_but_for_the_last_and_each_reader_gets_them_all(fed):
    rig = await fed(7, groups_per_step=3)
    steps = await train(rig, rig.run.reader())
    assert [(step.number, len(step.groups), step.total_tokens) for step in steps] == [(1, 3, 24), (2, 3, 24), (3, 1, 8)]
    assert sorted(ids(*steps)) == every(7)
    assert await train(rig, rig.run.reader()) == []
    await rig.history.flush(60)
    assert ids(*await train(rig, rig.run.reader("another"))) == ids(*steps)


async def test_a_step_can_be_one_submitted_batch(rig):
    rig = await rig(training={})
    for size in (3, 1, 2):
        await rig.run.submit(tasks(size))
    await rig.run.end_of_data()
    assert [len(step.groups) for step in await train(rig, rig.run.reader())] == [3, 1, 2]


async def test_ranks_share_each_step_and_a_state_resumes_on_another_number_of_them(fed):
    rig = await fed(14, groups_per_step=4)
    whole = await train(rig, rig.run.reader("another"))
    readers = [rig.run.reader(rank=rank, world_size=3) for rank in range(3)]
    shares = [await train(rig, reader, 1) for reader in readers]
    assert sorted(ids(*(share[0] for share in shares))) == sorted(ids(whole[0]))
    assert {(share[0].total_tokens, len(share[0].micro_batches(60))) for share in shares} == {(32, 2)}
    state = await readers[2].state_dict()
    assert state == await readers[0].state_dict()
    for reader in readers:
        await train(rig, reader)
    alone = rig.run.reader()
    await alone.load_state_dict(json.loads(json.dumps(state)))
    assert ids(*await train(rig, alone)) == ids(*whole[1:])


async def test_slow_tasks_are_trained_once_across_a_checkpoint_and_a_crash(fed):
    rig = await fed(20, held=["q0", "q1", "q2", "q3", "q4"])
    reader = rig.run.reader()
    saved = await train(rig, reader, 3)
    state = await reader.state_dict()
    lost = await train(rig, reader, 2)
    await rig.history.flush(60)
    assert not await rig.store.log.steps(0, 1) or (await rig.store.log.steps(0, 1))[0].step > 5
    rig.release()
    resumed = rig.run.reader()
    await resumed.load_state_dict(state)
    rest = await train(rig, resumed)
    assert ids(*rest[:2]) == ids(*lost)
    assert sorted(ids(*saved, *rest)) == sorted(rig.generated()) == every(20)


async def test_what_was_generated_and_not_trained_on_arrives_after_a_restart_without_being_generated_again(fed, rig):
    first = await fed(8)
    trained = await train(first, first.run.reader(), 1)
    await eventually(lambda: _sealed(first, 4))
    await first.scheduler.step_down(kill_actors=False)
    for service in list(first.services):
        await first.kill_service(service)
    second = await rig(workflow="flow.py:solve", training={"groups_per_step": 2})
    assert sorted(ids(*trained, *await train(second, second.run.reader()))) == sorted(first.generated()) == every(8)


async def _sealed(rig, count):
    return (await rig.store.ledger()).sealed >= count


async def test_saving_a_state_archives_what_is_before_it_and_writes_the_trainer_checkpoint(fed):
    rig = await fed(6)
    reader = rig.run.reader()
    await train(rig, reader, 2)
    state = await reader.state_dict()
    assert (await rig.store.log.archived()).step >= 2
    await rig.run.reader("another").state_dict()
    saved = await Checkpoint(rig.store.client, None, "trainer").read_hash()
    mirror = json.loads((rig.config.dir / "trainer_meta.json").read_text())
    assert saved == {"latest_iteration": 2, "sample_strategy_state": state} == {key: mirror[key] for key in saved}
    assert (await reader.state_dict(step=1))["step"] == 1


async def test_a_loaded_state_fences_the_reader_before(fed):
    rig = await fed(6)
    old = rig.run.reader()
    state, steps = await old.state_dict(), old.steps()
    step = await anext(steps)
    await rig.run.reader().load_state_dict(state)
    for late in (step.ack(), anext(steps), old.state_dict()):
        with pytest.raises(FencedError):
            await late


async def test_rewinding_without_the_folder_says_so(fed):
    rig = await fed(4)
    state = await rig.run.reader().state_dict()
    await train(rig, rig.run.reader())
    await rig.history.flush(60)
    blind = AsyncRun(rig.store, None).reader()
    await blind.load_state_dict(state)
    with pytest.raises(UnavailableError, match="run's folder"):
        await anext(blind.steps())


async def test_a_state_that_is_not_of_this_run_is_refused(fed):
    rig = await fed(4)
    reader = rig.run.reader()
    await train(rig, reader)
    state = await reader.state_dict()
    for wrong, message in [
        ({"step": 9}, "another run"),
        ({"sealed_at": 1.0}, "another run"),
        ({"step": "x"}, "not what"),
    ]:
        with pytest.raises(InputError, match=message):
            await reader.load_state_dict(state | wrong)
    with pytest.raises(FormatError):
        await reader.load_state_dict(state | {"format": 2})


@pytest.mark.parametrize("bound", [0, 1, 2])
async def test_generation_runs_ahead_by_the_bound_and_no_further(fed, bound):
    rig = await fed(16, max_staleness=bound)
    seen = []
    async for step in rig.run.reader().steps():
        await eventually(lambda step=step: _sealed(rig, min(8, step.number + bound)))
        seen.append(step.staleness)
        await rig.run.publish_weights(None, step=step.number)
    assert seen == [min(bound, trained) for trained in range(8)]


async def test_after_a_restore_replayed_groups_are_flagged_and_the_bound_holds_at_once(fed):
    rig = await fed(40, held=["q16"], max_staleness=2)
    reader = rig.run.reader()
    await train(rig, reader, 3, publish=True)
    state = await reader.state_dict()
    await train(rig, reader, 3, publish=True)
    await eventually(lambda: "q17" in rig.generated())
    resumed = rig.run.reader()
    await resumed.load_state_dict(state)
    back = await rig.run.publish_weights(None, step=3)
    assert (back.version, (await rig.store.ledger()).limit) == (7, 6)
    rig.release()
    rest = await train(rig, resumed, publish=True)
    assert [step.number for step in rest] == list(range(4, 21))
    assert max(step.staleness for step in rest) <= 2
    flags = {(int(group.experiences[0].versions[0]), group.abandoned) for step in rest for group in step.groups}
    assert all(abandoned == (version in (4, 5, 6)) for version, abandoned in flags)
    assert {abandoned for _, abandoned in flags} == {True, False}


@pytest.mark.parametrize(("bound", "stragglers"), [(0, "wait"), (0, "drop"), (None, "wait")])
async def test_a_group_in_flight_across_a_restore_is_judged_by_its_oldest_step(rig, tmp_path, bound, stragglers):
    """The group's versions are those of steps 3, 0 and 3, so neither its lowest nor its highest is the oldest."""
    module = user_file(
        tmp_path,
        """
        import asyncio
        turns = asyncio.Queue()

        async def solve(task, ctx):
            chat = ctx.chat(task.messages)
            await chat.generate()
            while task.id == "long" and await turns.get():
                chat.add("user", "More.")
                await chat.generate()
                turns.task_done()
            return chat.experience(1.0)
        """,
    )
    training = {"groups_per_step": 1, "max_staleness": bound, "stragglers": stragglers}
    started = await rig(workflow="user.py:solve", training=training)
    reader = started.run.reader()
    await started.run.submit(tasks(3))
    await train(started, reader, 3, publish=True)
    batch = await started.run.submit([Task(id="long", prompt="?")])
    for step in (None, 0, 3):
        if step is not None:
            await started.run.publish_weights(None, step=step)
        module.turns.put_nowait(True)
        await module.turns.join()
    for _ in range(2):  # The second is for an episode that is generated again.
        module.turns.put_nowait(False)
    outcomes = (await batch.wait(120)).outcomes

    if stragglers == "drop":
        assert outcomes["stale"] == 1
    else:
        (step,) = await train(started, reader, 1)
        versions = {version for _, _, version in step.groups[0].experiences[0].spans}
        assert (step.staleness, versions) == ((3, {3, 4, 5}) if bound is None else (0, {5}))


async def test_experiences_with_no_spans_are_not_generated_again_for_ever(rig, tmp_path):
    user_file(
        tmp_path,
        """
        import rollstream as rs

        async def solve(task, ctx):
            return rs.Experience(prompt_ids=[1], response_ids=[2], logprobs=[0], reward=1)
        """,
    )
    started = await rig(workflow="user.py:solve", training={"groups_per_step": 1, "max_staleness": 0})
    await started.run.submit(tasks(3))
    assert len(await train(started, started.run.reader(), 3, publish=True)) == 3


async def test_a_trainer_that_counts_from_100_on_a_new_run_does_not_lift_the_bound(fed, caplog):
    rig = await fed(40, max_staleness=2)
    await rig.run.publish_weights(None, step=100)
    assert (await rig.store.ledger()).limit == 3
    step = await anext(rig.run.reader().steps())
    await rig.run.publish_weights(None, step=100 + step.number)
    assert (await rig.store.ledger()).limit == 4
    assert "paced as step 0, not 100" in caplog.text


async def test_waiting_for_a_step_that_needs_new_weights_raises_and_loses_nothing(fed):
    rig = await fed(4, max_staleness=0)
    reader = rig.run.reader()
    with pytest.raises(RollstreamError, match="step 2 cannot come until publish_weights"):
        await train(rig, reader)
    await rig.run.publish_weights(None, step=1, wait=False)
    assert [step.number for step in await train(rig, reader)] == [2]


async def test_a_rank_waits_while_another_may_still_publish_or_the_engines_load(fed):
    rig = await fed(4, max_staleness=0)
    first, second = (rig.run.reader(rank=rank, world_size=2) for rank in range(2))
    await train(rig, first, 1), await train(rig, second, 1)
    with pytest.raises(WaitTimeoutError):
        await anext(second.steps(timeout=0.1))
    await rig.kill_service("scheduler")
    await rig.store.weights.publish(1)
    waits = await asyncio.gather(*(anext(r.steps(timeout=0.1)) for r in (first, second)), return_exceptions=True)
    assert [type(error) for error in waits] == [WaitTimeoutError] * 2


async def test_without_a_bound_a_slow_task_arrives_late(fed):
    rig = await fed(32, held=["q0"], groups_per_step=4)
    reader = rig.run.reader()
    assert "q0" not in ids(*await train(rig, reader, 7))
    rig.release()
    assert "q0" in ids(*await train(rig, reader))


@pytest.mark.slow
async def test_under_a_bound_a_slow_task_holds_its_step_and_status_names_it(fed):
    rig = await fed(32, held=["q0"], groups_per_step=4, max_staleness=2)
    await eventually(lambda: _delivered(rig, 11))
    await eventually(lambda: _says(rig, "q0"))
    reader = rig.run.reader()
    with pytest.raises(WaitTimeoutError, match="q0"):
        await anext(reader.steps(timeout=0.05))
    rig.release()
    assert ids(await anext(reader.steps())) == ["q0", "q1", "q2", "q3"]


async def _says(rig, words):
    return words in (await rig.run.status())["waiting_for"]


async def _delivered(rig, count):
    return (await rig.store.ledger()).offset >= count


@pytest.mark.slow
async def test_generation_pauses_while_the_trainer_does_not_read(fed):
    rig = await fed(200, pipeline={"max_bytes": 4000})

    async def paused():
        ledger = await rig.store.ledger()
        return ledger.held == "backpressure" and not ledger.running + ledger.scoring and ledger

    ledger = await eventually(paused)
    assert ledger.queued > 100
    await eventually(lambda: _says(rig, "acknowledge"))
    assert sorted(ids(*await train(rig, rig.run.reader()))) == every(200)


@pytest.mark.slow
async def test_reading_groups_acknowledges_for_the_trainer(fed):
    rig = await fed(200, pipeline={"max_bytes": 4000})
    assert sorted([group.task_id async for group in rig.run.reader().groups(timeout=60)]) == every(200)
    await rig.history.flush(60)
    assert (await rig.store.ledger()).bytes == 0


@pytest.mark.parametrize("by_state", [True, False])
async def test_groups_resume_after_what_a_state_had_seen(fed, by_state):
    rig = await fed(11)
    await eventually(lambda: _delivered(rig, 11))
    seen, states = [], []
    for rank, count in enumerate((3, 1)):
        reader = rig.run.reader(rank=rank, world_size=2)
        groups = reader.groups()
        seen += [(await anext(groups)).task_id for _ in range(count)]
        states.append(await reader.state_dict())
    for rank, state in enumerate(states):
        reader = rig.run.reader(rank=rank, world_size=2)
        if by_state:
            await reader.load_state_dict(state)
        seen += [group.task_id async for group in reader.groups()]
    assert sorted(seen) == every(11)
    with pytest.raises(InputError, match="rank 0 of 2"):
        await rig.run.reader().load_state_dict(states[0])


@pytest.mark.parametrize("has_layouts", [True, False])
async def test_a_rank_fetches_only_its_share_and_knows_the_whole_step(fed, monkeypatch, has_layouts):
    rig = await fed(6, groups_per_step=6)
    whole = await anext(rig.run.reader("other").steps(timeout=60))
    fetched, groups_at, step_at = [], History.groups_at, History.step

    async def noting(self, offsets):
        fetched.extend(offsets)
        return await groups_at(self, offsets)

    async def as_format_1(self, *args):
        return msgspec.structs.replace(await step_at(self, *args), layouts=[])

    monkeypatch.setattr(History, "groups_at", noting)
    if not has_layouts:
        monkeypatch.setattr(History, "step", as_format_1)
    share = await anext(rig.run.reader(rank=1, world_size=3).steps(timeout=60))
    assert ids(share) == ids(whole)[1::3] and len(fetched) == (2 if has_layouts else 6)
    assert share.total_tokens == sum(one.action_mask.sum() for one in whole.experiences)
    assert share._lengths == [[len(one.tokens) for one in whole.experiences[rank::3]] for rank in range(3)]
