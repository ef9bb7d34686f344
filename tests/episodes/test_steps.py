"""Recorded steps are not repeated after a crash, and an episode whose steps cannot be resumed starts over."""

import subprocess
import textwrap
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pydantic
import pytest

import rollstream as rs
from rollstream.episodes.journal.step_identity import StepIdentities
from rollstream.episodes.journal.values import encode_error, encode_value, replay
from rollstream.errors import PermanentError, describe
from rollstream.store.tasks.cleanups import Cleanups
from rollstream.workflows.tool_schemas import schema_of
from tests.support.crashes import recovery
from tests.support.rig import tasks
from tests.support.scripted import CALL, assert_exact, script
from tests.support.waiting import eventually

SANDBOX = """
BOXES, DESTROYED = collections.defaultdict(list), []

class Sandbox:
    def __init__(self, name):
        self.name, self.connection = name, object()

    @rs.recorded(once=True)
    def write(self, line: str):
        BOXES[self.name].append(line)
        return len(BOXES[self.name])

def destroy(episode_id):
    DESTROYED.append(episode_id)
"""
CLEANUP = {"episode_cleanup": "user.py:destroy"}


def with_sandbox(source):
    return SANDBOX + textwrap.dedent(source)


async def cleaned(run):
    """Wait until no clean-up is due, and return the episodes that were cleaned up."""

    async def is_clean():
        return not await Cleanups(run.rig.store.client).owners()

    await eventually(is_clean)
    return run.user.DESTROYED


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_sandbox_outlives_its_runner_and_each_effect_is_applied_once(crashing, blocking):
    source = """
        async def flow(task, ctx):
            LOG.append((ctx.episode_id, ctx.attempt_id))
            box, chat = Sandbox(ctx.episode_id), ctx.chat(task.messages)
            for turn in range(5):
                if turn == 3:
                    await crash_point()
                await chat.generate()
                chat.add("user", str(await box.write("the same")))
                assert not DESTROYED
            return chat.experience(await ctx.step(lambda: len(BOXES[box.name])))

        def detach(attempt_id):
            RUNS[attempt_id] += 1
    """
    if blocking:
        source = source.replace("async ", "").replace("await crash_point()", "blocking_crash_point(ctx)")
    source = source.replace("await ", "") if blocking else source
    run = await crashing(with_sandbox(source), cleanup="user.py:detach", **CLEANUP)
    (experience,) = await run.through_a_crash(tasks(1))

    (episode, first), (same, second) = run.user.LOG
    assert episode == same and first != second
    assert {episode: ["the same"] * 5} == run.user.BOXES and experience.reward == 5
    assert recovery([experience]) == {"tokens_resumed": 3 * 8}
    assert await cleaned(run) == [episode] and run.user.RUNS.keys() == {first, second}


async def test_a_recorded_tool_is_not_run_again_and_its_error_reads_the_same(crashing, monkeypatch):
    served = script(monkeypatch, lambda prompt: CALL if prompt.count("<tool_response>") < 3 else "5")
    source = """
        @rs.recorded
        async def add(a: int, b: int):
            "Add two numbers."
            RUNS["add"] += 1
            if RUNS["add"] == 1:
                raise FileNotFoundError(2, "No such file", "sums.txt")
            if RUNS["add"] == 3:
                await crash_point()
            return {"sum": a + b, "call": RUNS["add"]}
    """
    run = await crashing(source, workflow="tools", tools=["user.py:add"], reward="math", sampling={"max_tokens": 99})
    (experience,) = await run.through_a_crash(tasks(1, reference="5"))

    assert [message["content"] for message in experience.messages if message["role"] == "tool"] == [
        "Error: FileNotFoundError: [Errno 2] No such file: 'sums.txt'",
        '{"sum": 5, "call": 2}',
        '{"sum": 5, "call": 4}',
    ]
    assert_exact([experience], served)


async def test_the_turn_that_asked_for_an_effect_is_in_redis_before_the_effect_begins(crashing, monkeypatch):
    source = """
        async def flow(task, ctx):
            chat = ctx.chat(task.messages)
            await chat.generate()
            await ctx.step(crash_point)
            return chat.experience(1.0)
    """
    run = await crashing(source)
    monkeypatch.setattr("rollstream.runners.runner.SAVE_AFTER", 600)
    monkeypatch.setattr("rollstream.runners.attempt.Attempt.write_journals", lambda *_: None)
    assert recovery(await run.through_a_crash(tasks(1))) == {"tokens_resumed": 8}


async def test_an_interrupted_once_step_makes_the_episode_start_over_in_a_new_sandbox(crashing):
    source = """
        async def flow(task, ctx):
            LOG.append(name := ctx.episode_id)
            chat = ctx.chat(task.messages)
            await chat.generate()

            async def pay():
                BOXES[name].append("paid")
                await crash_point()

            await ctx.step(pay, once=True)
            return chat.experience(1.0)
    """
    run = await crashing(with_sandbox(source), **CLEANUP)
    experiences = await run.through_a_crash(tasks(1))

    first, second = run.user.LOG
    assert {first: ["paid"], second: ["paid"]} == run.user.BOXES and first != second
    assert recovery(experiences) == {"tokens_resumed": 8, "episodes_restarted": 1}
    assert sorted(await cleaned(run)) == sorted([first, second])


@pytest.mark.parametrize("turns", [4, 1], ids=["by another prompt", "by ending sooner"])
async def test_a_rerun_that_diverges_never_uses_a_sandbox_that_is_ahead_of_it(crashing, turns):
    source = f"""
        async def flow(task, ctx):
            LOG.append(ctx.episode_id)
            box, chat = Sandbox(ctx.episode_id), ctx.chat(task.messages)
            for turn in range(4 if len(LOG) == 1 else {turns}):
                if turn == 3:
                    await crash_point()
                await chat.generate()
                chat.add("user", f"{{await box.write('the same')}} in run {{len(LOG)}}")
            return chat.experience(len(BOXES[box.name]))
    """
    run = await crashing(with_sandbox(source), **CLEANUP)
    (experience,) = await run.through_a_crash(tasks(1))

    first, diverged, fresh = run.user.LOG
    assert first == diverged != fresh
    assert (len(run.user.BOXES[first]), experience.reward) == (3, turns)
    counts = {"tokens_resumed": 8, "tokens_redone": 2 * 8, "episodes_diverged": 1, "episodes_restarted": 1}
    assert recovery([experience]) == counts
    assert sorted(await cleaned(run)) == sorted([first, fresh])


async def test_a_sandbox_that_its_provider_named_is_not_used_again_after_a_divergence(crashing):
    source = """
        def create():
            RUNS["create"] += 1
            return f"box{RUNS['create']}"

        def execute(box):
            BOXES[box].append("command")

        async def flow(task, ctx):
            RUNS["flow"] += 1
            box, chat = await ctx.step(create), ctx.chat(task.messages)
            for turn in range(3):
                await chat.generate()
                await ctx.step(execute, box)
                chat.add("user", "first run" if RUNS["flow"] == 1 else "later run")
            await crash_point()
            return chat.experience(len(BOXES[box]))
    """
    (experience,) = await (await crashing(with_sandbox(source))).through_a_crash(tasks(1))
    assert experience.reward == 3 and recovery([experience])["episodes_restarted"] == 1


async def test_a_workflows_own_timeout_is_never_tripped_by_the_wait_for_a_replay(crashing, monkeypatch):
    monkeypatch.setattr("rollstream.episodes.journal.journal.REPLAY_WAIT", 600)
    source = """
        async def flow(task, ctx):
            RUNS["flow"] += 1
            chat = ctx.chat(f"run {RUNS['flow']}")
            try:
                await asyncio.wait_for(chat.generate(), 0.1 if RUNS["flow"] == 2 else 600)
            except TimeoutError:
                return rs.Experience(prompt_ids=[1], response_ids=[2], logprobs=[0], reward=0)
            await ctx.step(time.time)
            await crash_point()
            return chat.experience(1.0)
    """
    (experience,) = await (await crashing(source)).through_a_crash(tasks(1))
    assert experience.reward == 1


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("cancels_again", [True, False])
async def test_a_step_that_the_workflow_cancelled_never_runs_behind_later_ones(crashing, once, cancels_again):
    source = f"""
        async def write(box, line):
            BOXES[box].append(line)
            if line == "slow" and RUNS["flow"] == 1:
                await asyncio.Future()

        async def flow(task, ctx):
            RUNS["flow"] += 1
            box, chat = ctx.episode_id, ctx.chat(task.messages)
            slow = asyncio.ensure_future(ctx.step(write, box, "slow", once={once}))
            while not BOXES[box]:
                await asyncio.sleep(0)
            if RUNS["flow"] == 1 or {cancels_again}:
                await asyncio.sleep(0)
                slow.cancel()
            await asyncio.wait([slow])
            await ctx.step(write, box, "quick")
            await crash_point()
            await chat.generate()
            return chat.experience(1.0, info={{"box": BOXES[box]}})
    """
    (experience,) = await (await crashing(with_sandbox(source))).through_a_crash(tasks(1))
    assert experience.info["box"] == ["slow", "quick"]
    assert recovery([experience]).get("episodes_restarted", 0) == (not cancels_again)


@pytest.mark.parametrize(("argument", "restarts"), [("chat", 0), ("Opaque(chat)", 1)])
async def test_steps_that_run_at_once_never_get_each_others_results(crashing, argument, restarts):
    source = f"""
        class Opaque:
            def __init__(self, chat):
                self.messages = chat.messages

        def judge(chat):
            return float(chat.messages[0]["content"] == "right")

        async def flow(task, ctx):
            RUNS["flow"] += 1

            async def branch(prompt):
                chat = ctx.chat(prompt)
                await chat.generate()
                return chat.experience(await ctx.step(judge, {argument}), info={{"prompt": prompt}})

            order = ["right", "wrong"] if RUNS["flow"] == 1 else ["wrong", "right"]
            experiences = [await branch(prompt) for prompt in order]
            await crash_point()
            return experiences
    """
    experiences = await (await crashing(source)).through_a_crash(tasks(1))
    assert {each.info["prompt"]: each.reward for each in experiences} == {"right": 1, "wrong": 0}
    assert recovery(experiences).get("episodes_restarted", 0) == restarts


async def test_a_recorded_tool_may_return_whatever_a_plain_one_may(crashing, monkeypatch):
    script(monkeypatch, lambda prompt: "5" if "<tool_response>" in prompt else CALL)
    source = """
        class Calculator:
            @rs.recorded
            def add(self, a: int, b: int):
                return [2**70, "\\ud800", complex(a, b)]

        add = Calculator().add
    """
    run = await crashing(source, workflow="tools", tools=["user.py:add"], reward="math", sampling={"max_tokens": 99})
    (experience,) = await run.result(await run.rig.run.submit(tasks(1, reference="5")))
    assert experience.messages[2]["content"] == f'[{2**70}, "?", "(2+3j)"]'


async def test_a_task_that_outlives_its_sample_is_told_why_it_can_begin_no_step(crashing):
    source = """
        GO = asyncio.Event()

        async def later():
            await GO.wait()
            await rs.recorded(asyncio.sleep)(0)

        async def flow(task, ctx):
            LOG.append(asyncio.create_task(later()))
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(1.0)
    """
    run = await crashing(source)
    await run.rig.roll(tasks(1))
    run.user.GO.set()
    with pytest.raises(rs.RollstreamError, match="its sample is over"):
        await run.user.LOG[0]


async def test_a_classs_context_variables_last_from_its_setup_to_its_run(crashing):
    source = """
        import decimal

        class flow:
            def setup(self):
                decimal.setcontext(decimal.Context(prec=50))

            def run(self, task, ctx):
                chat = ctx.chat(task.messages)
                chat.generate()
                return chat.experience(decimal.getcontext().prec)
    """
    run = await crashing(source)
    assert [each.reward for each in await run.result(await run.rig.run.submit(tasks(1)))] == [50]


async def test_a_branch_that_is_ahead_waits_until_the_other_has_replayed_its_steps(crashing, monkeypatch):
    monkeypatch.setattr("rollstream.episodes.journal.journal.REPLAY_WAIT", 120)
    source = """
        async def flow(task, ctx):
            arrived = asyncio.Event()

            async def branch(name):
                box = Sandbox(f"{ctx.episode_id}-{name}")
                if name == "b":
                    await arrived.wait()
                    await asyncio.sleep(0.05)
                LOG.append((name, await box.write("x"), holding))
                arrived.set()
                await crash_point()
                LOG.append((name, await box.write("y"), holding))

            await asyncio.gather(branch("a"), branch("b"))
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(1.0)
    """
    run = await crashing(with_sandbox(source))
    experiences = await run.through_a_crash(tasks(1), held=2)
    assert [entry[:2] for entry in run.user.LOG[2:4]] == [("a", 1), ("b", 1)]
    assert list(run.user.BOXES.values()) == [["x", "y"]] * 2 and not recovery(experiences)


async def test_steps_and_model_calls_within_an_interrupted_step_are_resumed(crashing):
    source = """
        async def flow(task, ctx):
            box = Sandbox(ctx.episode_id)

            async def compound(held):
                said = await ctx.models["policy"].reply("hello", max_tokens=4)
                count = await box.write(said)
                if held:
                    await crash_point()
                return count

            LOG.append([await ctx.step(compound, False), await ctx.step(compound, True)])
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(1.0)
    """
    run = await crashing(with_sandbox(source))
    assert recovery(await run.through_a_crash(tasks(1))) == {"tokens_resumed": 8}
    assert run.user.LOG == [[1, 2]] and len(run.user.BOXES) == 1


async def test_an_episode_is_cleaned_up_after_a_failure_a_cancellation_and_a_death_with_no_runner(crashing):
    source = """
        async def flow(task, ctx):
            LOG.append(ctx.episode_id)
            if task.data["fail"]:
                raise ValueError
            await crash_point()
    """
    run = await crashing(with_sandbox(source), scheduler={"retries": 1}, **CLEANUP)
    assert (await run.rig.roll(tasks(1, data={"fail": True}))).outcomes["dead"] == 1
    running = await run.rig.run.submit(tasks(1, data={"fail": False}))
    await eventually(lambda: run.user.HELD)
    await running.cancel("enough")
    await eventually(lambda: len(run.user.DESTROYED) == 3)

    run.user.HELD.clear()
    waiting = await run.rig.run.submit(tasks(1, data={"fail": False}))
    await eventually(lambda: run.user.HELD)
    await run.rig.run.scale(0)
    await eventually(lambda: run.rig.scheduler.leader._runner_count == 0)
    await run.crash()
    await waiting.cancel("enough")
    assert len(run.user.DESTROYED) == 3
    await run.rig.run.scale(1)
    assert sorted(await cleaned(run)) == sorted(run.user.LOG) and len(set(run.user.LOG)) == 4


async def test_a_runner_that_has_lost_its_lease_begins_no_effect(crashing):
    source = """
        RESUME = asyncio.Event()

        async def flow(task, ctx):
            LOG.append("started")
            try:
                await RESUME.wait()
                await ctx.step(LOG.append, "effect", once=True)
            finally:
                LOG.append("ended")
    """
    run = await crashing(source)
    batch = await run.rig.run.submit(tasks(1))
    await eventually(lambda: run.user.LOG)
    await run.rig.kill_service("scheduler")
    await batch.cancel("the runner is not told")
    run.user.RESUME.set()
    await eventually(lambda: "ended" in run.user.LOG)
    assert run.user.LOG == ["started", "ended"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("await ctx.step(lambda: object())", "flow.<locals>.<lambda> cannot go in the journal: a object cannot be"),
        ("await ctx.step(bytes, 5 << 20)", "and the limit is 4,194,304"),
        ("await ctx.step(ctx.chat('hi').generate)", "a recorded step cannot generate in a chat"),
        ("await ctx.step(str(1))", "ctx.step takes a function"),
        ("await asyncio.get_running_loop().run_in_executor(None, Sandbox('a').write, 'x')", "through ctx.step"),
    ],
)
async def test_a_step_that_could_not_be_resumed_is_refused(crashing, body, cause):
    run = await crashing(SANDBOX + f"async def flow(task, ctx):\n    {body}\n")
    (outcome,) = [each async for each in (await run.rig.run.submit(tasks(1))).outcomes(120)]
    assert outcome.outcome == "dead" and cause in outcome.reason and not run.user.BOXES


async def test_results_larger_than_a_piece_and_a_page_are_resumed(crashing):
    source = """
        import os

        async def flow(task, ctx):
            LOG.append([await ctx.step(os.urandom, 3 << 20) for _ in range(3)])
            await crash_point()
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(1.0)
    """
    run = await crashing(source)
    await run.through_a_crash(tasks(1))
    assert run.user.LOG[0] == run.user.LOG[1] and len(set(run.user.LOG[0])) == 3


def test_outside_a_run_a_recorded_tool_is_the_function_itself():
    def add(a: int, b: int = 1) -> int:
        """Add two numbers."""
        return a + b

    assert rs.recorded(add)(2, b=3) == 5 and schema_of(rs.recorded(add)) == schema_of(add)
    with pytest.raises(rs.errors.InputError, match="takes a function"):
        rs.recorded("add")


@dataclass
class Move:
    square: str


class Model(pydantic.BaseModel):
    square: str


class Handle:
    def __init__(self, name, session="random"):
        self.name, self.session = name, session

    def run(self, *args):
        pass


def identity(function, *args, **kwargs):
    return StepIdentities("e1").of(partial(function, *args, **kwargs)).digest


def capturing(value):
    return lambda: print(value)


def test_steps_differ_by_their_arguments_what_they_capture_and_the_episodes_sandbox():
    values = ["a", "b", 1, 1.5, None, [1], {"a": 1}, {1: 1}, Move("a"), Move("b"), Model(square="c"), Path("c")]
    values += [np.zeros(2), np.ones(2), b"bytes", Handle("e1-a"), Handle("e1-b"), complex(1, 2), complex(2, 1)]
    steps = [identity(print, value) for value in values] + [identity(capturing(value)) for value in values]
    steps += [identity(Handle(name).run) for name in ("e1-a", "e1-b")] + [identity(lambda: 1), identity(lambda: 2)]
    steps += [identity(capturing(inner)) for value in "ab" for inner in (partial(print, value), capturing(value))]
    assert len(set(steps)) == len(steps)


def test_a_step_is_the_same_whatever_state_its_process_has():
    assert identity(Handle("e1", "one").run, {"a", "b"}) == identity(Handle("e1", "other").run, {"b", "a"})
    assert identity(print, object(), x=1, y=2) == identity(print, object(), y=2, x=1)


def test_a_result_comes_back_as_plain_data():
    value, array = replay(encode_value(((Move("a"), Model(square="b"), np.float32(2)), np.eye(2)), "step"))
    assert value == [{"square": "a"}, {"square": "b"}, 2] and array.tolist() == [[1, 0], [0, 1]]
    with pytest.raises(PermanentError, match="step"):
        encode_value("\ud800", "step")


def local_error():
    class LocalError(KeyError):
        def __init__(self, *, connection):
            super().__init__("key")
            self.connection, self.code = connection, 7

    return LocalError(connection=object())


@pytest.mark.parametrize(
    ("error", "caught_as", "attributes"),
    [
        (subprocess.CalledProcessError(2, ["ls"], b"out"), subprocess.CalledProcessError, ["returncode", "output"]),
        (FileNotFoundError(2, "No such file", "a.txt"), FileNotFoundError, ["errno", "args"]),
        (TimeoutError(), TimeoutError, ["args"]),
        (rs.errors.PermanentError("broken"), rs.errors.PermanentError, ["args"]),
        (ExceptionGroup("two", [ValueError(), KeyError()]), ExceptionGroup, ["message"]),
        (local_error(), KeyError, ["code"]),
    ],
)
def test_an_exception_is_raised_again_with_its_text_and_its_data(error, caught_as, attributes):
    with pytest.raises(caught_as) as raised:
        replay(encode_error(error))
    assert describe(raised.value) == describe(error)
    assert [getattr(raised.value, name) for name in attributes] == [getattr(error, name) for name in attributes]
