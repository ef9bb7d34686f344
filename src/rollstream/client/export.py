"""Writes a run's delivered experiences to a file, one a row, as a stream."""

import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec

from rollstream.errors import InputError
from rollstream.files import atomic
from rollstream.store.history import History
from rollstream.wire import Experience, Group, decode_group

_PAGE = 64


def _row(group: Group, experience: Experience) -> dict[str, Any]:
    return {
        "batch_id": group.batch_id,
        "task_id": group.task_id,
        "sample": experience.sample,
        "turn": experience.turn,
        "tokens": experience.tokens.tolist(),
        "prompt_length": experience.prompt_length,
        "logprobs": experience.logprobs.tolist(),
        "action_mask": experience.action_mask.tolist(),
        "versions": experience.versions.tolist(),
        "reward": experience.reward,
        "advantage": experience.advantage,
        "finish_reason": experience.finish_reason,
        "response": experience.response,
        "reference": group.task.reference,
        "metrics": json.dumps(experience.metrics),
    }


async def _pages(history: History, last: int) -> AsyncIterator[list[dict[str, Any]]]:
    for first in range(1, last + 1, _PAGE):
        groups = map(decode_group, await history.groups_at(range(first, min(first + _PAGE, last + 1))))
        yield [_row(group, experience) for group in groups for experience in group.experiences]


async def export(history: History, last: int, path: Path) -> int:
    """Write the groups up to offset `last`. Returns the number of rows."""
    if path.suffix not in (".jsonl", ".parquet"):
        raise InputError(f"{path}: the name must end in .jsonl or .parquet")
    count = 0
    with atomic(path) as file:
        if path.suffix == ".jsonl":
            async for rows in _pages(history, last):
                count += len(rows)
                file.write(msgspec.json.Encoder().encode_lines(rows))
            return count
        import pyarrow as pa
        import pyarrow.parquet as pq

        text, whole, real = pa.string(), pa.int32(), pa.float64()
        schema = pa.schema(
            {"batch_id": text, "task_id": text, "sample": whole, "turn": whole, "tokens": pa.list_(whole)}
            | {"prompt_length": whole, "logprobs": pa.list_(pa.float32()), "action_mask": pa.list_(pa.bool_())}
            | {"versions": pa.list_(whole), "reward": real, "advantage": real, "finish_reason": text}
            | {"response": text, "reference": text, "metrics": text}
        )
        with pq.ParquetWriter(file, schema) as writer:
            async for rows in _pages(history, last):
                count += len(rows)
                writer.write_table(pa.Table.from_pylist(rows, schema))
    return count
