"""Logs stay under their caps, whoever writes them and however."""

import os
import subprocess
import sys

import pytest

from rollstream.stack.ray import sessions
from rollstream.stack.stack import open_stack
from rollstream.stack.supervision.log_files import LogFiles
from rollstream.stack.supervision.supervisor import Service
from rollstream.util.rotation import rotate
from tests.support.command import rollstream, write_config, write_jsonl
from tests.support.waiting import eventually

CAP = 64 << 10

NOISY = """
import asyncio, os

async def solve(task, ctx):
    os.write(1, b"x" * 1_000_000 + b"\\n")
    chat = ctx.chat(task.messages)
    await chat.generate()
    while os.fstat(1).st_size > 1 << 20:
        await asyncio.sleep(0.01)
    return chat.experience()
"""


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_a_writer_goes_on_through_rotations_and_the_last_lines_are_kept(mode, tmp_path):
    logs = LogFiles(tmp_path)
    logs.path("a").parent.mkdir()
    with logs.path("a").open(mode, buffering=0) as writer:
        for turn in range(3):
            writer.write(b"x" * 10 * CAP + b"\nthe cause %d\n" % turn)
            assert logs.rotate(["a"], CAP) and not logs.rotate(["a"], CAP)
            assert logs.tail("a").endswith(f"x | the cause {turn}")
        writer.write(b"and after\n")
    assert logs.tail("a").endswith("and after") and on_disk(tmp_path) <= 2 * CAP


def test_a_log_is_emptied_though_no_backup_can_be_written(tmp_path):
    (tmp_path / "a.log").write_bytes(b"x" * 2 * CAP)
    (tmp_path / "a.log.1").mkdir()
    assert rotate(tmp_path / "a.log", CAP) and not (tmp_path / "a.log").read_bytes()


async def test_a_stack_rotates_what_a_services_child_writes(make_config):
    config = make_config(logs={"max_bytes": CAP})
    command = ["/bin/sh", "-c", "head -c 5000000 /dev/zero; echo done; sleep 300"]
    async with open_stack(config) as stack:
        (users := config.dir / "logs/trainer.log").parent.mkdir(exist_ok=True)
        users.write_bytes(b"x" * 2 * CAP)
        stack.supervisor.add(Service("noisy", command, os.environ))
        await eventually(lambda: stack.supervisor.log_tail("noisy").endswith("done"))
        await eventually(lambda: (config.dir / "logs/noisy.log").stat().st_size <= CAP, 30)
    assert on_disk(config.dir / "logs") < 2_000_000 and users.stat().st_size == 2 * CAP


def test_rays_logs_of_ended_processes_go_first_and_open_ones_are_only_emptied(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_FILES", 6)
    for start in (1, 2, 3):
        (logs := tmp_path / f"ray/session_{start}/logs").mkdir(parents=True)
    (tmp_path / "ray/session_latest").symlink_to(logs.parent)
    sessions.remove_old_sessions(tmp_path)
    assert sorted(os.listdir(tmp_path / "ray")) == ["session_3", "session_latest"]

    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    names = [f"worker-a-{os.getpid()}.out", *(f"worker-{i}-{ended.pid}.out" for i in range(20)), "raylet.out"]
    for age, name in enumerate(names):
        (logs / name).write_bytes(b"x" * CAP)
        os.utime(logs / name, (age, age))
    sessions.trim_ray_logs(tmp_path, CAP)
    assert sorted(os.listdir(logs)) == sorted([names[0], *names[-4:]]) and on_disk(logs) == 4 * CAP
    assert not (logs / names[0]).read_bytes()


@pytest.mark.system
def test_a_workflow_that_prints_a_megabyte_a_sample_leaves_small_logs(tmp_path, ray_address):
    write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"question {i}"} for i in range(100)])
    (tmp_path / "flow.py").write_text(NOISY)
    settings = {"tasks": {"path": "tasks.jsonl", "n": 2}, "workflow": "flow.py:solve", "logs": {"max_bytes": "1MiB"}}
    config = write_config(tmp_path, dir="run", ray=ray_address, scheduler={"timeout": 60, "retries": 0}, **settings)
    assert "100 delivered" in rollstream("run", config).stdout
    assert (tmp_path / "run/logs/runner-0.log.1").exists() and on_disk(tmp_path / "run/logs") < 5 << 20
