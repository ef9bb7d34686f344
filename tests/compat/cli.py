"""The `rollstream` command run in this process, which saves a second of imports on each of many short calls."""

import io
import json
import logging
import runpy
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock


class Result(NamedTuple):
    status: int
    out: str
    errors: str


def attempt(*words):
    out, errors, status = io.StringIO(), io.StringIO(), 0
    arguments = mock.patch.object(sys, "argv", ["rollstream", *map(str, words)])
    with arguments, _logging_restored(), redirect_stdout(out), redirect_stderr(errors):
        try:
            runpy.run_module("rollstream", run_name="__main__")
        except SystemExit as end:
            status = end.code or 0
    return Result(status, out.getvalue(), errors.getvalue())


def output(*words):
    result = attempt(*words)
    assert result.status == 0, f"rollstream {' '.join(map(str, words))}: exit {result.status}\n{result.errors}"
    return result.out


def json_lines(*words):
    return [json.loads(line) for line in output(*words, "--json").splitlines()]


def status(config, *words):
    return json.loads(output("status", config, *words, "--json"))


def exported(config, *words):
    """The rows that `export` writes as JSON."""
    path = config.with_name("exported.jsonl")
    output("export", config, path, *words)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    return rows


@contextmanager
def _logging_restored():
    """Some commands set up rollstream's loggers, which would hide records from the tests that run later."""

    def loggers():
        return [
            logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith("rollstream")
        ]

    before = {logger: (list(logger.handlers), logger.level, logger.propagate) for logger in loggers()}
    try:
        yield
    finally:
        for logger in loggers():
            logger.handlers[:], level, logger.propagate = before.get(logger, ([], logging.NOTSET, True))
            logger.setLevel(level)
