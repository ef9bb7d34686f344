"""What a group's experiences have in common is stored once, and a large group is copied once."""

import copy
import json
import pickle
import tracemalloc

import msgspec
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.errors import FormatError
from rollstream.wire import Experience, Group, Task, decode_group, encode_group
from rollstream.wire.codec import payload_of
from rollstream.wire.experience import peek_messages
from rollstream.wire.sharing import arrays

TURN = 300
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": [1]}}}]}


def group(experiences):
    return Group(batch_id="b", task=Task(id="t", prompt="p"), experiences=experiences)


def ids(seed, length):
    return np.random.default_rng(seed).integers(0, 50_000, length, np.int32)


def experience(prompt, response, **fields):
    return Experience(prompt_ids=prompt, response_ids=response, **{"logprobs": response / -7} | fields)


def conversation(length):
    return [copy.deepcopy(CALL), *({"role": "user", "content": f"{number:400}"} for number in range(length))]


def per_turn(turns, sample=0):
    """Return an experience for each turn of an episode, with arrays and messages that are equal and not shared."""
    whole = ids(sample, (turns + 1) * TURN)
    return [
        experience(whole[:end].copy(), whole[end : end + 100].copy(), messages=conversation(turn + 1), sample=sample)
        for turn, end in enumerate(range(TURN, len(whole), TURN))
    ]


def plain(value):
    """Return a value in a form whose equality is exact, also for NaN, the type of a number and the order of keys."""
    exact = msgspec.msgpack.Encoder(enc_hook=lambda array: (str(array.dtype), array.shape, array.tobytes()))
    return exact.encode(value)


def size_after_round_trip(experiences):
    payload = encode_group(group(experiences))
    back = decode_group(payload)
    assert plain(back) == plain(group(experiences))
    assert encode_group(back) == payload
    return len(payload)


def peak_of(call, *arguments):
    tracemalloc.start()
    try:
        return call(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_experience_for_each_turn_costs_about_one_sequence_and_is_read_as_views():
    turns = per_turn(60)
    whole = experience(turns[0].prompt_ids, turns[-1].tokens[TURN:], messages=turns[-1].messages)
    assert size_after_round_trip(turns) < size_after_round_trip([whole])

    payload = encode_group(group(turns))
    back, peak = peak_of(decode_group, payload)
    assert peak < 2 * len(payload)
    for turn in back.experiences:
        assert np.shares_memory(turn.prompt_ids, np.frombuffer(payload, np.uint8)) and turn.prompt_ids.flags.aligned


def test_branches_store_their_trunk_once():
    prompt, trunk = ids(0, 10), ids(1, 20_000)
    main = experience(prompt, np.concatenate((trunk, ids(2, 100))))
    branches = [experience(np.concatenate((prompt, trunk, ids(seed, 50))), ids(seed, 100)) for seed in range(3, 11)]
    assert size_after_round_trip([main, *branches]) < 1.1 * (trunk.nbytes + main.logprobs.nbytes)


def test_prompts_that_differ_only_in_their_ends_share_the_rest():
    """A template that opens a thought, and drops it from the history, gives such prompts."""
    history = ids(0, 50 * TURN)
    turns = [experience(np.append(history[:end], [7, 8]), ids(end, 10)) for end in range(TURN, len(history), TURN)]
    assert size_after_round_trip(turns) < 1.3 * history.nbytes
    assert not any(turn.prompt_ids.flags.writeable for turn in decode_group(encode_group(group(turns))).experiences)


def test_experiences_that_each_hold_the_episode_so_far_share_every_array():
    whole, routes = ids(0, 30 * TURN), ids(1, 30 * TURN * 6).reshape(-1, 3, 2)
    turns = [
        experience([1], whole[:end].copy(), mask=whole[:end] % 2, arrays={"routes": routes[:end].copy()})
        for end in range(TURN, len(whole) + 1, TURN)
    ]
    assert size_after_round_trip(turns) < 1.05 * size_after_round_trip(turns[-1:])


@st.composite
def overlapping(draw):
    """Draw experiences whose fields are cut from a few sequences over few values, so that they overlap in every way."""
    sources = [np.array(draw(st.lists(st.integers(0, 2), min_size=1, max_size=40))) for _ in range(2)]
    sources.append(np.append(sources[0][: draw(st.integers(0, 40))], sources[1]))
    odd = np.array([0.0, -0.0, np.nan])
    messages = [CALL, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1.0}, {"a": True}, {"a": np.ones(3)}, {"a": "x" * 1024}]
    experiences = []
    for _ in range(draw(st.integers(0, 8))):
        source = draw(st.sampled_from(sources))
        split = draw(st.integers(1, len(source)))
        response = draw(st.sampled_from([source[split:], *sources]))[: draw(st.integers(0, 80))]
        wide = np.zeros((len(response), 2, 40), draw(st.sampled_from(["f2", "i2", "u1"])))
        wide[:, draw(st.integers(0, 1)), -1] = response
        named = {"wide": wide, "turned": wide.transpose(0, 2, 1), "empty": wide[:, :0], "back": odd[response][::-1]}
        experiences.append(
            experience(
                source[:split],
                response,
                logprobs=odd[response],
                mask=draw(st.sampled_from([None, response])),
                arrays={name: named[name] for name in draw(st.lists(st.sampled_from(list(named)), unique=True))},
                messages=draw(st.lists(st.sampled_from(messages), max_size=4)),
                info=draw(st.sampled_from([{}, {"source": source, "scalar": np.array(1.5)}])),
                sample=draw(st.integers(0, 1)),
            )
        )
    return experiences


@settings(max_examples=150, deadline=None, database=None)
@given(overlapping(), st.sampled_from([0, 100, 1 << 20]), st.sampled_from([8, 200, 1 << 20]))
def test_any_group_comes_back_bit_for_bit(experiences, inline_bytes, block_bytes):
    before = plain(group(experiences))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_INLINE_BYTES", inline_bytes)
        patch.setattr(arrays, "_BLOCK_BYTES", block_bytes)
        assert plain(decode_group(encode_group(group(experiences)))) == before == plain(group(experiences))


@pytest.mark.parametrize("where", ["ids", "flat", "shaped", "strided", "one row", "info", "many"])
def test_a_large_group_is_copied_once_by_encoding_and_never_by_decoding(where):
    def large(seed):
        data, few = ids(seed, 1 << 21), ids(seed, 4)
        return {
            "ids": lambda: [experience(data[::-1], data, logprobs=data.view(np.float32))],
            "flat": lambda: [experience([1], data, arrays={"x": data + 1})],
            "shaped": lambda: [experience([1], few, arrays={"x": data.reshape(4, -1, 2)})],
            "strided": lambda: [experience([1], few, arrays={"x": data.reshape(-1, 4).T})],
            "one row": lambda: [experience([seed + 1], few[:1], arrays={"x": data.reshape(1, -1)})],
            "info": lambda: [experience([1], few, info={"image": data})],
            "many": lambda: [experience([1], part) for part in np.split(data, 64)],
        }[where]()

    given = group(large(0) + large(1))
    payload, peak = peak_of(payload_of, given)
    assert len(payload) > 16 << 20 and peak < 1.2 * len(payload)
    for data in (payload, bytearray(payload), memoryview(bytearray(payload))):
        back, peak = peak_of(decode_group, data)
        assert peak < 0.05 * len(payload)
        for turn in back.experiences:
            found = (turn.prompt_ids, turn.response_ids, turn.logprobs, *turn.arrays.values(), *turn.info.values())
            assert not any(array.flags.writeable for array in found)
    assert plain(back) == plain(given)


@pytest.mark.parametrize("turns", [32, 33])
@pytest.mark.parametrize("pass_on", [lambda read: read, copy.deepcopy, lambda read: pickle.loads(pickle.dumps(read))])
def test_messages_are_plain_and_a_change_to_one_experiences_reaches_no_other(turns, pass_on):
    read, expected = pass_on(decode_group(encode_group(group(per_turn(turns))))), group(per_turn(turns))
    for first in (read.experiences[0], expected.experiences[0]):
        first.messages[0]["tool_calls"][0]["function"]["arguments"]["a"].append(2)
        copy.copy(first).messages[1]["content"] = "changed"
        first.messages.append({"role": "user", "content": "added"})
    copy.copy(read.experiences[1]).messages[0].clear()
    expected.experiences[1].messages[0].clear()
    for found in (decode_group(encode_group(read)), read):
        assert [turn.messages for turn in found.experiences] == [turn.messages for turn in expected.experiences]
    last = read.experiences[-1].messages
    # The safe dumper refuses any subclass of list or dict.
    assert json.loads(json.dumps(last)) == conversation(turns) == yaml.safe_load(yaml.safe_dump(last))


def test_a_long_episodes_messages_are_copied_only_for_the_experiences_whose_messages_are_read():
    back = decode_group(encode_group(group(per_turn(33))))
    first, second, *_, last = back.experiences
    encode_group(back)
    last.messages[1]["content"] = "changed"
    assert peek_messages(first)[1] is peek_messages(second)[1]
    with pytest.raises(TypeError, match=r"experience\.messages"):
        msgspec.structs.asdict(first)["messages"][0]["tool_calls"].clear()


def test_a_damaged_payload_is_refused_or_read_and_never_raises_another_error():
    turns = [experience(np.arange(end), np.arange(end, end + 2), messages=conversation(3)) for end in (4, 8)]
    payload = encode_group(group([*turns, experience([0, 1, 2, 9], np.arange(2))]))
    for length in range(len(payload)):
        with pytest.raises(FormatError):
            decode_group(payload[:length])
    for position in (position for position, byte in enumerate(payload) if byte != ord(" ")):
        for byte in (0, 0x7F, 0xFF):
            try:
                decode_group(payload[:position] + bytes([byte]) + payload[position + 1 :])
            except FormatError:
                continue
