"""What a killed stack leaves running is ended by the next one, and nothing else is."""

import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from rollstream.stack.folder import locked
from rollstream.stack.supervision import processes
from rollstream.stack.supervision.supervisor import Service, Supervisor
from tests.support.waiting import eventually, until

# Like Ray's agents, the `sleep` does not die with its parent.
STACK = """
import os, pathlib, sys
from rollstream.stack.supervision.supervisor import Service, Supervisor

with Supervisor(pathlib.Path()) as supervisor:
    supervisor.add(Service("head", ["/bin/sh", "-c", "sleep 300 & echo $$ $! >pids; wait"], os.environ))
    sys.stdin.read()
"""


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a service with its supervisor")
async def test_a_child_that_outlives_its_service_is_ended_by_the_next_start(tmp_path):
    pids, record = tmp_path / "pids", tmp_path / "processes.json"
    with subprocess.Popen([sys.executable, "-c", STACK], cwd=tmp_path, stdin=subprocess.PIPE) as stack:
        await eventually(lambda: pids.exists() and pids.read_text())
        head, agent = (psutil.Process(int(pid)) for pid in pids.read_text().split())
        await eventually(lambda: record.exists() and f"[{agent.pid}," in record.read_text())
        stack.kill()
    try:
        await eventually(lambda: has_ended(head))
        assert not has_ended(agent)
        with Supervisor(tmp_path):
            assert has_ended(agent)
    finally:
        processes.kill([agent])


def test_a_process_that_only_has_a_recorded_id_is_left_alone_though_it_names_the_folder(tmp_path):
    command = ["/bin/sh", "-c", "sleep 300; :", f"{tmp_path}/logs/ray.log"]
    other = processes.spawn(command, os.environ, tmp_path / "log")
    try:
        pid, started = processes.identity(other.pid)
        (tmp_path / "processes.json").write_text(json.dumps({socket.gethostname(): [[pid, started - 60]]}))
        with Supervisor(tmp_path):
            assert other.poll() is None
    finally:
        processes.kill(processes.family(other.pid))
        other.wait()


async def test_the_record_of_release_0_1_ends_no_process_for_naming_the_runs_folder(tmp_path):
    # A trainer that `nohup` has left behind, in a session whose id was once a recorded process's.
    script = f'sh -c "sleep 300; :" {tmp_path}/run.yaml & echo $!'
    with subprocess.Popen(["/bin/sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as shell:
        trainer = psutil.Process(int(shell.stdout.readline()))
    try:
        (tmp_path / "processes.json").write_text(json.dumps({socket.gethostname(): [[shell.pid, 1.0]]}))
        (tmp_path / "owner").write_text(json.dumps({"host": socket.gethostname(), "pid": shell.pid, "token": "old"}))
        async with locked(tmp_path):
            assert not has_ended(trainer) and not (tmp_path / "processes.json").exists()
    finally:
        processes.kill(processes.family(shell.pid))


def test_a_session_that_has_taken_the_id_of_an_exited_service_is_left_alone(tmp_path):
    other = subprocess.Popen(["sleep", "300"], start_new_session=True)
    service = Service("feeder", ["true"], os.environ, finishes=True)
    with subprocess.Popen(service.command) as service.process:
        pass
    service.process.pid = other.pid
    try:
        with Supervisor(tmp_path) as supervisor:
            supervisor.add(service)
            until(lambda: service.done)
        assert other.poll() is None
    finally:
        other.kill()
        other.wait()
