"""The `reasoning_gym` reward. Some datasets evaluate the answer as Python, so it belongs on a scorer."""

import json
from functools import lru_cache
from typing import Any

from rollstream.config.tasks import GYM_COLUMN
from rollstream.integrations.reasoning_gym.datasets import extract_answer, make_dataset
from rollstream.integrations.reasoning_gym.entries import decode_entry
from rollstream.rewards.thoughts import content_of
from rollstream.wire import Experience, Task


def reasoning_gym(
    response: str, task: Task, experience: Experience | None = None, *, tag: str | None = "answer"
) -> float:
    """Return what the task's dataset scores for the response's answer. A direct call has no time limit.

    Args:
        response: The text to grade. Its thoughts are left out.
        task: A task of a `reasoning_gym:NAME` source.
        experience: If given, its `content` is graded, and it gets the metric `unparsed`: 1 if no answer can be read.
        tag: The answer is in the last pair of these tags. With None, it is the whole content.
    """
    content = content_of(response, experience)
    answer = extract_answer(content, tag) if tag else content.strip()
    origin = task.data[GYM_COLUMN]
    score = _score(_dataset(origin["dataset"], origin["args"]), answer, origin["entry"])
    if experience is not None:
        experience.metrics["unparsed"] = float(not answer or score is None)
    return score or 0.0


def _score(dataset: Any, answer: str | None, packed: str) -> float | None:
    """Return the dataset's score, or None if its scorer cannot parse this answer and yet works on the task."""
    try:
        return float(dataset.score_answer(answer, decode_entry(packed)))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        # `prime_factorization` raises for any text that is no product, and `boxnet` for JSON of another shape. Were
        # that a failure, each group with such an answer would be dead, and the model would never learn the format.
        entry = decode_entry(packed)
        if entry["answer"] is not None and dataset.score_answer(entry["answer"], entry) != 1:
            raise
        return None


@lru_cache(maxsize=128)
def _dataset(name: str, args: str) -> Any:
    """Return a dataset to score with. It needs the task's own `args`, which reasoning-gym's shortcut leaves out."""
    return make_dataset(name, json.loads(args) | {"seed": 0}, 1)


# The mark tells `Plugin` that this built-in is too slow to call on the event loop.
reasoning_gym.blocks = True  # type: ignore[attr-defined]
