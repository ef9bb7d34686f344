"""Advantages and the built-in operators."""

import math
import re
import statistics

import numpy as np
import pytest

from rollstream.errors import InputError
from rollstream.pipeline.operators import built_in
from rollstream.pipeline.operators.advantages import dr_grpo, grpo, rloo
from rollstream.pipeline.operators.chain import Chain
from rollstream.pipeline.scoring.scorer import run_scorer
from rollstream.wire import Experience, Group, Task
from rollstream.wire.failure import FailureError
from tests.support.command import SHARED, read_jsonl

SOLUTIONS = SHARED / "data/gsm8k/model_solutions.jsonl"


def group_of(*samples, n=None, **fields):
    """Each sample is a reward, or a list of its turns' rewards."""
    experiences = [
        Experience(prompt_ids=[1], response_ids=[2, 3], logprobs=[0, 0], reward=reward, sample=i, turn=turn, **fields)
        for i, sample in enumerate(samples)
        for turn, reward in enumerate(sample if isinstance(sample, list) else [sample])
    ]
    return Group(batch_id="b", task=Task(n=n or len(samples)), experiences=experiences)


def advantages(group):
    return [experience.advantage for experience in group.experiences]


def rewards(group):
    return group and [experience.reward for experience in group.experiences]


@pytest.mark.parametrize(
    ("estimator", "given", "expected"),
    [
        (grpo, [1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),  # Mean 1/4, deviation 1/2.
        (dr_grpo, [1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25]),
        (rloo, [1, 0, 0, 0], [1, -1 / 3, -1 / 3, -1 / 3]),
        (grpo, [2, 4, 6], [-1, 0, 1]),
        (rloo, [2, 4, 6], [-3, 0, 3]),
        (grpo, [0.1, 0.1, 0.1], [0, 0, 0]),
        (grpo, [0.7], [0.7]),
        (rloo, [0.7], [0.7]),
        (grpo, [None, None], [None, None]),
        (dr_grpo, [[1, 1, 1], [0]], [0.5, 0.5, 0.5, -0.5]),  # A long episode weighs no more in the baseline.
    ],
)
def test_advantages_worked_out_on_paper(estimator, given, expected):
    assert advantages(estimator(group_of(*given))) == pytest.approx(expected, abs=1e-5)


def test_advantages_match_their_definitions():
    for size in range(2, 20):
        given = np.random.default_rng(size).normal(3, 5, size).tolist()
        mean, deviation = statistics.fmean(given), statistics.stdev(given)
        others = [statistics.fmean(given[:index] + given[index + 1 :]) for index in range(size)]
        assert advantages(grpo(group_of(*given))) == pytest.approx([(r - mean) / (deviation + 1e-6) for r in given])
        assert advantages(dr_grpo(group_of(*given))) == pytest.approx([r - mean for r in given])
        assert advantages(rloo(group_of(*given))) == pytest.approx(np.subtract(given, others))


def test_per_turn_compares_each_turn_with_the_same_turn_of_the_others():
    group = dr_grpo(group_of([1, 0, 9], [0, 4], [2]), per_turn=True)
    assert advantages(group) == [0, -2, 0, -1, 2, 1]


def test_a_sample_left_alone_in_a_partial_group_has_no_advantage():
    assert advantages(grpo(group_of(1.0, n=4))) == [0]


def test_filters():
    assert [bool(built_in.zero_variance(group_of(*given))) for given in ([1, 0], [1, 1], [1])] == [True, False, False]
    assert built_in.zero_variance(group_of(1, 1.05), tolerance=0.1) is None
    assert rewards(built_in.threshold(group_of(1, 0), at_least=0.5, at_most=0.5)) == [1, 0]
    assert built_in.threshold(group_of(1, 0), at_least=0.6) is built_in.threshold(group_of(1), at_most=0.9) is None
    assert rewards(built_in.threshold(group_of([1, 0], 0, 1), at_least=0.5, drop="samples")) == [1, 0, 1]
    assert rewards(built_in.invalid_reward(group_of(1, 0))) == [1, 0]
    for bad in (None, math.nan, math.inf):
        assert built_in.invalid_reward(group_of(1, bad)) is None
        assert rewards(built_in.invalid_reward(group_of(1, bad), drop="samples")) == [1]


@pytest.mark.parametrize("first", [[], ["zero_variance"], ["threshold"], ["pass_rate"]])
async def test_a_reward_that_is_not_finite_is_an_error_unless_it_is_filtered(make_config, first):
    with pytest.raises(FailureError, match="not all finite; `invalid_reward`"):
        await Chain(make_config(pipeline={"operators": first})).apply(group_of(1, math.nan))
    chain = Chain(make_config(pipeline={"operators": ["invalid_reward", *first]}))
    assert await chain.apply(group_of(1, math.nan)) == "invalid_reward"


def test_only_truncated_experiences_are_masked():
    group = group_of(1, 0)
    group.experiences[1].finish_reason = "length"
    assert [e.action_mask.tolist() for e in built_in.mask_truncated(group).experiences] == [[1, 1], [0, 0]]


@pytest.mark.parametrize(("how", "expected"), [("add", 8), ("subtract", 4), ("multiply", 12), ("divide", 3)])
def test_shaping(how, expected):
    assert rewards(built_in.shape(group_of(6, info={"calls": 4}), key="calls", weight=0.5, how=how)) == [expected]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ({"operators": ["zero_varience"]}, "did you mean 'zero_variance'"),
        ({"operators": [{"use": "threshold", "args": {"at_leest": 1}}]}, "did you mean 'at_least'"),
        ({"operators": [{"use": "threshold", "args": {"drop": "sample"}}]}, "has a bad 'drop'"),
        ({"operators": ["shape"]}, "missing a required .*argument: 'key'"),
        ({"operators": ["threshold", "threshold"]}, "give each its own `name`"),
        ({"advantage": "none.py:mine"}, "no such file"),
    ],
)
def test_a_bad_operator_is_refused_before_the_run(make_config, pipeline, message):
    with pytest.raises(InputError, match=message):
        Chain(make_config(pipeline=pipeline))


@pytest.mark.slow
@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs GSM8K's model solutions")
async def test_the_zero_variance_filter_keeps_exactly_the_groups_whose_labels_differ(rig, user_code):
    user_code("""
        import rollstream as rs
        async def replay(task, ctx):
            text = task.data["solutions"][ctx.sample]
            return rs.Experience(prompt_ids=[1], response_ids=[2], logprobs=[0], response=text)
    """)
    batch, differ = [], set()
    for index, row in enumerate(read_jsonl(SOLUTIONS)):
        given = [value for value in row.values() if isinstance(value, dict)]
        data = {"solutions": [one["solution"] for one in given]}
        batch.append(Task(id=str(index), prompt=row["question"], reference=row["ground_truth"], n=4, data=data))
        differ |= {str(index)} if len({one["is_correct"] for one in given}) > 1 else set()
    pipeline = {"operators": ["zero_variance"]}
    started = await rig(workflow="mine.py:replay", reward="math", pipeline=pipeline, runners={"slots": 256})
    status = await started.roll(batch)

    assert sorted(group.task_id for group in await started.delivered()) == sorted(differ)
    assert 0 < status.outcomes["filtered"] == 660 - len(differ) < 660


NOT_FINITE = """
    async def play(task, ctx):
        chat = ctx.chat(task.messages)
        await chat.generate()
        experience = chat.experience({"workflow": float("nan"), "huge": 1e39}.get(task.id))
        experience.advantage = float("inf") if task.id == "advantage" else None
        return experience

    def grade(response, task):
        return float("-inf") if task.id in ("reward", "mended") else 1

    def change(group):
        if group.task_id in ("operator", "mended"):
            group.experiences[-1].reward = 0 if group.task_id == "mended" else float("nan")
        return group
"""


@pytest.mark.parametrize("where", ["inline", "pipeline", pytest.param("scorer", marks=pytest.mark.slow)])
async def test_with_no_advantage_a_reward_that_is_not_finite_is_dead_whoever_set_it(rig, user_code, where):
    user_code(NOT_FINITE)
    pipeline = {"advantage": None, "operators": ["mine.py:change"]}
    started = await rig(workflow="mine.py:play", reward={"use": "mine.py:grade", "where": where}, pipeline=pipeline)
    if where == "scorer":
        await started.start_service("scorer", run_scorer)
    names = ("workflow", "huge", "advantage", "reward", "operator", "mended", "sound")
    await started.roll([Task(id=name, prompt="?") for name in names])
    await started.roll([Task(id="reward", prompt="?")], kind="eval")

    assert sorted(group.task_id for group in await started.delivered()) == ["mended", "sound"]
    reasons = {(dead.kind, dead.task_id): dead.reason for dead in await started.store.batches.dead()}
    for case, pattern in {
        ("train", "workflow"): "sample 0 has the reward nan.*its workflow or reward",
        ("train", "huge"): r"reward 1e\+39, which is not a finite float32",
        ("train", "advantage"): "the advantage inf",
        ("train", "reward"): "reward -inf.*`invalid_reward` drops",
        ("train", "operator"): "reward nan.*from operator 'change'",
        ("eval", "reward"): "reward -inf",
    }.items():
        assert re.search(pattern, reasons[case])


async def test_invalid_reward_lets_an_eval_leave_out_a_reward_that_is_not_finite(rig, user_code):
    user_code(NOT_FINITE)
    started = await rig(reward="mine.py:grade", pipeline={"operators": ["invalid_reward"]})
    assert (await started.roll([Task(id="reward", prompt="?")], kind="eval")).outcomes["evaluated"] == 1
