"""Symbolic equality, by math-verify. Simplifying can take for ever, so this belongs on a scorer."""

from rollstream.errors import InputError, PermanentError
from rollstream.rewards.answers import reference_of
from rollstream.wire import Experience, Task

try:
    import math_verify
except ImportError:
    raise InputError("the `symbolic` reward needs math-verify: pip install 'rollstream[math]'") from None


def _parse(text: str) -> list[object]:
    # Its own time limits are off: they need the main thread, and they turn a timeout into a wrong answer.
    return list(math_verify.parse(text, parsing_timeout=None))


def symbolic(response: str, task: Task, experience: Experience | None = None) -> float:
    """1 where the response's final expression equals the reference, else 0. The reference is LaTeX, or a solution.

    The metric `unparsed` is 1 where the response gives no expression.
    """
    reference = reference_of(task).rpartition("####")[2].strip()
    marked = any(mark in reference.replace("\\$", "") for mark in ("$", "\\boxed", "\\(", "\\["))
    expected = (_parse(reference) if marked else []) or _parse(f"${reference}$")
    if not expected:
        raise PermanentError(f"the reference of task {task.id!r} holds no expression: {reference[:80]!r}")
    given = _parse(response)
    if experience is not None:
        experience.metrics["unparsed"] = float(not given)
    return float(math_verify.verify(expected, given, timeout_seconds=None))


symbolic.blocks = True  # type: ignore[attr-defined]

# The parser builds its tables on first use. A scorer forks for each call, so that must happen before.
symbolic(r"\boxed{\frac{\sqrt{4}}{x^2}}", Task(reference="2x^{-2}"))
