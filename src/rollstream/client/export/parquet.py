"""Parquet for `export`: fixed types for our columns, and for the source's whatever fits all their values."""

from collections.abc import Mapping, Sequence
from typing import IO, Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstream.errors import InputError

_GROUP_BYTES = 64 << 20
_encode = msgspec.json.Encoder(enc_hook=np.ndarray.tolist).encode
_MISFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)

_MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
_TYPES = (
    dict.fromkeys(("sample", "turn", "prompt_length"), pa.int32())
    | dict.fromkeys(("tokens", "versions"), pa.list_(pa.int32()))
    | dict.fromkeys(("reward", "advantage"), pa.float64())
    | {"logprobs": pa.list_(pa.float32()), "action_mask": pa.list_(pa.bool_()), "messages": pa.list_(_MESSAGE)}
)


class SourceColumns:
    def __init__(self) -> None:
        self.types: dict[str, Any] = {}
        """None for a column whose values share no type, which is written as text."""

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for name in dict.fromkeys(name for row in rows for name in row):
            if (known := self.types.get(name, pa.null())) is not None:
                try:
                    found = pa.array([row.get(name) for row in rows]).type
                    schemas = [pa.schema({name: known}), pa.schema({name: found})]
                    self.types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
                except _MISFIT:
                    self.types[name] = None


class Writer:
    def __init__(self, file: IO[bytes], own: Sequence[str], source: SourceColumns) -> None:
        # Parquet cannot hold a struct with no fields.
        self._as_text = {name for name, type_ in source.types.items() if type_ is None or "struct<>" in str(type_)}
        types = {name: _TYPES.get(name, pa.string()) for name in own} | source.types
        self._schema = pa.schema(types | dict.fromkeys(self._as_text, pa.string()))
        self._writer = pq.ParquetWriter(file, self._schema)
        self._waiting: list[Any] = []
        self._chat = "messages" in own

    def write(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            for name in self._as_text:
                if not isinstance(value := row.get(name), str | None):
                    row[name] = _encode(value).decode()
            if self._chat and not all(map(_is_plain, row["messages"])):
                raise InputError(f"task {row['task_id']!r} has tool calls or structured content: export to .jsonl")
        self._waiting.append(pa.Table.from_pylist(rows, self._schema))
        if sum(table.nbytes for table in self._waiting) >= _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting))
            self._waiting.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._writer:
            self._flush()


def _is_plain(message: Mapping[str, Any]) -> bool:
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)
