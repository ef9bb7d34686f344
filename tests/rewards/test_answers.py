"""The rewards that read an answer."""

import numpy as np
import pytest

import rollstream as rs
from rollstream.errors import PermanentError
from rollstream.wire import Sampling
from tests.support.command import SHARED, read_jsonl
from tests.support.rig import tasks

SOLUTIONS = SHARED / "data/gsm8k/model_solutions.jsonl"


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs GSM8K's model solutions")
def test_math_agrees_with_every_label_of_gsm8k():
    scored = [
        (rs.rewards.math(given["solution"], rs.Task(reference=row["ground_truth"])), given)
        for row in read_jsonl(SOLUTIONS)
        for given in row.values()
        if isinstance(given, dict)
    ]
    assert len(scored) == 2640 and {reward for reward, _ in scored} == {0, 1}
    assert [given for reward, given in scored if reward != given["is_correct"]] == []


@pytest.mark.parametrize(
    ("response", "reference"),
    [
        (r"So \boxed{18}, after 3 tries", "18"),
        ("3 + 15\n#### 18\nThat took 2 steps", "9 * 2 = 18\n#### 18"),
        ("She makes $18.00.", "18"),
        ("1,000", "1000"),
        ("1000", "#### 1,000"),
        (r"\boxed{\$1{,}000}", "1000"),
        (r"\boxed{10\,000}", "10000"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        (r"\boxed{-2\frac{1}{2}}", "-2.5"),
        (r"\boxed{18 \text{ eggs}}", "18"),
        ("It falls to -$5", "-5"),
        ("0.00001", "1e-05"),
        ("The answer is 7. No, the answer is 18.", "18"),
        ("The answer is 9 * 2 = 18. Check: 18 / 2 = 9", "18"),
        ("**Final answer:**\n\n18 dollars for 9 eggs", "18"),
        ("#### Step 1\n9 eggs\n#### Step 2\nThat makes 18", "18"),
        ("#### 1. Count the eggs\n9 eggs\n#### 2. Sell them\nThe answer is 18", "18"),
        ("<think>7?</think><answer>18</answer> 4", "18"),
        (r"\boxed{7}, no: \boxed{18}", "18"),
    ],
)
def test_math_reads_the_usual_forms(response, reference):
    score = rs.rewards.math(response, rs.Task(reference=reference))
    assert score == 1 and type(score) is float


@pytest.mark.parametrize(
    "response",
    ["", "eighteen", "180", "-18", "1.8", "18 or 19", r"18, so \boxed{x}", r"\boxed{19} not 18", "18/0", "9" * 9000],
    ids=lambda text: text[:20],
)
def test_math_gives_nothing_for_other_answers(response):
    assert rs.rewards.math(response, rs.Task(reference="18")) == 0


def test_math_takes_a_tolerance():
    assert [rs.rewards.math(text, rs.Task(reference="1/3"), tolerance=0.01) for text in ("0.33", "0.3")] == [1, 0]


@pytest.mark.parametrize("reference", [None, "no number"])
def test_a_reference_that_cannot_be_read_is_an_error(reference):
    with pytest.raises(PermanentError, match="reference"):
        rs.rewards.math("18", rs.Task(reference=reference))


async def test_the_unparsed_share_is_a_metric(rig):
    started = await rig(engine={"args": {"replies": ["4", "5", "pass"]}}, reward="math")
    status = await started.roll(tasks(2, n=16, reference="4"))
    responses = [experience.response for group in await started.delivered() for experience in group.experiences]

    assert 0 < status.metrics["unparsed"] == responses.count("pass") / 32
    assert 0 < status.metrics["reward"] == responses.count("4") / 32


def test_exact():
    task = rs.Task(reference="Paris")
    assert [rs.rewards.exact(text, task) for text in (" Paris\n", "paris", "Paris.")] == [1, 0, 0]
    assert rs.rewards.exact("paris", task, ignore_case=True) == 1


def test_format():
    texts = ["<think>a\nb</think> 4", "4", "<think>a</think>", "<think>a</think><think>b</think> 4"]
    assert [rs.rewards.format(text, rs.Task()) for text in texts] == [1, 0, 0, 0]
    assert [rs.rewards.format(text, rs.Task(), pattern=r"#### \d+$") for text in ("a\n#### 4", "4")] == [1, 0]


def test_length_counts_only_sampled_tokens():
    def penalty(sampled, **args):
        mask = np.arange(200) < sampled
        experience = rs.Experience(
            response_ids=np.ones(200), logprobs=np.zeros(200), mask=mask, sampling=Sampling(max_tokens=100)
        )
        return rs.rewards.length("", rs.Task(), experience, **args)

    assert [penalty(sampled) for sampled in (10, 80, 85, 100, 150)] == [0, 0, -0.25, -1, -1]
    assert penalty(10, free=0, limit=40) == -0.25
