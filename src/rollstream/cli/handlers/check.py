"""Implements `rollstream check`: runs the checks, and prints them for a person or as JSON."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import msgspec

from rollstream.check.findings import Finding
from rollstream.check.full import check
from rollstream.cli import exits
from rollstream.cli.display.findings import print_findings
from rollstream.cli.display.notes import show_notes
from rollstream.config import Config, load_config
from rollstream.errors import InputError

_JSON_KEYS = {"error": "errors", "warning": "warnings", "not_checked": "not_checked", "ok": "passed"}


def main(path: Path, overrides: Sequence[str], *, as_json: bool, engine: bool = False) -> int:
    """Run the command, and return its exit status."""
    show_notes()
    with _stdout_to_stderr():
        findings = _findings(path, overrides, engine)
    sound = all(finding.status != "error" for finding in findings)
    if as_json:
        lists = {key: [f for f in findings if f.status == status] for status, key in _JSON_KEYS.items()}
        print(json.dumps({"sound": sound} | msgspec.to_builtins(lists)))
    else:
        print_findings(findings)
    return exits.DONE if sound else exits.FAILED


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep out of the JSON what the user's code prints, and what its C libraries and child processes do."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _findings(path: Path, overrides: Sequence[str], engine: bool) -> list[Finding]:
    """Return the findings on a config. An invalid one is not sound, but a missing one is bad usage."""
    try:
        config = load_config(path, overrides)
    except InputError as error:
        if not path.is_file():
            raise
        return [Finding("error", "setup", "setup", str(error))]
    findings = asyncio.run(check(config))
    return [*findings, *asyncio.run(_engine_findings(config))] if engine else findings


async def _engine_findings(config: Config) -> list[Finding]:
    """Check the engine, with its progress on standard error. A signal ends the check only once it has cleaned up."""
    from rollstream.engine_check.comparison import check_real_engine

    progress, handler = logging.getLogger("rollstream.engine_check"), logging.StreamHandler()
    progress.setLevel(logging.INFO)
    progress.addHandler(handler)
    task = asyncio.create_task(check_real_engine(config))
    received: list[int] = []

    def interrupt(number: int) -> None:
        if not received:
            task.cancel()
        received.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    try:
        return await task
    except asyncio.CancelledError:
        # An ordinary exit would first wait for the forward pass on its thread, which may take minutes.
        signal.signal(received[0], signal.SIG_DFL)
        signal.raise_signal(received[0])
        raise
    finally:
        progress.removeHandler(handler)
