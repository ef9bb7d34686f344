"""What every format gives."""

from typing import Any, NamedTuple

from rollstream.wire.limits import MAX_TASK_BYTES

TOO_LONG = f"the row is over the limit of {MAX_TASK_BYTES:,} bytes"


class SourceRow(NamedTuple):
    """A row's columns, or why it has none. After a `problem`, the next row can still be read."""

    line: int
    columns: Any
    json: str = ""
    """The row as it was written, where it was JSON."""
    problem: str = ""


class UnreadableError(Exception):
    """Nothing from here on can be read."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
