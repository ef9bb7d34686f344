"""SIGTERM to a runner, to `run` or to `join` makes running episodes durable, so that they resume after the kill."""

import json
import shutil
import signal

import psutil
import pytest

from tests.compat import namespace
from tests.compat.background import background
from tests.stack.journals import journals, replies
from tests.support.command import read_jsonl, rollstream, write_config, write_jsonl
from tests.support.missing import missing
from tests.support.processes import alive

pytestmark = pytest.mark.system

SAMPLES, TURNS, TOKENS = 2, 3, 8

# The runner's periodic saves are turned off, so that only the signal can have saved an episode.
WORKFLOW = f"""
import asyncio, math, os, pathlib
from rollstream.runners import runner

assert runner.SAVE_AFTER
runner.SAVE_AFTER = math.inf

async def solve(task, ctx):
    folder = pathlib.Path(task.data["folder"])
    chat = ctx.chat(task.messages)
    for _ in range({TURNS}):
        await chat.generate()
        chat.add("user", "go on")
    (folder / f"waiting-{{os.getpid()}}-{{ctx.sample}}").touch()
    while not (folder / "finish").exists():
        await asyncio.sleep(0.02)
    await chat.generate()
    return chat.experience(reward=0)
"""


def waiting_config(folder, **settings):
    """Write the config of one task whose samples wait, after some turns, for the file `finish`."""
    write_jsonl(folder / "tasks.jsonl", [{"id": "only", "prompt": "begin", "folder": str(folder)}])
    (folder / "flow.py").write_text(WORKFLOW)
    tasks, sampling = {"path": "tasks.jsonl", "n": SAMPLES}, {"max_tokens": TOKENS}
    return write_config(folder, dir="run", tasks=tasks, workflow="flow.py:solve", sampling=sampling, **settings)


def waiting_runner(command, config):
    """Return the runner's process once its samples wait, with nothing of them saved."""
    command.until(lambda: len(list(config.parent.glob("waiting-*"))) == SAMPLES)
    assert not journals(config)
    return psutil.Process(int(next(config.parent.glob("waiting-*")).name.split("-")[1]))


def is_saved(config):
    return [len(replies(entries)) for entries in journals(config)] == [TURNS] * SAMPLES


def assert_resumed(config):
    rollstream("export", config, out := config.parent / "out.jsonl")
    rows = read_jsonl(out)
    assert [sum(row["action_mask"]) for row in rows] == [(TURNS + 1) * TOKENS] * SAMPLES
    assert [json.loads(row["metrics"]).get("tokens_resumed:sum") for row in rows] == [TURNS * TOKENS] * SAMPLES


def test_a_runner_that_is_killed_soon_after_sigterm(tmp_path, ray_address):
    config = waiting_config(tmp_path, ray=ray_address)
    with background("run", config, log=tmp_path / "log") as run:
        runner = waiting_runner(run, config)
        runner.terminate()
        run.until(lambda: is_saved(config))
        runner.kill()
        (tmp_path / "finish").touch()
        assert run.process.wait(120) == 0
    assert_resumed(config)


def test_a_run_whose_drain_runs_out(tmp_path, ray_address):
    config = waiting_config(tmp_path, ray=ray_address, runners={"count": 1, "drain_timeout": 2})
    with background("run", config, log=tmp_path / "log") as run:
        runner = waiting_runner(run, config)
        run.process.terminate()
        assert run.process.wait(120) == 128 + signal.SIGTERM
        assert not alive([runner])
    (tmp_path / "finish").touch()
    rollstream("run", config)
    assert_resumed(config)


def test_a_node_that_has_joined(tmp_path):
    if not namespace.is_available() or not shutil.which("nsenter"):
        missing("`join` is tested only in a private network, which needs `unshare`, `nsenter` and `ip`")
    config = waiting_config(tmp_path, runners={"count": 1, "resources": {"sandbox": 1}})
    up = ["up", config, "--listen", "--host", namespace.ADDRESS]
    join = ["join", config, "--host", namespace.ADDRESS, "--resource", "sandbox=1"]
    with background(*up, log=tmp_path / "up.log", wrapper=namespace.wrapper()) as stack:
        stack.until((tmp_path / "run/address.json").exists)
        beside = ["nsenter", "--user", "--net", "--preserve-credentials", f"--target={stack.process.pid}"]
        with background(*join, log=tmp_path / "log", wrapper=beside) as node:
            runner = waiting_runner(node, config)
            node.process.terminate()
            assert node.process.wait(120) == 0
            assert not alive([runner])
        assert is_saved(config)
