"""An episode with an experience for each turn takes memory and storage in proportion to its length."""

import numpy as np
import pytest

from tests.support.rig import tasks
from tests.support.scripted import assert_exact, script, user_file

WORKFLOW = """
returned = []

async def play(task, ctx, style):
    chat = ctx.chat(task.messages)
    for turn in range(40):
        if style == "branch":
            await chat.generate()
            chat.messages.pop()
        reply = await chat.generate()
        if style == "drop thoughts":
            chat.messages[-1]["content"] = reply.text.partition("</think>")[2]
        chat.add("user", f"{ctx.sample} {turn:200}")
    returned.append(chat.experiences(1.0, per_turn=True))
    return returned[-1]
"""


def bytes_held(experiences):
    owners = (e.prompt_ids if e.prompt_ids.base is None else e.prompt_ids.base for e in experiences)
    return sum({id(owner): owner.nbytes for owner in owners}.values())


@pytest.mark.parametrize("style", ["plain", "branch", "drop thoughts"])
async def test_turns_share_their_ids_and_messages_from_the_runner_to_the_reader(rig, tmp_path, monkeypatch, style):
    replies = iter(range(1000))
    served = script(monkeypatch, lambda prompt: f"<think>hm</think>Reply {next(replies)}.")
    module = user_file(tmp_path, WORKFLOW)
    started = await rig(workflow="user.py:play")
    await started.roll(tasks(1, n=2, workflow_args={"style": style}))
    (group,) = await started.delivered()

    assert_exact(group.experiences, served)
    sent = sorted(module.returned, key=lambda turns: turns[0].sample)
    assert [turn.messages for turn in group.experiences if turn.turn] == [t.messages for s in sent for t in s[1:]]
    one_sequence = group.experiences[-1].tokens.nbytes
    assert (await started.store.ledger()).bytes < 2 * 2.5 * one_sequence
    for turns in sent:
        assert bytes_held(turns) < 1.1 * one_sequence
        assert len({id(message) for turn in turns for message in turn.messages}) <= 3 * len(turns)
        with pytest.raises(ValueError, match="read-only"):
            turns[-1].prompt_ids[0] = 0
        with pytest.raises(TypeError, match="read-only"):
            turns[-1].messages[0]["content"] = "changed"
    assert np.shares_memory(group.experiences[-1].prompt_ids, group.experiences[-10].prompt_ids)


async def test_a_workflow_may_change_the_messages_of_one_turn_of_a_short_episode(rig, tmp_path):
    user_file(
        tmp_path,
        """
        async def play(task, ctx):
            chat = ctx.chat(task.messages)
            for _ in range(3):
                await chat.generate()
                chat.add("user", "More.")
            turns = chat.experiences(1.0, per_turn=True)
            turns[1].messages[0]["content"] = "changed"
            return turns[1:]
        """,
    )
    started = await rig(workflow="user.py:play")
    await started.roll(tasks(1))
    (group,) = await started.delivered()
    assert [turn.messages[0]["content"] for turn in group.experiences] == ["changed", "question 0"]
