"""A `rollstream` command that runs beside a test, and is ended with all that it started."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.support.command import COMMAND
from tests.support.processes import alive
from tests.support.waiting import until


class Background:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def output(self):
        return self._log.read_text()

    def until(self, condition):
        """Wait for a condition, and fail at once with the command's output if that ends first."""

        def met():
            assert self.process.poll() is None, f"exit {self.process.returncode}\n{self.output()}"
            return condition()

        return until(met)

    def kill(self):
        """SIGKILL to every process. All are stopped first, so that none reacts to the death of another."""
        if self.process.poll() is not None:
            return
        leader = psutil.Process(self.process.pid)
        leader.suspend()
        family = [leader, *leader.children(recursive=True)]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    end(member)
        self.process.wait()
        until(lambda: not alive(family))


@contextmanager
def background(*words, log, environment=None, wrapper=()):
    """Leaving sends SIGINT, as Ctrl-C does, so that a stack takes its actors off the shared Ray cluster."""
    command = [*wrapper, *COMMAND, *map(str, words)]
    with open(log, "wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (environment or {}))
    started = Background(process, log)
    try:
        yield started
    finally:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        started.kill()
