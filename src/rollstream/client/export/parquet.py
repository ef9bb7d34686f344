"""Writes an export as Parquet. rollstream's columns have fixed types, and those of the task files are inferred."""

from collections.abc import Mapping, Sequence
from typing import IO, Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstream.errors import InputError

_ROW_GROUP_BYTES = 64 << 20
_encode = msgspec.json.Encoder(enc_hook=np.ndarray.tolist).encode
_TYPE_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)

_MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
_TYPES = (
    dict.fromkeys(("step", "sample", "turn", "prompt_length"), pa.int32())
    | dict.fromkeys(("tokens", "versions"), pa.list_(pa.int32()))
    | dict.fromkeys(("reward", "advantage", "chosen_reward", "rejected_reward"), pa.float64())
    | dict.fromkeys(("action_mask", "constrained"), pa.list_(pa.bool_()))
    | {"logprobs": pa.list_(pa.float32())}
)


class SourceColumns:
    """Infers a type for each column that the task files add, such that it fits all of the column's values."""

    def __init__(self) -> None:
        self.types: dict[str, Any] = {}
        """The Arrow type of each column, or None if its values share no type and are to be written as JSON text."""

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Widen the types so that they fit these rows too."""
        for name in dict.fromkeys(name for row in rows for name in row):
            if (known := self.types.get(name, pa.null())) is not None:
                try:
                    found = pa.array([row.get(name) for row in rows]).type
                    schemas = [pa.schema({name: known}), pa.schema({name: found})]
                    self.types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
                except _TYPE_ERRORS:
                    self.types[name] = None


class Writer:
    """Writes rows to a Parquet file, buffering them into large row groups."""

    def __init__(self, file: IO[bytes], own_columns: Sequence[str], source: SourceColumns) -> None:
        # Parquet cannot hold a struct with no fields.
        self._as_text = {name for name, type_ in source.types.items() if type_ is None or "struct<>" in str(type_)}
        # `prompt` is a list of messages only in a pair, and otherwise text.
        chats = ("prompt", "chosen", "rejected") if "chosen" in own_columns else ("messages",)
        self._chats = [name for name in chats if name in own_columns]
        types = {name: _TYPES.get(name, pa.string()) for name in own_columns} | source.types
        types |= dict.fromkeys(self._chats, pa.list_(_MESSAGE))
        self._schema = pa.schema(types | dict.fromkeys(self._as_text, pa.string()))
        self._writer = pq.ParquetWriter(file, self._schema)
        self._buffered: list[Any] = []

    def write(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            for name in self._as_text:
                if not isinstance(value := row.get(name), str | None):
                    row[name] = _encode(value).decode()
            if not all(_is_plain(message) for name in self._chats for message in row[name]):
                raise InputError(
                    f"task {row['task_id']!r} has tool calls, reasoning or content parts: export to .jsonl"
                )
        self._buffered.append(pa.Table.from_pylist(rows, self._schema))
        if sum(table.nbytes for table in self._buffered) >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._buffered:
            self._writer.write_table(pa.concat_tables(self._buffered))
            self._buffered.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._writer:
            self._flush()


def _is_plain(message: Mapping[str, Any]) -> bool:
    """Return whether a message has only a role and text, which is all that a column of messages can store."""
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)
