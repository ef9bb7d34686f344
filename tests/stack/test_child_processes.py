"""A runner under Ray gets SIGKILL while it has an MCP server and a command-line agent."""

import json
import sys

import psutil
import pytest

from rollstream.episodes.journal.entries import Chunk
from tests.compat.background import background
from tests.stack.journals import journals
from tests.support import mcp_server
from tests.support.command import read_jsonl, rollstream, write_config, write_jsonl
from tests.support.command_agents import PRELUDE
from tests.support.processes import alive

WORKFLOW = """
import pathlib, sys

async def flow(task, ctx):
    await ctx.tools["add"](n=2)
    await ctx.tools["search"]()
    await ctx.tools["act"](do="spawn")
    result = await ctx.run_agent([sys.executable, "-S", "agent.py"], cwd=pathlib.Path(__file__).parent, check=False)
    return result.experiences(float(await ctx.tools["add"](n=3)), metrics={"status": result.returncode})
"""
AGENT = """
first = ask("One")
wait_for_file("finish")
ask("One", first, "Two")
sys.exit(7)
"""
ENGINE = """
import pathlib
import numpy as np
from rollstream.engines.sim import SimEngine
from rollstream.wire.tokens import Tokens

class Counting(SimEngine):
    async def generate(self, request, on_chunk=None):
        with pathlib.Path(__file__).with_name("generated").open("a") as file:
            file.write("x")
        return Tokens(np.array([*b"hi", 3], np.int32), np.full(3, -1, np.float32), "stop", [(0, 3, 0)])
"""


@pytest.mark.system
def test_a_killed_runner_leaves_no_server_and_no_agent_and_its_episode_goes_on(tmp_path, monkeypatch):
    for name, source in {"flow.py": WORKFLOW, "agent.py": PRELUDE + AGENT, "engine.py": ENGINE}.items():
        (tmp_path / name).write_text(source)
    write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "Go."}])
    server = {"command": sys.executable, "args": ["-S", mcp_server.__file__, "${SERVER_LOG}"], "record": "reads"}
    monkeypatch.setenv("SERVER_LOG", str(tmp_path / "calls"))
    settings = {"tasks": "tasks.jsonl", "workflow": "flow.py:flow", "engine": {"kind": "engine.py:Counting"}}
    config = write_config(tmp_path, mcp_servers={"test": server}, scheduler={"retries": 0}, **settings)

    with background("run", config, log=tmp_path / "log") as run:
        run.until(lambda: any(isinstance(entry, Chunk) for entries in journals(config) for entry in entries))
        processes = json.loads(rollstream("status", config, "--json").stdout)["processes"]
        runner = psutil.Process(next(process["pid"] for process in processes if process["role"] == "runner"))
        children = runner.children(recursive=True)
        assert len(children) == 7  # The server, its daemon and the agent, and two guards for each command.
        runner.kill()
        run.until(lambda: not alive(children))
        (tmp_path / "finish").touch()
        assert run.process.wait(120) == 0, run.output()

    rollstream("export", config, tmp_path / "out.jsonl")
    (row,) = read_jsonl(tmp_path / "out.jsonl")
    assert row["reward"] == 5 and (tmp_path / "generated").read_text() == "xx"
    assert json.loads(row["metrics"]) == {"refused_calls": 0, "status": 7, "tokens_resumed:sum": 3}
    calls = [line.split()[1] for line in (tmp_path / "calls").read_text().splitlines() if "start" not in line]
    assert calls == ["add", "search", "act", "add", "act", "add"]
