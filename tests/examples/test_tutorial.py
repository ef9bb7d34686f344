"""The files and commands of docs/tutorial.md on a tiny model, with the fork killed once on its way."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import rollstream as rs
from tests.support.command import read_jsonl, rollstream
from tests.support.toy import EXAMPLES

pytestmark = pytest.mark.system

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
STEPS, GROUPS, FORKED_AT = 8, 4, 4


def code_blocks(language, replacements):
    text = TUTORIAL.read_text("utf-8")
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def shell(commands, folder, kill_after=None):
    """Return the lines that the commands print. After `kill_after` lines, kill them and their stack."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(
        ["bash", "-ec", commands],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            lines = list(islice(process.stdout, kill_after))
            assert kill_after or process.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return lines


def train(commands, folder, kill_after=None):
    return [json.loads(line) for line in shell(commands, folder, kill_after)]


def evaluated_steps(lines):
    return [int(step) for step in re.findall(r"at step (\d+)", "".join(lines))]


def tasks_of(reports):
    return sorted(task.rpartition("/")[2] for report in reports for task in report["tasks"])


def test_it_trains_evaluates_and_forks_and_the_fork_survives_a_kill(tiny_model, ray_address, tmp_path):
    replacements = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": str(tiny_model),
        "--lr 1e-5": "--lr 3e-3",
        "name: bigger\n": f"name: bigger\nray: {ray_address}\n",
    }
    set_up, check, train_parent, evaluate_parent, fork, train_child, evaluate_child = code_blocks("sh", replacements)
    (tmp_path / "examples").symlink_to(EXAMPLES.parent)
    folder = Path(shell(f"{set_up}pwd", tmp_path)[-1].strip())
    for file in code_blocks("(?:python|yaml)", replacements):
        (folder / file.split()[1]).write_text(file)  # Its first line is a comment that names it.
    assert "Sound: 0 errors" in shell(check, folder)[-1]
    tasks = sorted(row["id"] for row in read_jsonl(folder / "train.jsonl"))

    first = train(train_parent, folder)
    assert tasks_of(first) == tasks
    assert evaluated_steps(shell(evaluate_parent, folder)) == [FORKED_AT, STEPS]
    assert {row["step"] for row in read_jsonl(folder / "evals.jsonl")} == {0, FORKED_AT, STEPS}

    _name, _size, *said = shell(fork, folder)
    assert said and "".join(said) in TUTORIAL.read_text("utf-8")

    # The fork needs nothing of its parent's folder but the checkpoint.
    parent, checkpoint = folder / "runs" / "bigger", f"trainer-{FORKED_AT}.pt"
    moved = parent.rename(folder / "moved")
    parent.mkdir()
    (moved / checkpoint).rename(parent / checkpoint)
    before = train(train_child, folder, kill_after=2)
    after = train(train_child, folder)
    assert [(report["step"], report["replayed"]) for report in before] == [(5, False), (6, False)]
    assert [report["step"] for report in after] == list(range(FORKED_AT + 1, STEPS + 1))
    assert tasks_of(first[:FORKED_AT] + after) == tasks
    assert before[0]["mismatch/on_policy_abs_max"] < 1e-3  # The engines had the checkpoint's weights.
    assert evaluated_steps(shell(evaluate_child, folder)) == [FORKED_AT, STEPS]

    child = folder / "n4.yaml"
    for config, overrides, later_n in ((child, [], 4), (folder / "run.yaml", ["dir=moved"], 8)):
        rollstream("verify", config, *overrides)
        rollstream("export", config, tmp_path / f"{later_n}.jsonl", *overrides)
        steps = [row["step"] for row in read_jsonl(tmp_path / f"{later_n}.jsonl")]
        expected = [GROUPS * (8 if step <= FORKED_AT else later_n) for step in range(1, STEPS + 1)]
        assert [steps.count(step) for step in range(1, STEPS + 1)] == expected

    # The weights of the last step are still there, so a fork from it generates with them and needs no trainer.
    rollstream("fork", child, longer := folder / "longer.yaml", "--step", STEPS, "tasks.epochs=2")
    weights = torch.load(folder / "runs" / "n4" / "trainer.pt", weights_only=True)["model"]
    shutil.rmtree(folder / "runs" / "n4")
    with rs.start(longer) as run:
        step = next(run.reader().steps(timeout=120))
    (model := AutoModelForCausalLM.from_pretrained(tiny_model)).load_state_dict(weights)
    batch = step.to_torch()
    logprobs = runpy.run_path(EXAMPLES / "train.py")["action_logprobs"](model, batch)
    assert step.number == STEPS + 1 and (logprobs - batch["logprobs"][batch["action_mask"]]).abs().max() < 1e-3
