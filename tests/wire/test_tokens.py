"""Slicing and joining sampled tokens."""

import itertools

import numpy as np
import pytest

from rollstream.errors import RollstreamError
from rollstream.wire.tokens import Tokens

IDS = np.arange(10, 16, dtype=np.int32)
REPLY = Tokens(IDS, -IDS.astype(np.float32), "stop", [(0, 2, 7), (2, 3, 8), (3, 6, 9)], {"top": np.c_[IDS, IDS + 1]})
READ = np.arange(7, 15)
"""The ids that the model read to sample `REPLY`, after the prompt 7, 8, 9."""


def as_lists(tokens):
    arrays = {name: array.tolist() for name, array in tokens.arrays.items()}
    return tokens.ids.tolist(), tokens.logprobs.tolist(), tokens.finish_reason, tokens.spans, arrays


def test_a_slice_keeps_every_field_aligned_and_ends_the_reply_only_at_its_end():
    assert as_lists(REPLY[1:3]) == ([11, 12], [-11, -12], "", [(0, 1, 7), (1, 2, 8)], {"top": [[11, 12], [12, 13]]})
    assert as_lists(REPLY[-1:]) == ([15], [-15], "stop", [(0, 1, 9)], {"top": [[15, 16]]})
    assert as_lists(REPLY[4:2]) == ([], [], "", [], {"top": []})
    with pytest.raises(ValueError, match="step"):
        REPLY[::2]


def test_joining_undoes_any_slicing():
    for first, second in itertools.combinations_with_replacement(range(7), 2):
        assert as_lists(Tokens.join([REPLY[:first], REPLY[first:second], REPLY[second:]])) == as_lists(REPLY)


def test_input_arrays_have_the_prompts_rows_in_the_first_slice_and_end_before_its_last_token():
    reply = Tokens(IDS, REPLY.logprobs, "stop", REPLY.spans, {}, {"read": READ})
    assert [reply[part].input_arrays["read"].tolist() for part in np.s_[:2, 2:4, -1:]] == [
        [7, 8, 9, 10],
        [11, 12],
        [14],
    ]
    for first, second in itertools.combinations_with_replacement(range(7), 2):
        joined = Tokens.join([reply[:first], reply[first:second], reply[second:]])
        assert joined.input_arrays["read"].tolist() == READ.tolist()


def test_chunks_with_different_arrays_are_not_joined():
    bare = Tokens(IDS, REPLY.logprobs, "", [(0, 6, 7)])
    for chunks in ([bare, REPLY], [REPLY, bare]):
        with pytest.raises(RollstreamError, match="only some chunks of a reply have the array 'top'"):
            Tokens.join(chunks)
