"""Collating experiences into padded and packed arrays, and splitting a step into micro-batches."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollstream as rs
from rollstream.client.collate import pack, pad, split
from rollstream.client.step import MicroBatch, Step
from rollstream.errors import InputError
from rollstream.wire import Experience
from tests.support.rig import tasks

TWO_TURNS = Experience(
    prompt_ids=[1, 2],
    response_ids=[3, 4, 5],
    logprobs=[-0.5, 0, -2],
    mask=[True, False, True],
    spans=[(0, 1, 6), (2, 3, 7)],
    arrays={"teacher": np.array([1, 2, 3], np.float32), "only_here": np.zeros(3)},
    reward=1,
    advantage=0.25,
)
UNSCORED = Experience(
    prompt_ids=[8], response_ids=[9], logprobs=[-1], spans=[(0, 1, 7)], arrays={"teacher": np.array([4], np.float32)}
)


def test_padded_arrays_line_up_with_the_tokens():
    np.testing.assert_equal(
        pad([TWO_TURNS, UNSCORED], pad_id=99, version=7),
        {
            "input_ids": [[1, 2, 3, 4, 5], [8, 9, 99, 99, 99]],
            "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]],
            "action_mask": [[0, 0, 1, 0, 1], [0, 1, 0, 0, 0]],
            "logprobs": [[0, 0, -0.5, 0, -2], [0, -1, 0, 0, 0]],
            "advantages": [[0, 0, 0.25, 0, 0.25], [0, np.nan, 0, 0, 0]],
            "versions": [[-1, -1, 6, -1, 7], [-1, 7, -1, -1, -1]],
            "constrained": [[0, 0, 0, 0, 0], [0, 0, 0, 0, 0]],
            "on_policy": [[0, 0, 0, 0, 1], [0, 1, 0, 0, 0]],
            "teacher": [[0, 0, 1, 2, 3], [0, 4, 0, 0, 0]],
            "rewards": [1, np.nan],
            **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), (1, 1)),
            **dict.fromkeys(("top_k", "min_p"), (0, 0)),
        },
    )


def test_packed_arrays_are_the_padded_ones_without_the_padding():
    padded, packed = pad([TWO_TURNS, UNSCORED], version=7), pack([TWO_TURNS, UNSCORED], version=7)
    for name in ("input_ids", "action_mask", "logprobs", "advantages", "versions", "on_policy", "teacher"):
        np.testing.assert_equal(packed[name][0], padded[name][padded["attention_mask"] == 1])
    assert packed["position_ids"].tolist() == [[0, 1, 2, 3, 4, 0, 1]]
    assert packed["cu_seqlens"].tolist() == [0, 5, 7]


def test_constrained_tokens_are_marked_where_only_some_experiences_have_any():
    mixed = Experience(
        prompt_ids=[1], response_ids=[2, 3], logprobs=[-1, 0], arrays={"constrained": np.array([0, 1]) > 0}
    )
    assert pad([UNSCORED, mixed])["constrained"].tolist() == [[False, False, False], [False, False, True]]
    assert pack([mixed, UNSCORED])["constrained"].tolist() == [[False, False, True, False, False]]
    assert MicroBatch([], False, mixed).to_numpy()["constrained"].tolist() == [[False, False]]


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(2, 20), max_size=12), min_size=1, max_size=4), st.integers(20, 60), st.booleans())
def test_every_rank_gets_as_many_micro_batches_and_all_fit(by_rank, budget, packed):
    plans = [split(by_rank, rank, budget, packed) for rank in range(len(by_rank))]
    assert len({len(plan) for plan in plans}) == 1
    for lengths, plan in zip(by_rank, plans, strict=True):
        assert sorted(index for part in plan for index in part) == list(range(len(lengths)))
        assert sum(not part for part in plan) == max(0, len(plan) - len(lengths))
        for sizes in ([lengths[index] for index in part] for part in plan if part):
            assert (sum(sizes) if packed else max(sizes) * len(sizes)) <= budget


def test_a_sequence_over_the_budget_raises_on_every_rank():
    with pytest.raises(InputError, match="11 tokens, over the micro-batch budget of 10"):
        split([[3], [11]], 0, 10, packed=True)


@pytest.mark.parametrize("packed", [True, False])
def test_a_rank_with_no_experiences_left_gets_a_fully_masked_padding_row(packed):
    arrays = MicroBatch([], packed).to_numpy()
    assert arrays["input_ids"].shape == (1, 2)
    assert not arrays["action_mask"].any() and not arrays["advantages"].any()


def test_a_rank_with_no_rows_is_told_of_micro_batches_if_others_have_some(caplog):
    Step(3, [], print).to_numpy()
    assert not caplog.text
    assert Step(3, [], print, _lengths=[[5], []], _rank=1).to_numpy()["input_ids"].shape == (0, 0)
    assert "rank 1 has no rows of step 3" in caplog.text and "micro_batches" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pad_id": 99}, {"packed": True}])
def test_groups_from_a_replay_buffer_collate_as_their_step_does(options):
    import torch

    groups = [rs.Group(batch_id="b", task=rs.Task(), experiences=[one]) for one in (TWO_TURNS, UNSCORED)]
    expected = Step(1, groups, print, _version=7).to_torch(**options)
    for given_items in (iter(groups), [TWO_TURNS, UNSCORED]):
        batch = rs.collate(given_items, version=7, **options)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, equal_nan=True)
    assert expected["on_policy"].any() and not rs.collate(groups, **options)["on_policy"].any()
    assert rs.collate([], **options)["input_ids"].numel() == 0
    with pytest.raises(InputError, match="not Step"):
        rs.collate([Step(1, groups, print)])


def with_routes(experience, dtype=np.uint8, layers=2):
    """Return the experience with routes in which every expert of a token is that token's id."""
    routes = np.broadcast_to(experience.tokens[:-1, None, None], (len(experience.tokens) - 1, layers, 3)).astype(dtype)
    return msgspec.structs.replace(experience, input_arrays={"routed_experts": routes})


def test_routes_line_up_with_every_token_but_each_sequences_last():
    experiences = [with_routes(TWO_TURNS), with_routes(UNSCORED)]
    padded, packed = pad(experiences, 99)["routed_experts"], pack(experiences)["routed_experts"]
    assert (padded.shape, packed.shape, padded.dtype) == ((2, 5, 2, 3), (1, 7, 2, 3), np.uint8)
    assert padded[..., 1, 2].tolist() == [[1, 2, 3, 4, 0], [8, 0, 0, 0, 0]]
    assert packed[..., 1, 2].tolist() == [[1, 2, 3, 4, 0, 8, 0]]
    assert MicroBatch([], True, experiences[0]).to_numpy()["routed_experts"].shape == (1, 2, 2, 3)


def test_routes_that_only_some_experiences_have_are_refused():
    with pytest.raises(InputError, match="only 1 of a batch's 2 experiences have 'routed_experts'"):
        pad([UNSCORED, with_routes(TWO_TURNS)])
    with pytest.raises(InputError, match="different shapes"):
        pack([with_routes(UNSCORED, layers=1), with_routes(TWO_TURNS)])


def test_top_k_logprobs_that_an_experience_lacks_are_nan_and_an_array_that_is_left_out_is_named(caplog):
    def with_top(k):
        arrays = {"top_ids": np.full((1, k), 7, np.int32), "top_logprobs": np.full((1, k), -1, np.float32)}
        return msgspec.structs.replace(UNSCORED, arrays=arrays | {f"own of {k}": np.ones(1)})

    batch = pack([with_top(1), TWO_TURNS, with_top(2)])
    np.testing.assert_equal(batch["top_ids"][batch["action_mask"]], [[7, 0], [0, 0], [0, 0], [7, 7]])
    np.testing.assert_equal(
        batch["top_logprobs"][batch["action_mask"]], [[-1, np.nan], [np.nan] * 2, [np.nan] * 2, [-1, -1]]
    )
    assert not batch["top_logprobs"][~batch["action_mask"]].any()
    assert "own of 1" not in batch and "leaves out the array 'own of 1'" in caplog.text


async def test_the_padding_row_of_a_rank_with_no_groups_has_the_arrays_of_the_others(rig, tmp_path):
    (tmp_path / "ops.py").write_text(
        "import numpy as np\n"
        "def add(group):\n"
        "    for one in group.experiences:\n"
        "        one.arrays = {'own': np.ones((len(one.response_ids), 5))}\n"
        "        one.input_arrays = {'routed_experts': np.ones((len(one.tokens) - 1, 2, 3), np.uint8)}\n"
        "    return group\n"
    )
    rig = await rig(pipeline={"operators": ["ops.py:add"]})
    await rig.roll(tasks(1))
    step = await anext(rig.run.reader(rank=1, world_size=2).steps(timeout=60))
    (batch,) = (part.to_numpy() for part in step.micro_batches(4096))
    assert not step.groups and (batch["own"].shape, batch["routed_experts"].shape) == ((1, 2, 5), (1, 2, 2, 3))
