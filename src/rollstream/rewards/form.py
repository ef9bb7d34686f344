"""Rewards for a response's format and length. They are meant as parts, beside one that checks the answer."""

import re

from rollstream.errors import PermanentError
from rollstream.rewards.thoughts import content_of, recorded
from rollstream.wire import Experience, Task


def format(response: str, task: Task, experience: Experience | None = None, *, pattern: str | None = None) -> float:
    """Return 1 if the response has the wanted format, else 0.

    Args:
        response: The text to grade.
        task: The task, which is unused.
        experience: If given, it tells whether the chat template opened a thought, and where one without tags ends.
        pattern: A regular expression to search for, in which `.` also matches a line break. It sees the thought only
            if it names `think>`. By default, the response must be one closed thought and then an answer.
    """
    content = content_of(response, experience)
    if pattern is not None and "think>" not in pattern:
        return float(re.search(pattern, content, re.DOTALL) is not None)
    text = _with_think_tags(response, recorded(response, experience))
    if pattern is not None:
        return float(re.search(pattern, text, re.DOTALL) is not None)
    once = text.count("<think>") == text.count("</think>") == 1
    return float(once and text.lstrip().startswith("<think>") and bool(content.strip()))


def _with_think_tags(response: str, experience: Experience | None) -> str:
    """Return a response with the think tags that its text lacks: the template's opening one, or special tokens."""
    if "</think>" in response:
        # A closing tag that the renderer left in the content had no thought to close.
        opened = "<think>" in response or (experience and "</think>" in experience.content)
        return response if opened else f"<think>{response}"
    if experience and experience.reasoning and "<think>" not in response:
        return f"<think>{experience.reasoning}" + (f"</think>{experience.content}" if experience.content else "")
    return response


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
