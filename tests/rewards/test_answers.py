"""The rewards that read an answer."""

import numpy as np
import pytest

import rollstream as rs
from rollstream.errors import PermanentError
from rollstream.wire import Sampling
from tests.rewards import answers
from tests.support.rig import tasks


@pytest.mark.parametrize("reply", answers.RIGHT, ids=lambda text: text[-50:])
def test_math_pays_for_the_right_number_however_it_is_written(reply):
    score = rs.rewards.math(reply, rs.Task(reference="18"))
    assert score == 1 and type(score) is float


@pytest.mark.parametrize("reply", answers.WRONG, ids=lambda text: text[-50:])
def test_math_pays_nothing_for_a_hedge_a_negation_a_thought_or_another_value(reply):
    assert rs.rewards.math(reply, rs.Task(reference="18")) == 0


@pytest.mark.parametrize(("reply", "reference"), answers.EQUAL)
def test_math_reads_the_usual_numbers_and_references(reply, reference):
    assert rs.rewards.math(reply, rs.Task(reference=reference)) == 1


@pytest.mark.parametrize(
    "reference",
    [
        *(r"3\sqrt{13}", r"7\pi", "2k", "2m", "5 x", "6 - 5i", "7!", "2^3", "52_8", "3:4", "12:30", "x > 7", "2x = 14"),
        *("x + y = 7", "2,5", "0,125", "1,23,456", "3, 5, 7", "3 or 5", "(2,5)", "[2,5]", r"\pm 3", "no number"),
        *("2 hours 30 minutes", r"So it is $\boxed{2\pi}$.", r"\boxed{1} and \boxed{2}", '["4", "2^2"]', "1/0"),
    ],
)
def test_math_refuses_a_reference_that_is_not_one_number(reference):
    with pytest.raises(PermanentError, match="`symbolic`"):
        rs.rewards.math("5", rs.Task(reference=reference))


@pytest.mark.parametrize("reward", [rs.rewards.math, rs.rewards.exact])
@pytest.mark.parametrize("reference", [None, "", "[]"])
def test_a_missing_reference_is_an_error(reward, reference):
    with pytest.raises(PermanentError, match="no reference"):
        reward("", rs.Task(reference=reference))


def test_a_remainder_is_part_of_the_answer():
    replies = [f"12 divided by 4 is 3 with a remainder of {remainder}." for remainder in (3, 0)]
    assert [rs.rewards.math(reply, rs.Task(reference="3")) for reply in replies] == [0, 1]


@pytest.mark.parametrize(
    "unit", ["{", "\\boxed{", "1,", "1 ", "(", "9", "not ", "answer is ", "<think>", "\\text{", " "]
)
def test_a_degenerate_reply_is_read_to_its_end(unit):
    assert rs.rewards.math(unit * 50_000 + "7", rs.Task(reference="18")) == 0


def test_math_takes_a_tolerance():
    assert [rs.rewards.math(text, rs.Task(reference="1/3"), tolerance=0.01) for text in ("0.33", "0.3")] == [1, 0]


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
    assert [rs.rewards.exact(text, task) for text in ("<think>Rome?</think>\nParis", "<think>Paris")] == [1, 0]


def test_exact_takes_any_of_a_list_of_texts_and_only_all_of_a_list_of_numbers():
    names, sorted_list = rs.Task(reference='["NYC", "New York"]'), rs.Task(reference="[1, 2, 3]")
    assert [rs.rewards.exact(text, names) for text in ("NYC", "New York", "York")] == [1, 1, 0]
    assert [rs.rewards.exact(text, sorted_list) for text in ("[1, 2, 3]", "1")] == [1, 0]


@pytest.mark.parametrize("reward", ["math", "exact", pytest.param("symbolic", marks=pytest.mark.slow)])
@pytest.mark.parametrize("row", [{"answers": [7, 8]}, {"golden_answers": "[7, 8]"}, {"answer": "['7', '8']"}])
def test_any_answer_of_a_task_files_list_is_accepted(reward, row):
    (task,) = rs.read_tasks([{"question": "?", **row}])
    assert [getattr(rs.rewards, reward)(text, task) for text in ("7", "8", "9")] == [1, 1, 0]


def test_format():
    texts = ["<think>a\nb</think> 4", "4", "<think>a</think>", "<think>a</think><think>b</think> 4"]
    assert [rs.rewards.format(text, rs.Task()) for text in texts] == [1, 0, 0, 0]
    assert [rs.rewards.format(text, rs.Task(), pattern=r"#### \d+$") for text in ("a\n#### 4", "4")] == [1, 0]


@pytest.mark.parametrize(
    ("response", "reasoning", "content", "expected"),
    [
        ("Hm.</think>4", "Hm.", "4", 1),
        ("analysisHm.assistantfinal4", "Hm.", "4", 1),
        ("Hm, 4", "Hm, 4", "", 0),
        ("Hm.</think>4</think>4", "Hm.", "4</think>4", 0),
        ("No thought was opened.</think>4", "", None, 0),
    ],
)
def test_format_knows_a_thought_whose_tags_are_not_in_the_text(response, reasoning, content, expected):
    experience = rs.Experience(
        response_ids=[], logprobs=[], response=response, reasoning=reasoning, parsed_content=content
    )
    for pattern in (None, r"^<think>[^<]*</think>4$"):
        assert rs.rewards.format(response, rs.Task(), experience, pattern=pattern) == expected


def test_format_as_a_plain_function_reads_a_thought_only_for_a_pattern_that_names_it():
    assert rs.rewards.format("Hm.</think>4", rs.Task()) == 1
    texts = ["<think>#### 4</think>No idea.", "<think>Hm.</think>#### 4"]
    assert [rs.rewards.format(text, rs.Task(), pattern=r"#### \d") for text in texts] == [0, 1]


def test_length_counts_only_sampled_tokens():
    def penalty(sampled, **args):
        mask = np.arange(200) < sampled
        experience = rs.Experience(
            response_ids=np.ones(200), logprobs=np.zeros(200), mask=mask, sampling=Sampling(max_tokens=100)
        )
        return rs.rewards.length("", rs.Task(), experience, **args)

    assert [penalty(sampled) for sampled in (10, 80, 85, 100, 150)] == [0, 0, -0.25, -1, -1]
    assert penalty(10, free=0, limit=40) == -0.25
