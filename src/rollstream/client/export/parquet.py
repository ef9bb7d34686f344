"""Writes an export as Parquet. rollstream's columns have fixed types, and those of the task files are inferred."""

import math
from collections.abc import Mapping, Sequence
from typing import IO, Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rollstream.client.export.columns import ExportColumns
from rollstream.client.export.images import file_name
from rollstream.errors import InputError
from rollstream.wire.sharing.arrays import as_json

_ROW_GROUP_BYTES = 64 << 20
_encode = msgspec.json.Encoder(enc_hook=as_json).encode
_TYPE_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)

_MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
_PART = pa.struct({"type": pa.string(), "text": pa.string()})
_MESSAGE_IN_PARTS = pa.struct({"role": pa.string(), "content": pa.list_(_PART)})
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_IMAGES_FEATURE = {"_type": "Sequence", "feature": {"_type": "Image"}}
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

    def __init__(self, file: IO[bytes], columns: ExportColumns, source: SourceColumns) -> None:
        self._columns, sources = columns, {columns.source_name(name): type_ for name, type_ in source.types.items()}
        # Parquet cannot hold a struct with no fields.
        self._as_text = {name for name, type_ in sources.items() if type_ is None or "struct<>" in str(type_)}
        types = {name: _TYPES.get(name, pa.string()) for name in columns.names} | sources
        types |= dict.fromkeys(columns.chats, pa.list_(_MESSAGE_IN_PARTS if columns.images else _MESSAGE))
        types |= dict.fromkeys(columns.images, pa.list_(_IMAGE))
        types |= {name: _nested(np.empty((0,) * kind.rank, kind.dtype)).type for name, kind in columns.arrays.items()}
        self._schema, options = pa.schema(types | dict.fromkeys(self._as_text, pa.string())), {}
        if columns.images:
            features = dict.fromkeys(columns.images, _IMAGES_FEATURE)
            self._schema = self._schema.with_metadata({"huggingface": _encode({"info": {"features": features}})})
            # A dictionary this large holds each distinct image of a row group once.
            options["dictionary_pagesize_limit"] = 2 * _ROW_GROUP_BYTES
        self._writer = pq.ParquetWriter(file, self._schema, **options)
        self._buffered: list[Any] = []
        self._buffered_bytes = 0

    def write(self, rows: list[dict[str, Any]]) -> None:
        columns, start, image_bytes = self._columns, 0, 0
        for end, row in enumerate(rows, 1):
            for name in self._as_text:
                if not isinstance(value := row.get(name), str | None):
                    row[name] = _encode(value).decode()
            if not all(_is_plain(message, bool(columns.images)) for name in columns.chats for message in row[name]):
                raise InputError(
                    f"task {row['task_id']!r} has tool calls, reasoning or content parts: export to .jsonl"
                )
            for name in columns.images:
                image_bytes += sum(len(one.data) for one in row[name])
                row[name] = [{"bytes": one.data, "path": file_name(one)} for one in row[name]]
            # A table has a copy of an image for each sample, so it can be far larger than the groups.
            if end == len(rows) or image_bytes >= _ROW_GROUP_BYTES // 4:
                self._buffer(rows[start:end])
                start, image_bytes = end, 0

    def _buffer(self, rows: Sequence[Mapping[str, Any]]) -> None:
        def column(name: str, type_: Any) -> Any:
            values = [row.get(name) for row in rows]
            if name not in self._columns.arrays:
                return pa.array(values, type_)
            return pa.concat_arrays([pa.nulls(1, type_) if v is None else _nested(v).cast(type_) for v in values])

        table = pa.table([column(field.name, field.type) for field in self._schema], schema=self._schema)
        self._buffered.append(table)
        self._buffered_bytes += table.nbytes
        if self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._buffered:
            self._writer.write_table(pa.concat_tables(self._buffered))
            self._buffered, self._buffered_bytes = [], 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._writer:
            self._flush()


def _nested(array: NDArray[Any]) -> Any:
    """Return an Arrow array whose one value is this array, as nested lists."""
    nested = pa.array(array.ravel())
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested


def _is_plain(message: Mapping[str, Any], in_parts: bool) -> bool:
    """Return whether a message has only a role, text and images, which is all that a column of messages can store."""
    if message.keys() != {"role", "content"}:
        return False
    if not in_parts:
        return isinstance(message["content"], str)
    return all(isinstance(part, dict) and part.keys() <= {"type", "text"} for part in message["content"])
