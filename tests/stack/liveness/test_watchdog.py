"""The supervisor replaces real processes that have frozen, and leaves alone those that are only slow."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import psutil
import pytest
import redis

from rollstream.stack.embedded import server_command
from rollstream.stack.liveness import activity
from rollstream.stack.liveness.watchdog import Liveness
from rollstream.stack.supervision.supervisor import Service, Supervisor
from tests.support.waiting import until

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what threads are doing")]

LIMIT = 0.6

# It answers probes until the file `go` appears, and then calls the function that its argument names, on its event loop.
PROGRAM = """
import asyncio, os, pathlib, signal, subprocess, sys, threading, time
from rollstream.stack.liveness.service import answering

folder = pathlib.Path(sys.argv[1])
released = (folder / "release").exists

def stop():
    os.kill(os.getpid(), signal.SIGSTOP)

def deadlock():
    (lock := threading.Lock()).acquire()
    lock.acquire()

def spin():
    while not released():
        pass

def spin_with_the_gil():
    sum(range(10**15))

def sleep():
    while not released():
        time.sleep(0.05)

def wait_for_the_disk():
    # The kernel keeps a parent in state D, as it does one that awaits a disk, until its child has opened the pipe.
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, folder / "pipe", os.O_RDONLY, 0)])

def starve():
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rival = subprocess.Popen(["/bin/sh", "-c", "while :; do :; done"])
    os.sched_setscheduler(rival.pid, os.SCHED_OTHER, os.sched_param(0))
    spin()
    rival.kill()

def load():
    held = []
    while not released():
        held.append(b"x" * (2 << 20))
        time.sleep(0.03)

async def main():
    async with answering(folder / "probe", lambda: not (folder / "starting").exists()):
        while not (folder / "go").exists():
            await asyncio.sleep(0.02)
        (folder / "go").unlink()
        globals()[sys.argv[2]]()
        await asyncio.Future()

asyncio.run(main())
"""


def limits(socket, **changes):
    return replace(Liveness(socket, stopped=LIMIT, asleep=LIMIT, computing=LIMIT, starting=600), **changes)


@pytest.fixture
def supervise(tmp_path_factory):
    """`supervise(behaviour)` returns a service that has answered and then begun that behaviour, and its folder."""
    with ExitStack() as exits:

        def start(behaviour, *, set_up=True, **changes):
            folder = tmp_path_factory.mktemp("w")
            os.mkfifo(folder / "pipe")
            if not set_up:
                (folder / "starting").touch()
            command = [sys.executable, "-c", PROGRAM, str(folder), behaviour]
            liveness = limits(folder / "probe", **changes)
            service = Service("gateway", command, os.environ, stop_signal=signal.SIGKILL, liveness=liveness)
            exits.enter_context(Supervisor(folder)).add(service)
            until(lambda: service.watchdog and service.watchdog.answers)
            (folder / "go").touch()
            return service, folder

        yield start


def silent_for(service):
    return watchdog.silent_for if (watchdog := service.watchdog) else 0


def outlasts_the_limit(service):
    """Wait until a service has been silent for three times the limit, and return whether it was left alone."""
    until(lambda: service.restarts or silent_for(service) > 3 * LIMIT)
    return not service.restarts


def recovers(service):
    until(lambda: service.restarts or not silent_for(service))
    return not service.restarts


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("stop", "stopped by a signal"),
        ("deadlock", "it is blocked"),
        pytest.param("spin_with_the_gil", "computing", marks=pytest.mark.system),
    ],
)
def test_a_frozen_process_is_replaced_and_its_log_shows_where_it_was_stuck(supervise, caplog, behaviour, cause):
    service, folder = supervise(behaviour)
    until(lambda: service.restarts and not service.trouble())
    assert cause in caplog.text and service.watchdog.started
    assert behaviour == "stop" or f"in {behaviour}" in (folder / "logs/gateway.log").read_text()


def test_a_process_that_waits_for_the_disk_is_left_alone(supervise):
    service, folder = supervise("wait_for_the_disk")
    assert outlasts_the_limit(service) and "waiting for the disk" in service.trouble()
    (folder / "pipe").write_text("")
    assert recovers(service)


@pytest.mark.system
@pytest.mark.parametrize(
    ("behaviour", "settings"),
    [
        ("starve", {}),
        ("load", {}),
        ("sleep", {"set_up": False}),
        ("sleep", {"asleep": 600}),
        ("spin", {"computing": 600}),
    ],
    ids=["starved of CPU", "reading a large input", "starting", "allowed to block", "allowed to compute"],
)
def test_a_slow_process_is_left_alone(supervise, behaviour, settings):
    service, folder = supervise(behaviour, **settings)
    assert outlasts_the_limit(service)
    for process in psutil.Process(service.process.pid).children():
        process.kill()
    (folder / "release").touch()
    assert recovers(service)


@pytest.mark.system
def test_a_process_that_never_starts_is_replaced(supervise):
    service, _ = supervise("deadlock", set_up=False, starting=5)
    until(lambda: service.restarts)


@pytest.mark.system
def test_where_threads_cannot_be_seen_only_a_stopped_process_is_replaced(supervise, monkeypatch, tmp_path):
    monkeypatch.setattr(activity, "PROC", tmp_path)
    service, _ = supervise("deadlock")
    assert outlasts_the_limit(service) and "does not show why" in service.trouble()
    service.process.send_signal(signal.SIGSTOP)
    until(lambda: service.restarts)


SUPERVISOR = """
import os, pathlib, sys, time
from rollstream.stack.liveness.watchdog import Liveness
from rollstream.stack.supervision.supervisor import Service, Supervisor

folder = pathlib.Path(sys.argv[1])
service = Service("redis", sys.argv[2:], os.environ, liveness=Liveness(folder / "s", 2, 2, 2, 600))
with Supervisor(folder) as supervisor:
    supervisor.add(service)
    for _ in sys.stdin:
        before = service.watchdog.answers if service.watchdog else 0
        while not service.restarts and not (service.watchdog and service.watchdog.answers > before + 1):
            time.sleep(0.02)
        print(service.restarts, flush=True)
"""


@pytest.mark.system
def test_a_suspended_machine_is_not_a_freeze(tmp_path_factory):
    folder = tmp_path_factory.mktemp("w")
    command = [sys.executable, "-c", SUPERVISOR, folder, *server_command(folder / "data", folder / "s")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as supervisor:

        def restarts():
            supervisor.stdin.write("\n")
            return int(supervisor.stdout.readline())

        assert restarts() == 0
        machine = [psutil.Process(supervisor.pid), *psutil.Process(supervisor.pid).children()]
        for process in machine:
            process.suspend()
        # The supervisor wakes first, and so sees a stopped service and a clock that has jumped past the limit.
        for process, seconds in zip(machine, (4, 0.3), strict=True):
            threading.Event().wait(seconds)
            with suppress(psutil.NoSuchProcess):
                process.resume()
        assert restarts() == 0


@contextmanager
def supervised_redis(folder, *options):
    """Run a server that has a password, as under `--listen`."""
    command = [*server_command(folder / "data", folder / "s"), "--requirepass", "secret", *options]
    client = redis.Redis(unix_socket_path=str(folder / "s"), password="secret", protocol=2)
    with Supervisor(folder) as supervisor, client:
        liveness = limits(folder / "s", password="secret")
        service = Service("redis", command, os.environ, stop_signal=signal.SIGKILL, liveness=liveness)
        supervisor.add(service)
        until(lambda: service.watchdog and service.watchdog.started)
        yield service, client


@pytest.mark.system
@pytest.mark.parametrize("command", ["DEBUG SLEEP 600", "EVAL 'while true do end' 0"])
def test_a_blocked_redis_is_replaced_with_its_data(tmp_path_factory, command):
    options = ["--enable-debug-command", "yes", "--busy-reply-threshold", "50"]
    with supervised_redis(tmp_path_factory.mktemp("w"), *options) as (service, client):
        client.set("kept", 1)
        connection = client.connection_pool.make_connection()
        connection.send_packed_command([f"{command}\r\n".encode()])
        until(lambda: service.restarts and not service.trouble())
        connection.disconnect()
        assert client.get("kept") == b"1"


@pytest.mark.system
def test_a_redis_that_loads_a_long_log_is_left_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("w")
    with supervised_redis(folder) as (_, client), client.pipeline(transaction=False) as pipeline:
        for index in range(20_000):
            pipeline.set(str(index), index)
        pipeline.execute()
    with supervised_redis(folder, "--key-load-delay", "150") as (service, client):

        def loaded():
            with suppress(redis.ConnectionError):
                return client.dbsize()

        assert until(lambda: service.restarts or loaded()) == 20_000
