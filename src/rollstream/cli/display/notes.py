"""The warnings of the task files' reader, for commands that read a file themselves."""

import logging
import sys

from rollstream.util.logs import printable


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"note: {printable(record.getMessage())}", file=sys.stderr)


def show_notes() -> None:
    """Print the reader's warnings, such as of skipped rows."""
    logging.getLogger("rollstream.producers").addHandler(_Notes())
