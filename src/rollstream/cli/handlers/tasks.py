"""Implements `rollstream tasks`: shows the tasks that a file's rows become."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rollstream.cli.display.notes import show_notes
from rollstream.config import load_config
from rollstream.config.read import load_section
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError
from rollstream.producers.sources.reader import TaskReader
from rollstream.util.formatting import counted
from rollstream.util.logs import for_stdout
from rollstream.wire import Task
from rollstream.wire.messages import labelled_text

_TASKS_SHOWN = 3


def preview(file: str, options: Sequence[str], *, as_json: bool, full: bool) -> None:
    show_notes()
    if file.lower().endswith((".yaml", ".yml")):
        config = load_config(file, options)
        if not (readers := [TaskReader(source, config) for source in config.sources]):
            raise InputError(f"{file} names no task files")
    else:
        options = [option.removeprefix("tasks.") for option in options]
        readers = [TaskReader(load_section(SourceConfig, {"path": file}, options, "options", Path.cwd()))]
    for reader in readers:
        if not as_json:
            _describe(reader)
            continue
        for task in reader:
            brief = {"id": task.id, "messages": task.messages, "reference": task.reference}
            # The output is ASCII, so that neither the locale nor control characters matter.
            print(json.dumps(msgspec.structs.asdict(task) if full else brief, default=str))


def _describe(reader: TaskReader) -> None:
    """Read a whole source, and print its first tasks, its counts and the columns that were used."""
    lines, unanswered = [], 0
    for task in reader:
        unanswered += task.reference is None
        if reader.count <= _TASKS_SHOWN:
            lines += _show(task)
    notes = [f"{unanswered:,} without a reference"] * bool(unanswered)
    notes += [f"{reader.skipped:,} skipped"] * bool(reader.skipped)
    used = [f"{role} from {column!r}" for role, column in reader.mapper.used.items()]
    lines += [
        ", ".join([f"{reader.source.path}: {counted(reader.count, 'task')}", *notes]),
        f"Read with {', '.join(used)}",
    ]
    print(for_stdout("\n".join(lines if used else lines[:-1])))


def _show(task: Task) -> list[str]:
    rows: list[tuple[str, object]] = [(str(m["role"]), labelled_text(m.get("content"))) for m in task.messages]
    rows += [("tools", [tool["function"]["name"] for tool in task.tools])] * bool(task.tools)
    rows += [("reference", task.reference)] + [("data", task.data)] * bool(task.data)
    shown = (f"  {label:<11}{value!r:.300}" for label, value in rows)
    return [f"task {task.id}", *shown, ""]
