"""The episode drill's checks can fail: without the journal, without the `once` rule, and on altered evidence."""

import asyncio
from collections import Counter

import msgspec
import numpy as np
import pytest

from rollstream.config.engine import EngineConfig
from rollstream.drill import event_log
from rollstream.drill.checker import Findings
from rollstream.drill.episodes import sandbox, workload
from rollstream.drill.episodes.checker import check_episodes
from rollstream.drill.episodes.engine import TOKENS_PER_STEP, CountingEngine
from rollstream.drill.faults import EPISODE_KINDS, Fault
from rollstream.drill.report import MAX_SHARE_AGAIN, make_report, rows, table
from rollstream.drill.workload import SAMPLES, TOKENS
from rollstream.engines.protocol import Request
from rollstream.episodes.journal.journal import Journal
from rollstream.runners.journal_writer import DurableJournal
from rollstream.wire import Sampling
from rollstream.workflows.chat import Chat
from tests.support.waiting import eventually

RECORDED, RERUN, LONG_REPLY = 0, 1, 3
"""The numbers of a task of each kind."""
TURNS = 4


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(sandbox.FOLDER_VARIABLE, str(tmp_path))
    sandbox.prepare(tmp_path)
    return tmp_path


@pytest.fixture
async def started(rig, folder):
    return await rig(**workload.settings(folder, turn_seconds=0) | {"runners": {"count": 1}})


def make_tasks(folder, *numbers):
    return [workload.make_task(number, folder, 0, TURNS) for number in numbers]


def reading(groups):
    return [event_log.Taken(1, [event_log.digest(group, transcripts=True) for group in groups], 0)]


def report(folder, tasks, groups):
    """Judge the delivered groups as the drill does."""
    findings, figures = check_episodes(tasks, reading(groups), folder)
    facts = {"error": None, "seed": 0, "seconds": 0, "heartbeat": 1, "crashes": Counter()}
    return findings, figures, make_report(folder, [], tasks, Findings(), **facts, episodes=figures)


async def settled(started, folder, batch):
    await batch.wait(timeout=120)
    await eventually(lambda: not sandbox.remaining(folder))
    return await started.delivered()


@pytest.fixture
def journals(monkeypatch):
    """The journals of the samples that have started so far."""
    made, init = [], DurableJournal.__init__

    def note(self, *arguments):
        init(self, *arguments)
        made.append(self)

    monkeypatch.setattr(DurableJournal, "__init__", note)
    return made


async def kill_the_runner_at(started, folder, tasks, journals, owner, name, is_due):
    """Run a task, and kill its runner once every sample has returned from a call of `owner.name` that `is_due`."""
    original, held = getattr(owner, name), []

    async def hold(*arguments):
        result = await original(*arguments)
        if is_due(*arguments):
            held.append(result)
            await asyncio.Future()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, hold)
        batch = await started.run.submit(tasks)
        await eventually(lambda: len(held) == SAMPLES)
    await asyncio.gather(*(journal.flush() for journal in journals))
    await started.live("runner")[0].kill()
    return await settled(started, folder, batch)


def is_third_turn(chat, *_):
    return len(chat.messages) == 6


async def test_an_undisturbed_run_passes_and_every_token_and_effect_is_counted(started, folder):
    tasks = make_tasks(folder, RECORDED, RERUN, LONG_REPLY)
    findings, figures, made = report(folder, tasks, await settled(started, folder, await started.run.submit(tasks)))

    assert findings == Findings() and made.passed
    assert figures.tokens_generated == figures.tokens_delivered == 3 * SAMPLES * TURNS * TOKENS
    assert (figures.once_effects, figures.replies_resumed, figures.episodes_restarted) == (SAMPLES * TURNS, 0, 0)
    assert "0.00% were generated again, within the limit of 5%" in table(made)


@pytest.mark.parametrize("journalled", [True, False])
async def test_without_the_journal_too_much_is_generated_again(started, folder, journals, monkeypatch, journalled):
    if not journalled:
        monkeypatch.setattr(Journal, "claim", lambda *_: None)
    tasks = make_tasks(folder, RERUN)
    groups = await kill_the_runner_at(started, folder, tasks, journals, Chat, "_generate", is_third_turn)
    findings, figures, made = report(folder, tasks, groups)

    assert findings == Findings()
    assert figures.share_generated_again == (0 if journalled else 3 / (3 + TURNS))
    assert made.passed == journalled == (figures.share_generated_again <= MAX_SHARE_AGAIN)
    assert ("over the limit" in table(made)) != journalled


@pytest.mark.parametrize("rule", [True, False])
async def test_without_the_once_rule_an_interrupted_effect_is_applied_twice(
    started, folder, journals, monkeypatch, rule
):
    if not rule:
        monkeypatch.setattr(Journal, "_drop_steps", lambda *_: None)
    tasks = make_tasks(folder, RECORDED)
    groups = await kill_the_runner_at(started, folder, tasks, journals, sandbox, "_observe", lambda *_: True)
    findings, figures, made = report(folder, tasks, groups)

    assert (figures.effects_applied_twice, figures.episodes_restarted) == ((0, SAMPLES) if rule else (SAMPLES, 0))
    assert findings == Findings(corrupt=set() if rule else {"0"})
    assert rule or (not made.passed and f"{SAMPLES} applied twice" in table(made))


async def test_an_effect_that_is_surplus_or_missing_and_a_sandbox_that_is_left_are_reported(started, folder):
    tasks = make_tasks(folder, RECORDED)
    groups = await settled(started, folder, await started.run.submit(tasks))
    path = folder / "destroyed" / groups[0].experiences[0].info["sandbox"]
    effects = path.read_text().splitlines()

    def judged(*lines):
        path.write_text("".join(f"{line}\n" for line in lines))
        findings, figures, made = report(folder, tasks, groups)
        counts = figures.effects_applied_twice, figures.effects_not_in_episode, figures.sandboxes_left
        assert made.passed != any(counts)
        return findings.corrupt, *counts

    assert judged(*effects, effects[-1]) == (set(), 1, 0, 0)
    assert judged(*effects, "3:another") == (set(), 0, 1, 0)
    assert judged(*effects[:-1]) == ({"0"}, 0, 0, 0)
    (folder / "sandboxes" / "attempt-1").touch()
    assert judged(*effects) == (set(), 0, 0, 1)


async def test_a_wrong_token_or_logprob_and_tokens_behind_a_wrong_prompt_are_corrupt(started, folder):
    tasks = make_tasks(folder, RERUN)
    await settled(started, folder, await started.run.submit(tasks))

    async def judged(name, change):
        (group,) = await started.delivered()
        first, second = group.experiences[:2]
        for each in name.split():
            setattr(first, each, array := getattr(first, each).copy())
            change(array, getattr(second, each))
        return check_episodes(tasks, reading([group]), folder)[0]

    def lower(position):
        return lambda array, _: np.subtract.at(array, position, 1)

    def take(part):
        return lambda array, other: array[part].__setitem__(..., other[part])

    corrupt = Findings(corrupt={"1"})
    assert await judged("logprobs", take(slice(0))) == Findings()
    for position in (0, TOKENS + 10, -TOKENS, -2):
        assert await judged("logprobs", lower(position)) == await judged("response_ids", lower(position)) == corrupt
    assert await judged("prompt_ids", lower(8)) == corrupt
    # The engine did sample these tokens with these logprobs, but after a sibling's earlier turns.
    assert await judged("response_ids logprobs", take(slice(-TOKENS, -1))) == corrupt
    assert (await judged("response_ids logprobs", take(slice(None)))).duplicated == {"1"}


async def test_a_reply_that_follows_a_wrong_prompt_is_corrupt_though_all_else_agrees(started, folder, monkeypatch):
    generate = CountingEngine.generate

    async def on_another_prompt(self, request, on_chunk=None):
        return await generate(self, msgspec.structs.replace(request, prompt=request.prompt[::-1].copy()), on_chunk)

    monkeypatch.setattr(CountingEngine, "generate", on_another_prompt)
    tasks = make_tasks(folder, RECORDED, LONG_REPLY)
    groups = await settled(started, folder, await started.run.submit(tasks))
    assert report(folder, tasks, groups)[0] == Findings(corrupt={"0", "3"})


async def test_a_long_reply_that_outlives_its_engine_is_intact_and_its_lost_tokens_count(
    started, folder, journals, monkeypatch
):
    generate = CountingEngine.generate

    async def stall_after_a_chunk(self, request, on_chunk=None):
        if request.offset or not on_chunk:
            return await generate(self, request, on_chunk)
        on_chunk((await generate(self, request))[:TOKENS])
        await asyncio.Future()

    monkeypatch.setattr(CountingEngine, "generate", stall_after_a_chunk)
    tasks = make_tasks(folder, LONG_REPLY)
    batch = await started.run.submit(tasks)
    await eventually(lambda: sum(journal.progress for journal in journals) == SAMPLES * TOKENS)
    for engine in started.live("engine"):
        await engine.kill()
    faults = [Fault(EPISODE_KINDS[1], range(4), 0, injected_at=float("inf"))]
    findings, figures = check_episodes(tasks, reading(await settled(started, folder, batch)), folder, faults)

    assert findings == Findings() and figures.replies_resumed == SAMPLES
    # A new engine also generates a token or two to test itself.
    assert figures.tokens_again_by_fault == {"kill-engine": pytest.approx(SAMPLES * (TURNS - 1) * TOKENS, abs=8)}


async def test_the_step_in_progress_counts_when_a_request_is_aborted(folder):
    engine = CountingEngine(EngineConfig(kind="sim", args={"latency": 3600, "folder": str(folder)}))
    await engine.start()
    running = asyncio.create_task(engine.generate(Request(np.arange(5, dtype=np.int32), Sampling(max_tokens=99), 0)))
    await eventually(event_log.generations(folder).read_new)
    running.cancel()
    assert check_episodes([], [], folder)[1].tokens_generated == TOKENS_PER_STEP


def test_samples_that_run_again_after_the_stack_is_killed_are_attributed_to_that():
    runner, _, stack = EPISODE_KINDS
    faults = [Fault(runner, range(10), 0, pid=7, injected_at=10.0), Fault(stack, range(10, 20), 0, injected_at=20.0)]
    starts = [event_log.Start("3", 0, pid, time) for pid, time in ((7, 9.0), (8, 11.0), (9, 28.0))]
    kinds = rows(faults, Findings(), starts)[1]
    assert [(row.redone, row.takeover_max) for row in kinds.values()] == [(1, 1.0), (1, 8.0)]
