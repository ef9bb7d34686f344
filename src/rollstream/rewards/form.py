"""Rewards for a response's format and length. They are meant as parts, beside one that checks the answer."""

import re

from rollstream.errors import PermanentError
from rollstream.wire import Experience, Task


def format(response: str, task: Task, *, pattern: str | None = None) -> float:
    """Return 1 if the response has the wanted format, else 0.

    Args:
        response: The text to grade.
        task: The task, which is unused.
        pattern: A regular expression to search for, in which `.` also matches a line break. By default, the response
            must be one `<think>…</think>` and then an answer.
    """
    if pattern is not None:
        return float(re.search(pattern, response, re.DOTALL) is not None)
    once = response.count("<think>") == response.count("</think>") == 1
    return float(once and response.lstrip().startswith("<think>") and bool(response.partition("</think>")[2].strip()))


def length(
    response: str, task: Task, experience: Experience, *, limit: int | None = None, free: int | None = None
) -> float:
    """Return a length penalty: 0 up to `free` sampled tokens, then falling linearly to -1 at `limit`.

    Args:
        response: The response's text, which is unused.
        task: The task, which is unused.
        experience: The experience, whose sampled tokens are counted over all its turns.
        limit: The length from which the penalty is -1. By default, the `max_tokens` of one turn.
        free: The greatest length with no penalty, which must be under `limit`. By default, four fifths of it.
    """
    limit = experience.sampling.max_tokens if limit is None else limit
    free = limit * 4 // 5 if free is None else free
    if not 0 <= free < limit:
        raise PermanentError(f"a length penalty needs 0 <= free < limit, not free={free} and limit={limit}")
    sampled = int(experience.action_mask.sum())
    return max(-1.0, min(0.0, (free - sampled) / (limit - free)))
