"""Ends a container whose service has frozen, since Docker restarts one that exits but not one that is unhealthy.

A health check that has failed runs `python -m rollstream.stack.liveness.container CONFIG`. It watches the service until
that is healthy, answers or has frozen. Docker starts each check anew, so a freeze of the service spares later ones.
"""

import os
import signal
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from rollstream.config import load_config
from rollstream.errors import RollstreamError
from rollstream.stack import health
from rollstream.stack.liveness import limits, probe
from rollstream.stack.liveness.watchdog import Liveness, ProcessWatchdog
from rollstream.stack.supervision import processes

_INITS = ("docker-init", "tini")
_POLL_INTERVAL = 0.1
_MIN_WATCH = 30.0
"""Seconds for which a service that answers is watched, so that not every check pays for starting Python."""


def _liveness(config_path: str, service: psutil.Process) -> Liveness:
    socket = Path(os.environ[probe.VARIABLE])
    try:
        role = "pipeline" if "pipeline" in service.cmdline() else "other"
        liveness = limits.of_service(load_config(config_path), role, socket)
    except RollstreamError:  # Ray's containers run without a config.
        liveness = limits.of_process(limits.DEFAULT_HEARTBEAT, socket)
    # The service may run behind a shell.
    return replace(liveness, parts=(*limits.RAY_PARTS, "rollstream"))


def _last_healthy() -> float:
    with suppress(FileNotFoundError):
        return os.stat(os.environ[health.VARIABLE]).st_mtime
    return 0


def main(config_path: str) -> str | None:
    """Watch the container's service. Return None if it has become healthy, and otherwise what is wrong with it."""
    init = psutil.Process(1)
    if init.name() not in _INITS or not {probe.VARIABLE, health.VARIABLE} <= os.environ.keys():
        return f"this is for a container with `init: true`, {probe.VARIABLE} and {health.VARIABLE}"
    service, last_healthy = min(init.children(), key=lambda child: child.pid), _last_healthy()
    # The file outlives a restart of the container.
    started = last_healthy > service.create_time() + health.INTERVAL
    with closing(ProcessWatchdog(service.pid, _liveness(config_path, service), started=started)) as watchdog:
        deadline = time.monotonic() + _MIN_WATCH
        while not (watchdog.frozen and watchdog.silence):
            if _last_healthy() != last_healthy:
                return None
            if time.monotonic() > deadline and not watchdog.silent_for:
                return "the service is not frozen: it is starting, or waiting for Redis or Ray"
            time.sleep(_POLL_INTERVAL)
            watchdog.poll()
    verdict = f"the service is frozen and is restarted: {watchdog.silence.cause}"
    with suppress(OSError):
        Path("/proc/1/fd/2").write_text(f"{verdict}\n")
    init.send_signal(signal.SIGCONT)  # The container ends only if its init can run.
    watchdog.ask_for_stacks()
    processes.kill([service])
    return verdict


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
