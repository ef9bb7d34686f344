"""The limits on tasks, batches and groups: well above real use, and checked before anything is sent to Redis."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rollstream.errors import FormatError, InputError
from rollstream.wire.codec import Payload, decode_task, payload_of
from rollstream.wire.experience import Group
from rollstream.wire.task import Task

MAX_TASK_BYTES = 16 << 20
MAX_SAMPLES = 4096
MAX_DEPTH = 64
MAX_ID_LENGTH = 512
MAX_BATCH_TASKS = 100_000
MAX_BATCH_BYTES = 256 << 20

_NESTED = (dict, list, tuple)


def check_task(task: Task, payload: bytes) -> None:
    """Raise InputError if a task is over a limit or would not decode, since a runner could only fail on it."""
    if len(payload) > MAX_TASK_BYTES:
        raise InputError(f"task {task.id!r} takes {len(payload):,} bytes; the limit is {MAX_TASK_BYTES:,}")
    if _too_deep(
        [task.data, task.messages, task.workflow_args, task.reward_args, task.tools, task.chat_template_kwargs]
    ):
        raise InputError(f"task {task.id!r} has lists or maps nested more than {MAX_DEPTH} deep")
    try:
        decode_task(payload)
    except FormatError as error:
        cause = error.__context__ if isinstance(error.__context__, msgspec.ValidationError) else error
        raise InputError(f"task {task.id!r}: {cause}") from None
    if len(task.id) > MAX_ID_LENGTH:
        raise InputError(f"task {task.id[:40]!r}... has an id of more than {MAX_ID_LENGTH} characters")
    if task.n > MAX_SAMPLES:
        raise InputError(f"task {task.id!r} asks for {task.n:,} samples; the limit is {MAX_SAMPLES:,}")


def _too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_DEPTH):
        level = [
            item
            for outer in level
            if isinstance(outer, _NESTED)
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, _NESTED)
        ]
        if not level:
            return False
    return True


def check_batch(batch_id: str, kind: str, tasks: Sequence[Task], payloads: Sequence[bytes]) -> None:
    """Raise InputError if a batch is empty or over a limit, has an invalid id or kind, or repeats a task's id."""
    if not isinstance(batch_id, str) or not 0 < len(batch_id) <= MAX_ID_LENGTH:
        raise InputError(f"a batch id is text of 1 to {MAX_ID_LENGTH} characters")
    if kind not in ("train", "eval"):
        raise InputError(f"a batch's kind is 'train' or 'eval', not {kind!r}")
    if not tasks:
        raise InputError(f"batch {batch_id!r} has no tasks")
    if len(tasks) > MAX_BATCH_TASKS or sum(map(len, payloads)) > MAX_BATCH_BYTES:
        raise InputError(f"batch {batch_id!r} is over {MAX_BATCH_TASKS:,} tasks or {MAX_BATCH_BYTES:,} bytes: split it")
    seen: set[str] = set()
    for task in tasks:
        if task.id in seen:
            raise InputError(f"batch {batch_id!r} has two tasks with the id {task.id!r}")
        seen.add(task.id)


def group_too_large(size: int, limit: int) -> InputError:
    return InputError(f"the group takes at least {size:,} bytes, and pipeline.max_group_bytes is {limit:,}")


def encode_within(group: Group, limit: int) -> Payload:
    """Encode a group, or raise InputError if it takes more than `limit` bytes.

    Its arrays are measured first, so that a group far past the limit is never copied. The experiences of a sample may
    share their storage, so only the largest of each counts there.
    """
    largest: dict[int, int] = {}
    for one in group.experiences:
        arrays = sum([getattr(array, "nbytes", 0) for array in one.arrays.values()]) if one.arrays else 0
        largest[one.sample] = max(largest.get(one.sample, 0), 8 * len(one.response_ids) + arrays)
    if (size := sum(largest.values())) > limit or (size := len(payload := payload_of(group))) > limit:
        raise group_too_large(size, limit)
    return payload
