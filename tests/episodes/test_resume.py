"""After a crash, a workflow's model calls are answered from the journal, with no change to the workflow."""

import asyncio
import itertools

import numpy as np
import pytest

from rollstream.cli.display.report import report
from rollstream.drill.leftovers import leftovers
from rollstream.engines.sim import SimEngine, expected
from rollstream.monitoring.prometheus import exposition
from rollstream.monitoring.status import status
from rollstream.monitoring.step import of_step
from rollstream.store.keys import Key
from rollstream.util.seeds import derive
from tests.support.crashes import journals, kill_runners, recovery, saved
from tests.support.rig import tasks
from tests.support.scripted import CALL, assert_exact, script
from tests.support.waiting import eventually

THIRTY_TURNS = """
async def flow(task, ctx):
    RUNS[ctx.sample] += 1
    chat = ctx.chat(task.messages)
    for turn in range(30):
        if turn == 25 and ctx.sample >= task.data.get("finishing", 0):
            await crash_point()
        await chat.generate()
        chat.add("user", f"go on {turn}")
    return chat.experience(1.0)
"""

KINDS = {
    "async": THIRTY_TURNS,
    "blocking": """
        def flow(task, ctx):
            chat = ctx.chat(task.messages)
            for turn in range(30):
                if turn == 25:
                    blocking_crash_point(ctx)
                chat.generate()
                chat.add("user", "go on")
            return chat.experience(1.0)
    """,
    "class": """
        class flow:
            def run(self, task, ctx):
                chat = ctx.chat(task.messages)
                for turn in range(30):
                    if turn == 25:
                        blocking_crash_point(ctx)
                    chat.generate()
                    chat.add("user", "go on")
                return chat.experience(1.0)
    """,
    "openai": """
        async def flow(task, ctx):
            recording, messages = ctx.openai(), list(task.messages)
            for turn in range(30):
                if turn == 25:
                    await crash_point()
                answer = await recording.async_client.chat.completions.create(model="any", messages=messages)
                messages.append({"role": "assistant", "content": answer.choices[0].message.content})
                messages.append({"role": "user", "content": "go on"})
            return recording.experiences(1.0)
    """,
}


def numbered_replies(monkeypatch):
    """Give every reply another text of 4 tokens, so that one which is generated twice shows."""
    numbers = itertools.count()
    return script(monkeypatch, lambda _: f"{next(numbers):03}")


@pytest.mark.parametrize("kind", KINDS)
async def test_a_runner_killed_at_turn_25_of_30_goes_on_from_there(crashing, monkeypatch, kind):
    served = numbered_replies(monkeypatch)
    run = await crashing(KINDS[kind])
    experiences = await run.through_a_crash(tasks(1, n=2), held=2)

    assert len(served) == 2 * 30 and len(experiences) == 2
    assert_exact(experiences, served)
    assert recovery(experiences) == {"tokens_resumed": 2 * 25 * 4}
    assert not {Key.EPISODES, "episode_bytes"} & {name.split()[0] for name in await leftovers(run.rig.store.client)}


async def test_samples_that_had_finished_are_not_run_again(crashing, monkeypatch):
    served = numbered_replies(monkeypatch)
    run = await crashing(THIRTY_TURNS, runners={"count": 1, "slots": 32})
    batch = await run.rig.run.submit(tasks(1, n=32, data={"finishing": 28}))
    await eventually(lambda: len(run.user.HELD) == len(journals(run.rig)) == 4)
    await run.crash()
    experiences = await run.result(batch)

    assert [run.user.RUNS[sample] for sample in range(32)] == [1] * 28 + [2] * 4
    assert [experience.sample for experience in experiences] == list(range(32)) and len(served) == 32 * 30
    assert (await run.rig.delivered())[0].task.data == {"finishing": 28}


async def test_the_tools_workflow_reruns_its_tools_with_the_same_call_ids(crashing, monkeypatch):
    served = script(monkeypatch, lambda prompt: CALL if prompt.count("<tool_response>") < 4 else "5")
    source = """
        async def add(a: int, b: int):
            RUNS["add"] += 1
            if RUNS["add"] == 3:
                await crash_point()
            return a + b
    """
    run = await crashing(source, workflow="tools", tools=["user.py:add"], reward="math", sampling={"max_tokens": 99})
    (resumed,) = await run.through_a_crash(tasks(1, reference="5"), held=1)
    assert len(served) == 5 and run.user.RUNS["add"] == 3 + 4
    assert_exact([resumed], served)

    ids = [message["tool_call_id"] for message in resumed.messages if message["role"] == "tool"]
    seeds = [request.seed for _, request, _ in served]
    assert ids == [f"{derive(seed, 0) >> 26:09x}" for seed in seeds[:4]] and len(set(ids)) == 4


async def test_chats_that_run_at_once_get_their_own_replies_and_seeds_in_any_order(crashing, monkeypatch):
    source = """
        async def flow(task, ctx):
            RUNS[task.id] += 1
            opening = ctx.chat("first")
            await opening.generate()

            async def branch(name):
                chat = ctx.chat(name)
                for turn in range(4):
                    if turn == 2:
                        await crash_point()
                    await chat.generate()
                    chat.add("user", "more")
                return chat.experience(1.0)

            names = ["a", "b", "c", "c"]
            branches = await asyncio.gather(*map(branch, names if RUNS[task.id] == 1 else names[::-1]))
            return [opening.experience(1.0), *branches]
    """
    served = numbered_replies(monkeypatch)
    run = await crashing(source)
    experiences = await run.through_a_crash(tasks(1), held=4)
    assert len(served) == 1 + 4 * 4 == len({request.seed for _, request, _ in served})
    assert_exact(experiences, served)
    assert served[0][1].seed == experiences[0].seed


async def test_a_resumed_sample_is_the_one_that_an_unbroken_run_gives(crashing, rig):
    run = await crashing(THIRTY_TURNS)
    batch = await run.rig.run.submit(tasks(1), batch_id="same")
    await run.crash()
    (resumed,) = await run.result(batch)

    other = await rig(workflow="user.py:flow", name="unbroken" + run.rig.config.name, dir=run.rig.config.base / "other")
    await other.roll(tasks(1), batch_id="same")
    (unbroken,) = (await other.delivered())[0].experiences
    assert resumed.tokens.tolist() == unbroken.tokens.tolist()
    assert resumed.logprobs.tolist() == unbroken.logprobs.tolist()


async def test_replies_and_scores_of_auxiliary_models_are_resumed_too(crashing, monkeypatch):
    source = """
        async def flow(task, ctx):
            said = [await ctx.models["user"].reply("object"), await ctx.models["user"].reply("object")]
            said.append(await ctx.models["policy"].reply("object", seed=7))
            LOG.append((said, (await ctx.models["user"].score([1, 2, 3])).tolist()))
            chat = ctx.chat(" ".join(said))
            await chat.generate()
            await crash_point()
            return chat.experience(1.0)
    """
    served, scores = numbered_replies(monkeypatch), itertools.count()

    async def score(engine, tokens):
        return np.full(2, -next(scores), np.float32)

    monkeypatch.setattr(SimEngine, "score", score)
    run = await crashing(source, models={"user": {"kind": "sim"}})
    experiences = await run.through_a_crash(tasks(1))
    assert run.user.LOG == [(["000", "001", "002"], [0, 0])] * 2 and len(served) == 4
    assert recovery(experiences) == {"tokens_resumed": 16}


async def test_a_tool_whose_output_differs_on_the_rerun_never_gets_the_old_tokens_behind_it(crashing, monkeypatch):
    source = """
        async def flow(task, ctx):
            RUNS[0] += 1
            chat = ctx.chat(task.messages)
            for turn in range(6):
                if turn == 5:
                    await crash_point()
                await chat.generate()
                chat.add("user", f"run {RUNS[0]}" if turn == 1 else "the same")
            return chat.experience(1.0)
    """
    served = numbered_replies(monkeypatch)
    run = await crashing(source)
    experiences = await run.through_a_crash(tasks(1))

    assert len(served) == 5 + 4
    assert_exact(experiences, served[:2] + served[5:])
    assert recovery(experiences) == {"tokens_resumed": 8, "tokens_redone": 12, "episodes_diverged": 1}

    found = await status(run.rig.store)
    assert "8 tokens resumed, 12 redone; 1 episode diverged, 0 started over" in report(found)
    assert f'rollstream_tokens_redone_total{{run="{found["name"]}"}} 12.0' in exposition(found).decode()
    metrics = of_step(await run.rig.delivered(), 0)
    assert (metrics["rollout/tokens_resumed"], metrics["rollout/tokens_redone"]) == (8, 12)


async def test_other_sampling_settings_on_the_rerun_are_sampled_anew(crashing, monkeypatch):
    source = """
        async def flow(task, ctx):
            RUNS[0] += 1
            chat = ctx.chat(task.messages)
            await chat.generate(temperature=1 / RUNS[0])
            await crash_point()
            return chat.experience(1.0)
    """
    served = numbered_replies(monkeypatch)
    experiences = await (await crashing(source)).through_a_crash(tasks(1))
    assert_exact(experiences, served[1:])


@pytest.mark.parametrize("victim", ["engine", "runner"])
async def test_a_long_reply_goes_on_from_its_last_chunk_under_the_new_weights(crashing, monkeypatch, victim):
    requests, generate = [], SimEngine.generate

    async def stalling(engine, request, on_chunk):
        requests.append(request)
        if len(requests) > 1:
            engine.version = 1
            return await generate(engine, request, on_chunk)
        for start in range(0, 80, 20):
            on_chunk(engine._reply(request)[start : start + 20])
        await asyncio.Future()

    monkeypatch.setattr(SimEngine, "generate", stalling)
    run = await crashing("", workflow="chat", reward="math", sampling={"max_tokens": 100})
    batch = await run.rig.run.submit(tasks(1, reference="1"))
    await eventually(lambda: [journal.progress for journal in journals(run.rig)] == [80])
    await saved(run.rig)
    await run.rig.live(victim)[0].kill()
    (experience,) = await run.result(batch)

    first, rest = requests
    assert (rest.sampling.max_tokens, rest.offset, rest.seed) == (20, 80, derive(first.seed, 80))
    pieces = expected(first.prompt, first.seed, 80), expected(experience.tokens[:-20], rest.seed, 20)
    assert experience.response_ids.tolist() == [*pieces[0][0], *pieces[1][0]]
    assert experience.logprobs.tolist() == [*pieces[0][1], *pieces[1][1]]
    assert experience.spans == [(0, 80, 0), (80, 100, 1)] and experience.finish_reason == "length"
    assert recovery([experience]) == {"tokens_resumed": 80}


async def test_a_constrained_reply_starts_again_after_its_engines_death_and_is_replayed_whole(crashing, monkeypatch):
    calls = []

    async def chunking(engine, request, on_chunk=None):
        reply = engine._reply(request)
        if not request.constraint:
            return reply  # This is the test request that a replaced engine gets.
        calls.append(reply)
        if on_chunk:
            on_chunk(reply[:4])
        return reply if len(calls) > 1 else await asyncio.Future()

    monkeypatch.setattr(SimEngine, "generate", chunking)
    monkeypatch.setattr(SimEngine, "capabilities", SimEngine.capabilities | {"constraint"})
    source = """
        async def flow(task, ctx):
            chat = ctx.chat(task.messages)
            await chat.generate(regex=".*")
            await crash_point()
            return chat.experience(1.0)
    """
    run = await crashing(source)
    batch = await run.rig.run.submit(tasks(1))
    await eventually(lambda: calls)
    assert not any(caller.answers for caller in run.rig.live("engine")[0].target._callers.values())
    assert [journal.entries for journal in journals(run.rig)] == [[]]
    await run.rig.live("engine")[0].kill()
    await run.crash()
    (experience,) = await run.result(batch)
    assert len(calls) == 2 and experience.response_ids.tolist() == calls[1].ids.tolist()


async def test_a_reply_that_the_workflow_gave_up_on_is_given_up_on_again(crashing, monkeypatch):
    async def reply_to(prompt):
        if "slow" in prompt and not asked:
            asked.append(prompt)
            await asyncio.Future()
        return "an answer"

    asked, served = [], script(monkeypatch, reply_to)
    source = """
        async def flow(task, ctx):
            try:
                await asyncio.wait_for(ctx.chat("slow").generate(), 0.1)
                chat = ctx.chat("it answered")
            except TimeoutError:
                chat = ctx.chat("it did not answer")
            await chat.generate()
            await crash_point()
            return chat.experience(1.0)
    """
    assert_exact(await (await crashing(source)).through_a_crash(tasks(1)), served)


async def test_a_stop_string_that_straddles_the_break_still_ends_the_reply(crashing, monkeypatch):
    generate = SimEngine.generate

    async def stalling(engine, request, on_chunk):
        if request.offset:
            return await generate(engine, request, on_chunk)
        on_chunk(engine._reply(request)[:5])
        await asyncio.Future()

    monkeypatch.setattr(SimEngine, "generate", stalling)
    engine, sampling = {"args": {"replies": ["7 <END> and on"]}}, {"max_tokens": 99, "stop": ["<END>"]}
    run = await crashing("", workflow="chat", reward="math", engine=engine, sampling=sampling)
    batch = await run.rig.run.submit(tasks(1, reference="7"))
    await eventually(lambda: [journal.progress for journal in journals(run.rig)] == [5])
    await run.rig.live("engine")[0].kill()
    (experience,) = await run.result(batch)
    assert (experience.response, len(experience.response_ids), experience.finish_reason) == ("7 ", 7, "stop")


@pytest.mark.parametrize("ending", ["raise ValueError", "await asyncio.Future()"])
async def test_the_workflows_own_exception_or_timeout_clears_the_journal(crashing, monkeypatch, ending):
    source = f"""
        async def flow(task, ctx):
            LOG.append(ctx.episode_id)
            chat = ctx.chat(task.messages)
            await chat.generate()
            await ctx._journal.flush()
            if len(LOG) == 1:
                {ending}
            return chat.experience(1.0)
    """
    served = numbered_replies(monkeypatch)
    run = await crashing(source, scheduler={"retries": 1, "timeout": 1})
    experiences = await run.result(await run.rig.run.submit(tasks(1)))
    assert_exact(experiences, served[1:])
    assert len(set(run.user.LOG)) == 2 and not recovery(experiences)


async def test_an_episode_goes_on_after_a_restart_of_everything_but_redis(crashing, rig, monkeypatch):
    served = numbered_replies(monkeypatch)
    run = await crashing(THIRTY_TURNS, scheduler={"leader_ttl": 0.2})
    await run.rig.run.submit(tasks(1))
    await eventually(lambda: run.user.HELD)
    await saved(run.rig)
    await run.rig.stop()
    run.rig.services.clear()

    run.user.holding = False
    again = await rig(workflow="user.py:flow")
    (group,) = await eventually(again.delivered)
    assert len(served) == 30
    assert_exact(group.experiences, served)


async def test_a_short_sample_writes_nothing_until_its_runner_drains(crashing, monkeypatch):
    served = numbered_replies(monkeypatch)
    run = await crashing(THIRTY_TURNS, runners={"count": 1, "slots": 2})
    monkeypatch.setattr("rollstream.runners.runner.SAVE_AFTER", 600)
    batch = await run.rig.run.submit(tasks(1, n=2, data={"finishing": 1}))
    await eventually(lambda: run.user.HELD and len(served) == 55)
    with monkeypatch.context() as patch:
        ticks = []
        patch.setattr("rollstream.runners.attempt.Attempt.check_advanced", lambda _: ticks.append(None))
        await eventually(lambda: len(ticks) > 2)
    assert (await run.rig.store.ledger()).journal_bytes == (await run.rig.store.ledger()).bytes == 0

    await run.rig.run.scale(0)
    await run.crash()
    await run.rig.run.scale(1)
    assert_exact(await run.result(batch), served)
    assert run.user.RUNS == {0: 1, 1: 2}


async def test_an_episode_that_advances_between_crashes_is_never_quarantined(crashing, monkeypatch):
    source = """
        async def flow(task, ctx):
            RUNS[0] += 1
            chat = ctx.chat(task.messages)
            for turn in range(8):
                await chat.generate()
                chat.add("user", "go on")
                if turn == RUNS[0]:
                    await crash_point()
            return chat.experience(1.0)
    """
    served = numbered_replies(monkeypatch)
    run = await crashing(source)
    batch = await run.rig.run.submit(tasks(1))

    def crash_counts():
        return [job.state.crashes for job in run.rig.scheduler.leader.assigner._jobs[1].values()]

    for crash in range(5):
        await eventually(lambda: run.user.HELD and crash_counts() == [0])
        await run.crash(again=crash < 4)
    assert_exact(await run.result(batch), served)
    assert not any(actor.replica.quarantine for actor in run.rig.actors.actors)


@pytest.mark.parametrize("prompt", ["'the same'", "str(RUNS[0])"], ids=["replaying", "diverging"])
async def test_a_task_that_always_crashes_its_runner_at_one_turn_is_still_found(crashing, prompt):
    source = f"""
        async def flow(task, ctx):
            RUNS[0] += 1
            chat = ctx.chat({prompt})
            for turn in range(3):
                await chat.generate()
                chat.add("user", "go on")
            await crash_point()
    """
    run = await crashing(source)
    batch = await run.rig.run.submit(tasks(1))
    for _ in range(4):
        await eventually(lambda: run.user.HELD)
        await saved(run.rig)
        run.user.HELD.clear()
        await kill_runners(run.rig)
    (outcome,) = [each async for each in batch.outcomes(120)]
    assert outcome.outcome == "dead" and "crashed or froze its runner twice" in outcome.reason
    assert (await run.rig.store.ledger()).journal_bytes == 0


async def test_a_resumed_attempt_does_not_shorten_the_dynamic_timeout(crashing):
    run = await crashing(THIRTY_TURNS)
    await run.through_a_crash(tasks(1))
    assert await run.rig.store.client.counter("slices") == 0
    await run.rig.roll(tasks(1))
    assert await run.rig.store.client.counter("slices") == 1
