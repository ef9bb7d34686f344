"""Reads Parquet files and Hugging Face data sets, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rollstream.errors import describe
from rollstream.producers.sources.record import SourceRow, UnreadableError

_ROWS_PER_READ = 256


def parquet_records(file: IO[bytes]) -> Iterator[SourceRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # The buffer keeps one huge row group from being read whole.
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _numbered(parquet.iter_batches(_ROWS_PER_READ, use_threads=False))
    except pa.ArrowException as error:
        raise UnreadableError(f"not a whole Parquet file: {error}") from None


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
    yield from _numbered(loaded.with_format("arrow").iter(_ROWS_PER_READ))


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def _numbered(batches: Iterator[Any]) -> Iterator[SourceRow]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return (SourceRow(number, row, columnar=True) for number, row in enumerate(rows, 1))
