"""Ends a test process that hangs where pytest-timeout cannot, with the stack of each thread.

pytest-timeout raises once, which an asyncio task may swallow, and stops its timer when a test fails, before the
teardown. Under xdist such a hang also withholds the report of every failure.
"""

import faulthandler
import os

import pytest

GRACE = 180
"""The seconds that a teardown may take, and that a test may go on after its timeout."""
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # While a test runs, descriptor 2 is captured.


def _exit_after(seconds, config):
    if not config.getoption("usepdb"):
        faulthandler.dump_traceback_later(seconds, exit=True, file=config.stash[_STDERR])


def pytest_timeout_set_timer(item, settings):
    _exit_after(settings.timeout + GRACE, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    _exit_after(GRACE, item.config)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
