"""Reads tasks from a JSONL file, as a stream."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rollstream.config.tasks import TaskSetConfig
from rollstream.errors import InputError
from rollstream.wire import Task

_PROMPT = ("messages", "prompt", "question", "problem")
_REFERENCE = ("reference", "answer", "solution")


def read_tasks(taskset: TaskSetConfig) -> Iterator[Task]:
    try:
        file = taskset.path.open("rb")
    except OSError as error:
        raise InputError(f"{taskset.path}: {error.strerror}") from None
    with file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for row, (number, line) in enumerate(islice(lines, taskset.limit)):
            try:
                yield _task(json.loads(line, parse_float=float), row, taskset.n)
            except ValueError as error:
                raise InputError(f"{taskset.path}, line {number}: {error}") from None


def _task(record: Any, row: int, n: int) -> Task:
    if not isinstance(record, dict):
        raise ValueError("expected a JSON object")
    prompt = next((record.pop(key) for key in _PROMPT if key in record), None)
    reference = next((record.pop(key) for key in _REFERENCE if key in record), None)
    if not prompt or not isinstance(prompt, str | list):
        raise ValueError(f"no prompt: expected one of {', '.join(_PROMPT)}")
    return Task(
        id=str(record.pop("id", row)),
        prompt=prompt if isinstance(prompt, str) else None,
        messages=prompt if isinstance(prompt, list) else [],
        reference=None if reference is None else str(reference),
        n=n,
        data=record,
        row=row,
    )
