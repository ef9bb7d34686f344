"""Whole scripts, each in processes of its own, whose trainer starts the run."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

import pytest

from rollstream.stack.folder import in_use
from tests.support.command import read_jsonl, write_config
from tests.support.containers import free_port

pytestmark = pytest.mark.system

EXAMPLE = Path(__file__).parents[3] / "examples" / "trl"
RECORD_KINDS = """
def kinds(value):
    if isinstance(value, dict):
        return {key: kinds(inner) for key, inner in value.items()}
    return [kinds(value[0])] if isinstance(value, list) and value else type(value).__name__

def says_something(score=says_something, **arguments):
    print(__import__("json").dumps([kinds(arguments), sorted(arguments["number"])]), file=open("calls.jsonl", "a"))
    return score(**arguments)

"""
RANKS = """
import json, os, signal, sys
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig
from rollstream.integrations.trl import GRPOTrainer

model, life = sys.argv[1:]

def reward(number, completion_ids, trainer_state, **_):
    with open(f"{life}-{os.environ['RANK']}.jsonl", "a") as file:
        print(json.dumps({"step": trainer_state.global_step, "numbers": number}), file=file)
    return [float(sum(ids) % 7) for ids in completion_ids]

class Kill(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if life == "first" and state.global_step == 11:
            os.kill(os.getpid(), signal.SIGKILL)

dataset = Dataset.from_list([{"prompt": f"{n} + 1 =", "number": n} for n in range(30)])
# A step is three groups, one of which lies across the ranks, and two updates.
args = GRPOConfig(
    "out", num_generations=4, per_device_train_batch_size=6, num_iterations=2, num_train_epochs=1, save_steps=7,
    max_completion_length=4, learning_rate=1e-3, logging_steps=1, use_cpu=True, bf16=False, ddp_backend="gloo",
)
trainer = GRPOTrainer(model, reward, args, dataset, callbacks=[Kill()], run="run.yaml")
trainer.train(resume_from_checkpoint=life != "first")
trainer.save_state()
print(sum(p.double().sum().item() for p in trainer.model.parameters()), file=open(f"sum-{os.environ['RANK']}", "w"))
"""


def launch(folder, *words, **variables):
    with open(folder / "log", "ab") as log:
        command = [sys.executable, *map(str, words)]
        return subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)


def finish(folder, *processes, expect=(0,)):
    try:
        assert all(process.wait(400) in expect for process in processes), (folder / "log").read_text()[-5000:]
    finally:
        for process in processes:
            process.kill()


def logged(folder, name):
    history = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
    return [entry[name] for entry in history if name in entry]


def test_the_example_learns_as_it_does_under_plain_trl_and_its_rewards_get_the_same(tiny_model, tmp_path):
    ours = (EXAMPLE / "train.py").read_text().replace("\nparser = Hf", f"{RECORD_KINDS}parser = Hf")
    plain = ours.replace("rollstream.integrations.trl import", "trl import").replace(', run="run.yaml"', "")
    assert "rollstream" not in plain
    options = ["--output_dir=out", "--max_completion_length=4", "--learning_rate=2e-3", "--max_steps=90"]
    for name, script in {"plain": plain, "ours": ours}.items():
        (folder := tmp_path / name).mkdir()
        for file, text in {"train.py": script, "run.yaml": (EXAMPLE / "run.yaml").read_text()}.items():
            (folder / file).write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)))
        finish(folder, launch(folder, "train.py", "--use_cpu", *options))
        rewards = logged(folder, "rewards/in_alphabet/mean")
        assert mean(rewards[:3]) < 0.45 and mean(rewards[-10:]) > 0.8
    assert read_jsonl(tmp_path / "ours" / "calls.jsonl") == read_jsonl(tmp_path / "plain" / "calls.jsonl")
    assert max(logged(folder, "rollout/staleness")) == 1 and not in_use(folder / "runs" / "trl")


def test_two_processes_are_killed_and_resume_in_the_middle_of_a_step_with_every_task_once(tiny_model, tmp_path):
    write_config(tmp_path, engine={"kind": "transformers"}, training={"max_staleness": 1})
    (tmp_path / "train.py").write_text(RANKS)
    # The rank that is slower to kill itself may first find that the other has gone.
    for life, expect in [("first", (-signal.SIGKILL, 1)), ("second", (0,))]:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        ranks = [launch(tmp_path, "train.py", tiny_model, life, RANK=r, LOCAL_RANK=r, **group) for r in "01"]
        finish(tmp_path, *ranks, expect=expect)

    first, second = (
        [c for r in "01" for c in read_jsonl(tmp_path / f"{life}-{r}.jsonl")] for life in ("first", "second")
    )
    assert max(call["step"] for call in first) == 10 and min(call["step"] for call in second) == 8
    kept = [call for call in first if call["step"] < 7] + second
    assert Counter(number for call in kept for number in call["numbers"]) == dict.fromkeys(range(30), 4)
    assert len(logged(tmp_path, "loss")) == 20 and set(logged(tmp_path, "rollout/groups")) == {3}
    assert (tmp_path / "sum-0").read_text() == (tmp_path / "sum-1").read_text()
