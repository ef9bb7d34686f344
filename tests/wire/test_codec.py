"""Encoding and decoding tasks and groups."""

import msgspec
import numpy as np
import pytest

from rollstream.errors import FormatError, InputError
from rollstream.wire import Experience, Group, Task, decode_group, decode_task, encode_group, encode_task


def experience(prompt=(1, 2, 3), length=4, **fields):
    return Experience(prompt_ids=prompt, response_ids=range(length), logprobs=[-0.5] * length, **fields)


def group(*experiences):
    return Group(batch_id="b", task=Task(id="t", prompt="p"), experiences=list(experiences))


def test_a_group_comes_back_as_it_went_with_arrays_that_view_the_payload():
    top_k = np.arange(12, dtype=np.float16).reshape(4, 3)
    first = experience(mask=[1, 0, 1, 1], spans=[(0, 1, 3), (2, 4, 4)], arrays={"top": top_k}, reward=0.25)
    payload = encode_group(group(first, experience(prompt=(9,), sample=1), experience(sample=2)))
    back, other, shared = decode_group(payload).experiences

    assert back.tokens.tolist() == [1, 2, 3, 0, 1, 2, 3] and back.reward == 0.25
    assert back.action_mask.tolist() == [True, False, True, True] and back.versions.tolist() == [3, -1, 4, 4]
    assert back.arrays["top"].dtype == np.float16 and np.array_equal(back.arrays["top"], top_k)
    assert other.prompt_ids.tolist() == [9] and shared.prompt_ids.tolist() == [1, 2, 3]
    assert np.shares_memory(back.response_ids, np.frombuffer(payload, np.uint8))


def test_a_shared_prompt_is_stored_once():
    payload = encode_group(group(*(experience(prompt=range(256), length=768, sample=i) for i in range(8))))
    assert len(payload) < 1.02 * (256 * 4 + 8 * 768 * 8)


@pytest.mark.parametrize("fields", [{"mask": [True]}, {"arrays": {"teacher": np.zeros(5)}}, {"spans": [(0, 5, 0)]}])
def test_lengths_are_checked_against_each_other(fields):
    with pytest.raises(InputError, match="4 response tokens"):
        experience(**fields)


def test_a_field_assigned_later_is_checked_on_encoding():
    changed = experience()
    changed.logprobs = changed.logprobs[:2]
    with pytest.raises(InputError, match="2 logprobs"):
        encode_group(group(changed))


def test_a_newer_format_and_a_cut_payload_are_refused():
    payload = encode_group(group(experience()))
    with pytest.raises(FormatError, match="upgrade"):
        decode_group(payload[:1] + b"\x63" + payload[2:])
    with pytest.raises(FormatError):
        decode_group(payload[:-5])
    with pytest.raises(FormatError):
        decode_task(payload)


def test_a_task_keeps_its_text_once_and_its_object_is_left_alone():
    task = Task(id="t", prompt="x" * 1000, data={"level": [1, None]})
    before = msgspec.structs.asdict(task)
    assert len(encode_task(task)) < 1100 and decode_task(encode_task(task)) == task
    assert msgspec.structs.asdict(task) == before and task.messages[0]["content"] == task.prompt


def test_objects_are_refused_and_never_pickled():
    with pytest.raises(InputError, match="cannot be stored"):
        encode_task(Task(prompt="p", data={"code": print}))
