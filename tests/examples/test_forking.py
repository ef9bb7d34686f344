"""A tiny model is trained to step 10 and forked at 5, through the command, real stacks and the example trainer."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

import rollstream as rs
from tests.support.command import in_background, read_jsonl, rollstream, write_jsonl
from tests.support.toy import EXAMPLES, toy_tasks

pytestmark = pytest.mark.system

STEPS, GROUPS, FORKED_AT = 12, 2, 5


@contextmanager
def up(config):
    stack = in_background("up", config, log=config.with_suffix(".log"))
    try:
        yield stack
    finally:
        stack.terminate()
        stack.wait(120)


def trainer(config, *options):
    command = [sys.executable, EXAMPLES / "train.py", config, "--lr=3e-3", "--save-every=5", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def train(config, *options):
    """Run the trainer to its end, and return its reports."""
    with trainer(config, *options) as process:
        reports = [json.loads(line) for line in process.stdout]
    assert process.returncode == 0
    return reports


def train_and_kill(config, stack, steps, *options):
    """Kill the trainer and its whole stack once it has made this many steps, and return their reports."""
    with trainer(config, *options) as process:
        reports = [json.loads(process.stdout.readline()) for _ in range(steps)]
        process.kill()
        os.killpg(stack.pid, signal.SIGKILL)
    return reports


def tasks_of(reports):
    return sorted(task.rpartition("/")[2] for report in reports for task in report["tasks"])


def test_a_fork_with_another_n_has_its_own_steps_and_both_runs_survive_a_kill(toy, ray_address, tmp_path):
    rows = [{"id": task.id, "prompt": task.prompt, "answer": task.reference} for task in toy_tasks(STEPS * GROUPS)]
    tasks = {"path": write_jsonl(tmp_path / "toy.jsonl", rows), "n": 8, "selector": "shuffle"}
    training = {"groups_per_step": GROUPS, "max_staleness": 1}
    parent, _ = toy(ray=ray_address, redis="embedded", tasks=tasks, training=training)
    child, start = tmp_path / "child.yaml", f"--start-from={tmp_path / 'checkpoint.pt'}"

    with up(parent) as stack:
        first = train_and_kill(parent, stack, 10)
    with up(parent):
        rest = train(parent)
        said = rollstream("fork", parent, child, "--step", FORKED_AT, "tasks.n=4").stdout
    assert "10 of 24 tasks used in epoch 1" in said and "until the trainer publishes those of step 5" in said
    theirs = first[: rest[0]["step"] - 1] + rest
    assert tasks_of(theirs) == sorted(row["id"] for row in rows)

    (tmp_path / "run" / f"trainer-{FORKED_AT}.pt").rename(tmp_path / "checkpoint.pt")
    (tmp_path / "run").rename(tmp_path / "moved")
    with up(child) as stack:
        before = train_and_kill(child, stack, 2, start)
    with up(child):
        after = train(child, start)
    assert [report["step"] for report in before] == [6, 7] and not any(report["replayed"] for report in before)
    assert [report["step"] for report in after] == list(range(6, STEPS + 1))
    assert tasks_of(first[:FORKED_AT] + after) == sorted(row["id"] for row in rows)
    assert before[0]["mismatch/on_policy_abs_max"] < 1e-3  # The engines had the checkpoint's weights.

    for config, overrides, later_n in ((child, [], 4), (parent, ["dir=moved"], 8)):
        rollstream("verify", config, *overrides)
        rollstream("export", config, tmp_path / f"{later_n}.jsonl", *overrides)
        steps = [row["step"] for row in read_jsonl(tmp_path / f"{later_n}.jsonl")]
        expected = [GROUPS * (8 if step <= FORKED_AT else later_n) for step in range(1, STEPS + 1)]
        assert [steps.count(step) for step in range(1, STEPS + 1)] == expected

    # The weights of the last step are still there, so a fork from it generates with them and needs no trainer.
    rollstream("fork", child, longer := tmp_path / "longer.yaml", "--step", STEPS, "tasks.epochs=2")
    weights = torch.load(tmp_path / "child" / "trainer.pt", weights_only=True)["model"]
    shutil.rmtree(tmp_path / "child")
    with rs.start(longer) as run:
        step = next(run.reader().steps(timeout=120))
    (model := AutoModelForCausalLM.from_pretrained(run.config.engine.model)).load_state_dict(weights)
    batch = step.to_torch()
    logprobs = runpy.run_path(EXAMPLES / "train.py")["action_logprobs"](model, batch)
    assert step.number == STEPS + 1 and (logprobs - batch["logprobs"][batch["action_mask"]]).abs().max() < 1e-3
