"""Rewards that compare an answer with the task's reference."""

import re
from fractions import Fraction

from rollstream.errors import PermanentError
from rollstream.wire import Task

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?\\?[$€£]?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
    r"(?:/(?P<below>\d+))?",
    re.ASCII,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# In order of trust: what follows the last of the first kind that the text has is its answer.
_MARKERS = [re.compile(marker) for marker in (r"####", r"\\boxed\{", r"(?m)^A:", r"(?i)\banswer(?: is|:)")]
_LONGEST = 1000


def reference_of(task: Task) -> str:
    if task.reference is None:
        raise PermanentError(f"task {task.id!r} has no reference to compare with")
    return task.reference


def final_number(text: str) -> Fraction | None:
    """The number that a text gives as its answer: the first after a marker such as `####`, or else its last."""
    text = _FRACTION.sub(r"\1/\2", text.replace("{,}", ",").replace(",\\!", ","))
    for marker in _MARKERS:
        if (ends := [match.end() for match in marker.finditer(text)]) and (match := _NUMBER.search(text, ends[-1])):
            return _value(match)
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST or not (below := int(match["below"] or 1)):
        return None
    return Fraction(match["digits"].replace(",", "")) / below * (-1 if match["sign"] else 1)


def math(response: str, task: Task) -> float:
    """1 where the response's final number equals the reference's, else 0."""
    expected = final_number(reference_of(task))
    if expected is None:
        raise PermanentError(f"the reference of task {task.id!r} holds no number: {reference_of(task)[:80]!r}")
    return float(final_number(response) == expected)


def exact(response: str, task: Task) -> float:
    """1 where the response is the reference, but for the white space around them, else 0."""
    return float(response.strip() == reference_of(task).strip())
