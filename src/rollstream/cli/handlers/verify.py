"""Implements `rollstream verify`: checks or repairs a run's folder, and prints the report for a person or as JSON."""

import asyncio
import json
import logging
import shlex
from collections.abc import Iterator, Sequence

import msgspec

from rollstream.cli import exits
from rollstream.config import Config
from rollstream.errors import RollstreamError
from rollstream.stack.verify.inspection import verify
from rollstream.stack.verify.repair import repair
from rollstream.stack.verify.report import Damage, VerifyReport
from rollstream.store.recovery.losses import MissingTasks
from rollstream.util.formatting import counted, size
from rollstream.util.logs import for_stdout, redact

_NAMES_SHOWN = 20
"""The most tasks that one line names. `--json` has them all."""

Line = tuple[str, str]


def main(config: Config, arguments: Sequence[str], *, repairing: bool, as_json: bool) -> int:
    """Run the command, and return its exit status. `arguments` are the user's config path and overrides."""
    # Opening a damaged run warns of what the report says in full, and archiving warns of the rewards.
    for name in ("rollstream.store.recovery", "rollstream.stack.open_run", "rollstream.monitoring.data_quality"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        report = asyncio.run(repair(config) if repairing else verify(config))
    except OSError as error:
        if isinstance(error, RollstreamError):
            raise
        raise RollstreamError(f"cannot go on, and can be run again once this is mended: {error}") from None
    if as_json:
        print(json.dumps({"sound": report.sound} | msgspec.to_builtins(report)))
    else:
        for label, text in _lines(report):
            print(for_stdout(f"{label:<13}{redact(text)}"))
        if report.damage and not repairing:
            print(
                for_stdout(
                    redact(f"{'Next':<13}stop the run, then: rollstream verify {shlex.join(arguments)} --repair")
                )
            )
    return exits.DONE if report.sound and not report.missing else exits.FAILED


def _lines(report: VerifyReport) -> Iterator[Line]:
    for label, found in (("Found", report.repaired), ("Damaged", report.damage)):
        for damage in found:
            yield from _damage_lines(label, damage)
    yield from (("" if index else "Repair", action) for index, action in enumerate(report.actions))
    yield from (("Missing", _describe_missing(one)) for one in report.missing)
    if report.missing:
        yield "", "Submit these batches again, whole, or give their tasks up with `run.batch(ID).cancel()`."
    yield from (("Not checked", what) for what in report.not_checked)
    read = (
        f"checked {counted(report.files, 'archive file')} with {counted(report.groups, 'group')} ({size(report.bytes)})"
    )
    if not report.sound:
        yield "Not sound", f"{counted(len(report.damage), 'problem')}; {read}"
    elif report.missing:
        tasks = counted(sum(one.count for one in report.missing), "task")
        yield "Incomplete", f"the files are sound, but the run lacks {tasks}; {read}"
    else:
        yield "Repaired" if report.repaired or report.actions else "Sound", read


def _damage_lines(label: str, damage: Damage) -> Iterator[Line]:
    yield label, damage.message
    batches: dict[str, list[str]] = {}
    for group in damage.groups:
        batches.setdefault(group.batch, []).append(group.task)
    for batch in list(batches)[:_NAMES_SHOWN]:
        yield "", f"batch {batch!r}: {_names(batches[batch])}"
    if len(batches) > _NAMES_SHOWN:
        yield "", f"and {len(batches) - _NAMES_SHOWN:,} more batches (see --json)"


def _describe_missing(one: MissingTasks) -> str:
    parts = [_names(one.tasks)] if one.tasks else []
    if unfinished := one.count - len(one.tasks):
        parts.append(f"{counted(unfinished, 'task')} with no outcome")
    return f"batch {one.batch!r}: {' and '.join(parts)}"


def _names(tasks: Sequence[str]) -> str:
    more = f" and {len(tasks) - _NAMES_SHOWN:,} more (see --json)" if len(tasks) > _NAMES_SHOWN else ""
    return f"{'task' if len(tasks) == 1 else 'tasks'} {', '.join(map(repr, tasks[:_NAMES_SHOWN]))}{more}"
