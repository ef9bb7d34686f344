"""An episode with an experience for each turn takes memory and storage in proportion to its length."""

import numpy as np
import pytest

from rollstream.wire.experience import peek_messages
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
    assert [t.messages for t in group.experiences if t.turn] == [peek_messages(t) for s in sent for t in s[1:]]
    one_sequence = group.experiences[-1].tokens.nbytes
    assert (await started.store.ledger()).bytes < 2 * 2.5 * one_sequence
    for turns in sent:
        assert bytes_held(turns) < 1.1 * one_sequence
        assert len({id(message) for turn in turns for message in peek_messages(turn)}) <= 3 * len(turns)
        with pytest.raises(ValueError, match="read-only"):
            turns[-1].prompt_ids[0] = 0
    assert np.shares_memory(group.experiences[-1].prompt_ids, group.experiences[-10].prompt_ids)


EDITS = """
async def play(task, ctx, turns):
    chat = ctx.chat(task.messages)
    for turn in range(turns):
        await chat.generate()
        chat.add("user", f"{turn:100}")
    found = chat.experiences(per_turn=True)
    found[1].messages[0]["content"] = "by the workflow"
    if turns == 3:
        found[1].prompt_ids[0] = -1
    return found

def reward(response, task, experience):
    experience.messages[0]["content"] = "by the reward"
    return 1.0

def operator(group):
    group.experiences[0].messages = [{"role": "user", "content": "by the operator"}]
    group.experiences[2].messages[1]["content"] = "by the operator"
    return group
"""


@pytest.mark.parametrize(("turns", "where"), [(3, "inline"), (40, "inline"), (40, "pipeline")])
async def test_each_stage_may_change_the_messages_of_one_turn(rig, tmp_path, turns, where):
    user_file(tmp_path, EDITS)
    reward, pipeline = {"use": "user.py:reward", "where": where}, {"operators": ["user.py:operator"]}
    started = await rig(workflow="user.py:play", reward=reward, pipeline=pipeline)
    await started.roll(tasks(1, workflow_args={"turns": turns}))
    (group,) = await started.delivered()
    firsts = [turn.messages[0]["content"] for turn in group.experiences]
    assert firsts == ["by the operator", "by the workflow", *["question 0"] * (turns - 3), "by the reward"]
    assert [turn.turn for turn in group.experiences[1:] if turn.messages[1]["content"] == "by the operator"] == [2]
    assert [turn.turn for turn in group.experiences if turn.prompt_ids[0] == -1] == [1] * (turns == 3)
