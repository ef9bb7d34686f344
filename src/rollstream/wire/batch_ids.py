"""The ids of the batches that the feeder submits."""

import re

_TRAINING = re.compile(r"train-([1-9]\d*)")
_EVAL = re.compile(r"eval/v(\d+)/(.+)/\d+", re.DOTALL)
_SUBMITTED_FILE = re.compile(r"(.+-[0-9a-f]{8})/\d+", re.DOTALL)


def training_batch_id(number: int) -> str:
    """Return the id of the feeder's Nth training batch."""
    return f"train-{number}"


def training_batch_number(batch_id: str) -> int | None:
    """Return the N of the feeder's Nth training batch, or None for an id of another form."""
    return int(match[1]) if (match := _TRAINING.fullmatch(batch_id)) else None


def eval_batch_id(name: str, version: int, part: int) -> str:
    """Return the id of one batch of an eval. Batches whose ids differ only in `part` are scored together."""
    return f"eval/v{version}/{name}/{part}"


def eval_key(batch_id: str) -> tuple[str, int | None]:
    """Return the name and the version of the eval that a batch belongs to. One that a script sent has no version."""
    if match := _EVAL.fullmatch(batch_id):
        return match[2], int(match[1])
    return match[1] if (match := _SUBMITTED_FILE.fullmatch(batch_id)) else batch_id, None
