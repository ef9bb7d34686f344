"""Prints the task reader's warnings, for the commands that read a task file themselves."""

import logging
import sys

from rollstream.util.logs import printable


class _NotePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"note: {printable(record.getMessage())}", file=sys.stderr)


def show_notes() -> None:
    """Print the task reader's warnings, such as those about skipped rows, to standard error from now on."""
    for name in ("rollstream.producers", "rollstream.util.text"):
        logging.getLogger(name).addHandler(_NotePrinter())
