"""Rewards that compare an answer with the task's reference."""

import re
from fractions import Fraction
from functools import lru_cache

from rollstream.errors import PermanentError
from rollstream.wire import Experience, Task

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?\\?[$€£]?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?|\.\d+)"
    r"(?:/(?P<below>\d+))?",
    re.ASCII,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_MIXED = re.compile(r"(?<![\d.])(\d{1,9})\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_THOUSANDS = re.compile(r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})")
# In order of trust. Each captures the place where an answer would stand, and the last of a kind counts.
_MARKERS = [
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"<answer>([^<]*)</answer>"),
    # Markdown headings start with #### too, so neither a word nor an item's number may follow.
    re.compile(r"####(?!#)[ \t\n]*(?![^\W\d]|\d+\. \S)(?=([^\s#].{0,200}))"),
    re.compile(r"(?m)^A:[ \t]*(.*)"),
    re.compile(r"(?i)\banswer(?: is|:)[\s*:]*(?=(.{0,200}))"),
]
_SENTENCE_END = re.compile(r"[.,;]\s")
_LONGEST = 1000


def reference_of(task: Task) -> str:
    if task.reference is None:
        raise PermanentError(f"task {task.id!r} has no reference to compare with")
    return str(task.reference)


def final_number(text: str) -> Fraction | None:
    """The number that a text gives as its answer: the one at a marker such as `####`, or else its last.

    Where a sum stands at the marker, the answer is what follows its last `=`.
    """
    if "\\" in text or "{,}" in text:
        text = _MIXED.sub(lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}", _THOUSANDS.sub(",", text))
        text = _FRACTION.sub(r"\1/\2", text)
    for marker in _MARKERS:
        if places := marker.findall(text):
            if match := _NUMBER.search(_SENTENCE_END.split(places[-1].lstrip(), 1)[0].rpartition("=")[2]):
                return _value(match)
            if marker in _MARKERS[:2]:
                return None  # It has said what its answer is, and that is no number.
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


_expected = lru_cache(maxsize=256)(final_number)  # A reference is read for each of its task's samples.


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST or not (below := int(match["below"] or 1)):
        return None
    return Fraction(match["digits"].replace(",", "")) / below * (-1 if match["sign"] else 1)


def math(response: str, task: Task, experience: Experience | None = None, *, tolerance: float = 0) -> float:
    """1 where the response's final number is within `tolerance` of the reference's, else 0.

    The metric `unparsed` is 1 where the response gives no number.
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
    """1 where the response is the reference, but for the white space around them, else 0."""
    given, expected = response.strip(), reference_of(task).strip()
    return float(given.casefold() == expected.casefold() if ignore_case else given == expected)
