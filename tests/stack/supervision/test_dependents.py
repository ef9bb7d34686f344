"""A service's exit is held against it only if the service that it needs is known to be well."""

import os
import signal

import pytest

from rollstream.errors import RollstreamError
from rollstream.stack.embedded import server_command
from rollstream.stack.liveness import limits
from rollstream.stack.supervision.supervisor import Service, Supervisor
from tests.support.waiting import until


def test_an_exit_while_the_needed_service_is_frozen_is_no_crash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("d")
    server = server_command(folder / "data", folder / "s", durable=False)
    needed = Service("redis", server, os.environ, liveness=limits.of_process(4, folder / "s"))
    script = f"until rm {folder}/fail; do sleep 0.02; done; exit 1"
    dependent = Service("user", ["/bin/sh", "-c", script], os.environ, needs=needed, max_crashes=1)
    with Supervisor(folder) as supervisor:
        supervisor.add(needed)
        supervisor.add(dependent)
        until(lambda: dependent.process and needed.watchdog.started)
        first = dependent.process
        needed.process.send_signal(signal.SIGSTOP)
        (folder / "fail").touch()
        until(lambda: supervisor.failure or dependent.judged_at)
        needed.process.kill()
        until(lambda: supervisor.failure or (needed.restarts and dependent.process not in (None, first)))
        supervisor.check()

        (folder / "fail").touch()
        until(lambda: supervisor.failure)
        with pytest.raises(RollstreamError, match="user keeps failing"):
            supervisor.check()
