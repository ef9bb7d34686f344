"""The row type and the error that the readers of all file formats share."""

from typing import Any, NamedTuple

from rollstream.wire.limits import MAX_TASK_BYTES

TOO_LONG = f"the row is over the limit of {MAX_TASK_BYTES:,} bytes"


class SourceRow(NamedTuple):
    """A row's columns, or the `problem` that kept it from being parsed. Later rows can still be read."""

    line: int
    columns: Any
    json: str = ""
    """The row's original text, if the file is JSON."""
    problem: str = ""
    stripped: dict[str, str] | None = None
    """A table's row without the white space around its quoted cells, if any has some."""
    columnar: bool = False
    """Whether the file gives each nested map the keys of all the others in its column, with nulls."""
    image_columns: tuple[tuple[str, ...], ...] = ()
    """The columns, or the keys within them, whose type is that of an image."""


class UnreadableError(Exception):
    """The rest of a file cannot be read."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
