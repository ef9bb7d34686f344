"""The `symbolic` reward, which uses math-verify. Simplifying can take for ever, so it belongs on a scorer."""

import itertools
import logging
import re
from typing import Any

from rollstream.errors import InputError, PermanentError
from rollstream.rewards.final_answer import FinalAnswer, final_answer
from rollstream.rewards.numbers import is_unsolved, read_answer, read_reference
from rollstream.rewards.references import accepted_expressions, is_delimited
from rollstream.rewards.thoughts import content_of
from rollstream.wire import Experience, Task

try:
    import math_verify
except ImportError:
    raise InputError("the `symbolic` reward needs math-verify: pip install 'rollstream[math]'") from None

# math-verify warns that its time limits are off. The scorer has its own, so that is no concern of the log's reader.
for _name in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_name).addFilter(lambda record: not str(record.msg).startswith("Timeout is disabled"))

_LATEX = re.compile(r"\$[^$]++\$|\\[(\[]")
# math-verify drops these letters at the end of an expression as units, so that `2t` would equal 2, and not `t + t`.
_LAST_VARIABLE = re.compile(
    r"(\\(?:text\w*+|mbox|mathrm) ?\{[^{}]*+\})|(?<=[\d}\s])(ab|bc|[cdghlmost])(?=\s*+(?:[}$]|\\[)\]]))"
)
_NUMBER_WITH_WORDS = re.compile(r"\s*+-?[\d.,]++[\\,;~ ]*?\\(?:text|mbox)")
_SMALL = 1e-3
_NEGATED_LATEX = re.compile(r"(?i)(?:\bnot|n't) (?:\$[^$\d]++\$|\\\([^()\d]++\\\))\W*+$")
_FORMULA = r"(?:\$[^$]++\$|\\\((?:(?!\\\)).)++\\\))"
_LAST_ALTERNATIVES = re.compile(rf"({_FORMULA}),? or (?:maybe |perhaps )?({_FORMULA})\W*+$")


def symbolic(response: str, task: Task, experience: Experience | None = None) -> float:
    """Return 1 if math-verify finds the response's final expression equal to the reference, else 0.

    It needs the `math` extra. A direct call has no time limit.

    Args:
        response: The text to grade. Its thoughts are left out.
        task: The task, whose `reference` is a LaTeX expression, a worked solution, or a JSON list of accepted answers.
        experience: If given, its `content` is graded, and it gets the metric `unparsed`: 1 if that has no expression.

    Raises:
        PermanentError: The reference is missing or has no expression.
    """
    accepted = {reference: _expected(reference) for reference in accepted_expressions(task)}
    for reference, expected in accepted.items():
        if not expected:
            raise PermanentError(f"the reference of task {task.id!r} holds no expression: {reference[:80]!r}")
    content = content_of(response, experience)
    answer = final_answer(content)
    given = _given(content, answer)
    if experience is not None:
        experience.metrics["unparsed"] = float(not given)
    for reference, expected in accepted.items() if given else ():
        if answer and answer.rivals:
            # The rivals may be the same value in other forms, or the reference may list them all.
            forms = [answer.text, *answer.rivals]
            equal = _verify(expected, given) or all(_verify(expected, _parse_expression(form)) for form in forms)
        elif answer and _is_whole(answer, content):
            equal = _same_number(reference, answer) or (_may_answer(reference, answer) and _verify(expected, given))
        else:
            equal = _verify(expected, given)
        if equal:
            return 1.0
    return 0.0


# math-verify's time limits are off: they need the main thread, and they turn a timeout into a wrong answer.
def _parse(text: str) -> list[object]:
    text = _LAST_VARIABLE.sub(lambda match: match[1] or f"{{{match[2]}}}", text)
    return list(math_verify.parse(text, parsing_timeout=None))


def _verify(expected: list[object], given: list[object]) -> bool:
    pairs = itertools.product(expected, given)
    return any(math_verify.verify(*pair, timeout_seconds=None) and not _are_small_and_apart(*pair) for pair in pairs)


def _are_small_and_apart(expected: Any, given: Any) -> bool:
    """Return whether a small number and another differ by over 1%. math-verify rounds both, perhaps to 0."""
    if expected == given or not all(getattr(value, "is_number", False) is True for value in (expected, given)):
        return False
    size, error = abs(expected.evalf()), abs(expected.evalf() - given.evalf())
    return bool(size.is_Float and error.is_Float and 0 < size < _SMALL and error > size / 100)


def _parse_expression(text: str) -> list[object]:
    return _parse("$\\boxed{" + re.sub(r"(?<!\\)\$", "", text) + "}$")


def _expected(reference: str) -> list[object]:
    reference = reference.rpartition("####")[2].strip()
    return (_parse(reference) if is_delimited(reference) else []) or _parse(f"${reference}$")


def _given(content: str, answer: FinalAnswer | None) -> list[object]:
    """Parse a reply's answer, or the set of it and its rivals."""
    if (answer and answer.withdrawn) or _NEGATED_LATEX.search(content[-300:]):
        return []
    # `final_answer` takes only a box or an expression with a digit for a rival, which `$e$` is not.
    listed = _LAST_ALTERNATIVES.search(content[-300:])
    if listed and not all(re.search(r"\d|\\boxed", formula) for formula in listed.groups()):
        return []
    if answer is None:
        return [] if "\\boxed" in content else _parse(content)
    if answer.rivals:
        return _parse_expression(", ".join([*answer.rivals, answer.text]))
    if not _is_whole(answer, content):
        return _parse(content)
    # math-verify makes a set of boxes that are near each other, such as those for the parts of a question.
    merged = _parse(content)[:1] if content.count("\\boxed") > 1 else []
    return _parse_expression(answer.text) + [found for found in merged if getattr(found, "is_FiniteSet", False)]


def _is_whole(answer: FinalAnswer, content: str) -> bool:
    """Return whether we know where the answer begins and ends. math-verify knows better in LaTeX with no box."""
    return answer.whole or not _LATEX.search(content)


def _same_number(reference: str, answer: FinalAnswer) -> bool:
    """Return whether both are the same plain number. We know units and separators that math-verify does not."""
    # `2,5` is accepted both as a list, by math-verify, and as a decimal.
    expected = read_answer(reference) if re.fullmatch(r"-?\d+,\d+", reference) else [read_reference(reference)]
    return any(number and number.equals(given) for number in expected for given in read_answer(answer.text))


def _may_answer(reference: str, answer: FinalAnswer) -> bool:
    r"""Return False where math-verify would mistake an answer for a number: `x^2 = 7`, `7 \text{ thousand}`."""
    return not ((is_unsolved(answer.text) or _NUMBER_WITH_WORDS.match(answer.text)) and read_reference(reference))


# The mark tells `Plugin` that this built-in is too slow to call on the event loop.
symbolic.blocks = True  # type: ignore[attr-defined]

# The parser builds its tables on first use. A scorer forks for each call, so build them now, before any fork.
symbolic(r"\boxed{\frac{\sqrt{4}}{x^2}}", Task(reference="2x^{-2}"))
