"""The example agents, run from their own configs with `sim` in place of the model."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rollstream.config import load_config
from tests.support.command import in_background, read_jsonl, rollstream
from tests.support.rig import Rig
from tests.support.scripted import assert_exact, script
from tests.support.waiting import eventually, until

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
async def example(make_config):
    rigs, own = [], make_config()

    async def run(name):
        overrides = [
            "engine.kind=sim",
            "sampling.max_tokens=200",
            f"redis={own.redis}",
            f"dir={own.dir}",
            f"name={own.name}",
        ]
        rigs.append(await Rig(load_config(EXAMPLES / name / "run.yaml", overrides)).start())

        async def both():
            return len(groups := await rigs[0].delivered()) == 2 and groups

        return {group.task_id: group.experiences for group in await eventually(both)}

    yield run
    for rig in rigs:
        await rig.stop()


async def test_the_calculator_agent(example, monkeypatch):
    def reply_to(prompt):
        if "<tool_response>" in prompt:
            return prompt.partition("<tool_response>")[2].partition("<")[0]
        arguments = {"expression": "37 * (40 + 3)" if "melons" in prompt else "open('rope')"}
        return f"<tool_call>{json.dumps({'name': 'calculate', 'arguments': arguments})}</tool_call>"

    served = script(monkeypatch, reply_to)
    groups = await example("calculator")
    assert [(one.response, one.reward) for one in groups["crates"]] == [("1591", 1)] * 2
    assert groups["rope"][0].response == "Error: ValueError: cannot work out open('rope')"
    assert_exact(groups["crates"] + groups["rope"], served)


async def test_the_custom_workflow_is_under_fifteen_lines(example, monkeypatch):
    script(monkeypatch, lambda prompt: "34" if "Try again" in prompt else "1591")
    groups = await example("self_check")
    assert (groups["crates"][0].reward, groups["rope"][0].reward) == (1, 0.5)
    assert len((EXAMPLES / "self_check" / "workflow.py").read_text().splitlines()) < 15


@pytest.mark.slow
def test_rejection_sampling_gives_no_full_reward_to_a_right_answer_that_was_cut_off():
    engine = f"engine={{kind: sim, args: {{replies: ['{'4 ' * 100}']}}}}"
    shown = rollstream("debug", EXAMPLES / "rejection_sampling" / "run.yaml", engine, "tasks.n=1").stdout
    assert "reward 0.0, length" in shown and "math = 1" in shown


@pytest.mark.slow
def test_the_outside_agent_with_the_gateway_killed_before_it_starts(ray_address, tmp_path):
    folder, config = tmp_path / "run", EXAMPLES / "outside_agent" / "run.yaml"
    overrides = [f"dir={folder}", f"ray={ray_address}", "runners.count=1", "gateway.port=0"]
    overrides += ["engine.kind=sim", "engine.args.replies=['1591']"]
    stack = in_background("up", config, *overrides, log=tmp_path / "up.log")

    def gateways():
        processes = json.loads(rollstream("status", config, *overrides, "--json").stdout)["processes"]
        return [process["pid"] for process in processes if process["role"] == "gateway"]

    try:
        until((folder / "explorer_server_url.txt").exists)
        url = (folder / "explorer_server_url.txt").read_text().strip()
        os.kill(until(gateways)[0], signal.SIGKILL)
        subprocess.run([sys.executable, config.parent / "agent.py", url], check=True, timeout=300)
    finally:
        stack.send_signal(signal.SIGINT)
        stack.wait(120)
    rollstream("export", config, tmp_path / "out.jsonl", *overrides)
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert sorted((row["task_id"], row["reward"]) for row in rows) == [("crates", 1)] * 2 + [("rope", 0)] * 2
    assert all(sum(row["action_mask"]) == 2 * len("1591.") for row in rows)
