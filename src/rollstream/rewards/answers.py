"""Rewards that compare an answer with the task's reference."""

import re
from fractions import Fraction
from functools import lru_cache

from rollstream.errors import PermanentError
from rollstream.wire import Experience, Task

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?\\?[$€£]?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?|\.\d+)"
    r"(?:/(?P<denominator>\d+))?",
    re.ASCII,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_MIXED = re.compile(r"(?<![\d.])(\d{1,9})\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_THOUSANDS = re.compile(r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})")
# The answer markers, most reliable first. Each captures the text that should contain the answer.
# The last occurrence of a marker counts.
_MARKERS = [
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"<answer>([^<]*)</answer>"),
    # Markdown headings start with #### too, so neither a word nor an item's number may follow.
    re.compile(r"####(?!#)[ \t\n]*(?![^\W\d]|\d+\. \S)(?=([^\s#].{0,200}))"),
    re.compile(r"(?m)^A:[ \t]*(.*)"),
    re.compile(r"(?i)\banswer(?: is|:)[\s*:]*(?=(.{0,200}))"),
]
_SENTENCE_END = re.compile(r"[.,;]\s")
_MAX_NUMBER_LENGTH = 1000


def reference_of(task: Task) -> str:
    """Return the task's reference as text. Raises PermanentError if it has none."""
    if task.reference is None:
        raise PermanentError(f"task {task.id!r} has no reference to compare with")
    return str(task.reference)


def final_number(text: str) -> Fraction | None:
    """Return the number that a text gives as its answer: the one at a marker such as `####`, or else its last.

    If a calculation follows the marker, the answer is what follows its last `=`.
    """
    if "\\" in text or "{,}" in text:
        text = _MIXED.sub(lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}", _THOUSANDS.sub(",", text))
        text = _FRACTION.sub(r"\1/\2", text)
    for marker in _MARKERS:
        if captures := marker.findall(text):
            if match := _NUMBER.search(_SENTENCE_END.split(captures[-1].lstrip(), 1)[0].rpartition("=")[2]):
                return _value(match)
            if marker in _MARKERS[:2]:
                return None  # The text marks its answer explicitly, and that answer is not a number.
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


_expected = lru_cache(maxsize=256)(final_number)  # A reference is read for each of its task's samples.


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_NUMBER_LENGTH or not (denominator := int(match["denominator"] or 1)):
        return None
    return Fraction(match["digits"].replace(",", "")) / denominator * (-1 if match["sign"] else 1)


def math(response: str, task: Task, experience: Experience | None = None, *, tolerance: float = 0) -> float:
    """Return 1 if the response's final number equals the reference's, else 0. docs/rewards.md says how they are read.

    Args:
        response: The text to grade.
        task: The task, whose `reference` is a number or a worked solution.
        experience: If given, it gets the metric `unparsed`, which is 1 if the response has no number.
        tolerance: The largest absolute difference that counts as equal.

    Raises:
        PermanentError: The reference is missing or has no number.
    """
    expected, given = _expected(reference_of(task)), final_number(response)
    if expected is None:
        raise PermanentError(f"the reference of task {task.id!r} holds no number: {reference_of(task)[:80]!r}")
    if experience is not None:
        experience.metrics["unparsed"] = float(given is None)
    if given is None:
        return 0.0
    return float(abs(given - expected) <= Fraction(str(tolerance)) if tolerance else given == expected)


def exact(response: str, task: Task, *, ignore_case: bool = False) -> float:
    """Return 1 if the response equals the reference, apart from the white space around them, else 0.

    Args:
        response: The text to grade.
        task: The task, whose `reference` is the expected text.
        ignore_case: Whether upper and lower case count as equal.

    Raises:
        PermanentError: The task has no reference.
    """
    given, expected = response.strip(), reference_of(task).strip()
    return float(given.casefold() == expected.casefold() if ignore_case else given == expected)
