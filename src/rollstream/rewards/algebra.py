"""The `symbolic` reward, which uses math-verify. Simplifying can take for ever, so it belongs on a scorer."""

from rollstream.errors import InputError, PermanentError
from rollstream.rewards.references import reference_of
from rollstream.wire import Experience, Task

try:
    import math_verify
except ImportError:
    raise InputError("the `symbolic` reward needs math-verify: pip install 'rollstream[math]'") from None


def _parse(text: str) -> list[object]:
    # math-verify's time limits are off: they need the main thread, and they turn a timeout into a wrong answer.
    return list(math_verify.parse(text, parsing_timeout=None))


def symbolic(response: str, task: Task, experience: Experience | None = None) -> float:
    """Return 1 if math-verify finds the response's final expression equal to the reference, else 0.

    It needs the `math` extra. A direct call has no time limit.

    Args:
        response: The text to grade.
        task: The task, whose `reference` is a LaTeX expression or a worked solution.
        experience: If given, it gets the metric `unparsed`, which is 1 if the response has no expression.

    Raises:
        PermanentError: The reference is missing or has no expression.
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


# The mark tells `Plugin` that this built-in is too slow to call on the event loop.
symbolic.blocks = True  # type: ignore[attr-defined]

# The parser builds its tables on first use. A scorer forks for each call, so build them now, before any fork.
symbolic(r"\boxed{\frac{\sqrt{4}}{x^2}}", Task(reference="2x^{-2}"))
