"""Reads Parquet files, Arrow files and Hugging Face data sets, a few rows at a time. Images stay their files' bytes."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from rollstream.errors import describe
from rollstream.producers.sources.record import SourceRow, UnreadableError
from rollstream.wire.media import is_image

ARROW_FILE = b"ARROW1"
"""How a file in Arrow's random-access format begins. Hugging Face writes the stream format, which has no such mark."""
_ROWS_PER_READ = 256
_ROWS_PER_READ_WITH_BYTES = 8
_IMAGE_KEYS = {"bytes", "path"}


def parquet_records(file: IO[bytes]) -> Iterator[SourceRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # The buffer keeps one huge row group from being read whole.
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _numbered(parquet.schema_arrow, lambda rows: parquet.iter_batches(rows, use_threads=False))
    except pa.ArrowException as error:
        raise UnreadableError(f"not a whole Parquet file: {error}") from None


def arrow_records(file: IO[bytes], *, is_stream: bool) -> Iterator[SourceRow]:
    import pyarrow as pa

    try:
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _numbered(
            reader.schema, lambda rows: (b.slice(start, rows) for b in batches for start in range(0, len(b), rows))
        )
    except pa.ArrowException as error:
        raise UnreadableError(f"not a whole Arrow file: {error}") from None


def object_records(rows: Iterable[Any]) -> Iterator[SourceRow]:
    """Yield the rows that a script gives. A Hugging Face data set with images is read without decoding them."""
    dataset: Any = rows
    is_dataset = "datasets" in sys.modules and isinstance(rows, sys.modules["datasets"].Dataset)
    if is_dataset and dataset.format["type"] is None and _image_columns(schema := dataset.features.arrow_schema):
        yield from _numbered(schema, dataset.with_format("arrow").iter)
        return
    for number, row in enumerate(rows, 1):
        cells = row.items() if isinstance(row, Mapping) else ()
        firsts = ((key, cell[0] if isinstance(cell, list) and cell else cell) for key, cell in cells)
        yield SourceRow(number, row, image_columns=tuple((key,) for key, first in firsts if is_image(first)))


def dataset_records(name: str, subset: str | None, split: str | None) -> Iterator[SourceRow]:
    """Yield the rows of a Hugging Face data set, given by its name or its folder."""
    try:
        import datasets
    except ImportError:
        raise UnreadableError("Hugging Face data sets need `pip install 'rollstream[datasets]'`") from None
    try:
        loaded = datasets.load_from_disk(name) if is_saved_dataset(Path(name)) else datasets.load_dataset(name, subset)
    except Exception as error:
        raise UnreadableError(f"cannot be loaded: {describe(error)}") from None
    if isinstance(loaded, dict):
        split = split or (next(iter(loaded)) if len(loaded) == 1 else "train")
        if split not in loaded:
            raise UnreadableError(f"there is no split {split!r}: set `split` to one of {', '.join(loaded)}")
        loaded = loaded[split]
    yield from _numbered(loaded.features.arrow_schema, loaded.with_format("arrow").iter)


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def _numbered(schema: Any, batches: Callable[[int], Iterable[Any]]) -> Iterator[SourceRow]:
    """Return the rows of a table. `batches` reads it so many rows at a time."""
    has_bytes, images = any("binary" in str(field.type) for field in schema), _image_columns(schema)
    size = _ROWS_PER_READ_WITH_BYTES if has_bytes else _ROWS_PER_READ
    rows = (row for batch in batches(size) for row in batch.to_pylist())
    return (SourceRow(number, row, columnar=True, image_columns=images) for number, row in enumerate(rows, 1))


def _image_columns(schema: Any) -> tuple[tuple[str, ...], ...]:
    """Return where a table has Hugging Face's `Image` feature or, if it lists no features, the struct of one."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError):
        # pandas keeps the struct of a data set that it has read, and drops the features.
        structs = ((field.name, getattr(field.type, "value_type", field.type)) for field in schema)
        return tuple((name,) for name, kind in structs if {f.name for f in getattr(kind, "fields", ())} == _IMAGE_KEYS)
    return tuple(path for name in schema.names for path in _images_in(features.get(name), (name,)))


def _images_in(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(feature, dict) and not isinstance(feature.get("_type"), str):
        for key, inner in feature.items():
            yield from _images_in(inner, (*path, key))
    elif '"_type": "Image"' in json.dumps(feature):
        yield path
