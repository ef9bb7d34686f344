"""Rewards for the form of a response, whatever it says. They are meant as parts, beside one that checks the answer."""

import re

from rollstream.errors import PermanentError
from rollstream.wire import Experience, Task


def format(response: str, task: Task, *, pattern: str | None = None) -> float:
    """1 where the regular expression is found in the response, else 0. In it, `.` matches a line break too.

    With no pattern, the response must be `<think>…</think>` once, and then an answer.
    """
    if pattern is not None:
        return float(re.search(pattern, response, re.DOTALL) is not None)
    once = response.count("<think>") == response.count("</think>") == 1
    return float(once and response.lstrip().startswith("<think>") and bool(response.partition("</think>")[2].strip()))


def length(
    response: str, task: Task, experience: Experience, *, limit: int | None = None, free: int | None = None
) -> float:
    """0 up to `free` sampled tokens, then falling in a straight line to -1 at `limit`.

    By default `limit` is the sampling's `max_tokens`, and `free` is four fifths of it.
    """
    limit = experience.sampling.max_tokens if limit is None else limit
    free = limit * 4 // 5 if free is None else free
    if not 0 <= free < limit:
        raise PermanentError(f"a length penalty needs 0 <= free < limit, not free={free} and limit={limit}")
    sampled = int(experience.action_mask.sum())
    return max(-1.0, min(0.0, (free - sampled) / (limit - free)))
