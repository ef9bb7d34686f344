"""An engine's arrays for the tokens that it read stay aligned over turns, branches, stop strings and crashes."""

import numpy as np
import pytest

from rollstream.engines.protocol import Completion
from rollstream.engines.sim import SimEngine
from rollstream.errors import InputError
from rollstream.wire import Experience, Group, decode_group, encode_group
from tests.support.rig import tasks

EPISODE = """
async def flow(task, ctx):
    chat = ctx.chat(task.messages)
    for turn in range(4):
        await chat.generate(stop="c", temperature=task.data.get("temperatures", [1] * 4)[turn])
        if turn == task.data.get("rewrite"):
            chat.messages[0] = {"role": "user", "content": "another question"}
        chat.add("user", "x" * task.data.get("observation", 3))
        if turn == 1:
            await crash_point()
    return chat.experiences(1.0, per_turn=task.data.get("per_turn", False))
"""
OPENAI = """
async def flow(task, ctx):
    recording, messages = ctx.openai(), list(task.messages)
    for turn in range(4):
        answer = await recording.async_client.chat.completions.create(model="any", messages=messages, stop="c")
        messages += [{"role": "assistant", "content": answer.choices[0].message.content}, *task.messages]
        if turn == 1:
            await crash_point()
    return recording.experiences(1.0)
"""


@pytest.fixture
def rows_sent(monkeypatch):
    """Make `sim` sample past the stop string, and give each token that it reads a row of that token's id."""
    sent = []

    async def generate(engine, request, on_chunk=None):
        ids = np.array(list(b"abcde"), np.int32)
        read = np.r_[request.prompt, ids][request.input_start : -1].astype(np.uint8)
        sent.append(len(read))
        arrays = {"read": np.tile(read[:, None, None], (1, 48, 8))}
        return Completion(ids, np.full(5, -1, np.float32), "length", [(0, 5, 0)], {}, arrays)

    monkeypatch.setattr(SimEngine, "generate", generate)
    return sent


@pytest.mark.parametrize(
    ("source", "data", "count"),
    [
        (EPISODE, {}, 1),
        (EPISODE, {"per_turn": True}, 4),
        (EPISODE, {"rewrite": 1}, 2),
        (EPISODE, {"temperatures": [1, 1, 0.5, 0.5]}, 2),
        (EPISODE, {"observation": 15_000}, 1),
        (OPENAI, {}, 1),
    ],
    ids=["one", "per turn", "rewritten", "two temperatures", "megabytes", "openai"],
)
async def test_every_token_but_the_last_has_its_own_row(crashing, rows_sent, source, data, count):
    run = await crashing(source, engine={"max_length": 65536})
    experiences = await run.through_a_crash(tasks(1, n=2, data=data), held=2)

    assert len(experiences) == 2 * count and len(rows_sent) == 2 * 4
    for experience in experiences:
        assert experience.response == "ab"
        assert (experience.input_arrays["read"] == experience.tokens[:-1, None, None]).all()
    if "rewrite" not in data:  # No turn sent the rows of an earlier one again, but for those after its stop string.
        assert sum(rows_sent) == 2 * (len(experiences[-1].tokens) - 1 + 4 * 2)


def test_the_turns_and_samples_of_a_group_store_their_common_rows_once():
    rows = np.random.default_rng(0).integers(0, 128, (1100, 48, 8), np.uint8)

    def experience(sample, length):
        own = np.concatenate([rows[:1000], rows[1000 : length - 1] + sample])
        ids = {"prompt_ids": np.arange(length - 1), "response_ids": [sample], "logprobs": [0]}
        return Experience(**ids, sample=sample, input_arrays={"routes": own})

    given = [experience(sample, length) for sample in range(8) for length in (1050, 1101)]
    payload = encode_group(Group(batch_id="b", task=tasks(1)[0], experiences=given))
    assert len(payload) < (1000 + 8 * 100 + 50) * 48 * 8
    for before, after in zip(given, decode_group(payload).experiences, strict=True):
        assert np.array_equal(before.input_arrays["routes"], after.input_arrays["routes"])


def test_an_experience_that_was_cut_without_its_input_arrays_is_not_stored():
    first, second = (
        Experience(prompt_ids=[1, 2], response_ids=[3, 4], logprobs=[0, 0], input_arrays={"routes": np.ones(3)})
        for _ in range(2)
    )
    second.response_ids, second.logprobs = second.response_ids[:1], second.logprobs[:1]
    with pytest.raises(InputError, match="2 tokens before its last but 3 routes"):
        encode_group(Group(batch_id="b", task=tasks(1)[0], experiences=[first, second]))
