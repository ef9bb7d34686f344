"""Rewards that compare an answer with the task's reference."""

from fractions import Fraction

from rollstream.rewards.final_answer import final_answer
from rollstream.rewards.numbers import read_answer
from rollstream.rewards.references import accepted_texts, expected_numbers
from rollstream.rewards.thoughts import content_of
from rollstream.wire import Experience, Task


def math(response: str, task: Task, experience: Experience | None = None, *, tolerance: float = 0) -> float:
    """Return 1 if the response's final answer is the reference's number, else 0. docs/rewards.md has the rules.

    Args:
        response: The text to grade. Its thoughts are left out.
        task: The task, whose `reference` is a number, a worked solution, or a JSON list of accepted answers.
        experience: If given, its `content` is graded, and it gets the metric `unparsed`: 1 if that gives no one number.
        tolerance: The largest absolute difference that counts as equal.

    Raises:
        PermanentError: The reference is missing, ambiguous or an expression.
    """
    expected, answer = expected_numbers(task), final_answer(content_of(response, experience))
    given = read_answer(answer.text) if answer and not (answer.rivals or answer.withdrawn) else []
    if experience is not None:
        experience.metrics["unparsed"] = float(not given)
    return float(any(number.equals(other, Fraction(str(tolerance))) for number in given for other in expected))


def exact(response: str, task: Task, experience: Experience | None = None, *, ignore_case: bool = False) -> float:
    """Return 1 if the response equals the reference, apart from the white space around them, else 0.

    Args:
        response: The text to grade. Its thoughts are left out.
        task: The task, whose `reference` is the expected text, or a JSON list of accepted texts.
        experience: If given, its `content` is graded.
        ignore_case: Whether upper and lower case count as equal.

    Raises:
        PermanentError: The task has no reference.
    """
    given, *expected = [
        text.strip().casefold() if ignore_case else text.strip()
        for text in (content_of(response, experience), *accepted_texts(task))
    ]
    return float(bool(given) and given in expected)
