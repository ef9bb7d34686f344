"""examples/verl under verl's own entry point, with a run that is up in the main environment."""

import json
import os
import runpy
import shutil
import sys
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path
from statistics import mean

import pytest
from tokenizers import Tokenizer

import rollstream as rs
from rollstream.stack.supervision import processes
from tests.support.processes import listening
from tests.support.waiting import until

pytestmark = pytest.mark.verl

EXAMPLE = Path(__file__).parents[3] / "examples" / "verl"
STEPS, ROWS, KILLED_AFTER = 30, 60, 13
VALIDATION = "val-core/characters/acc/mean@1"
ON_A_CPU = """
    trainer.device=cpu ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=2
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa actor_rollout_ref.model.use_remove_padding=false
    actor_rollout_ref.model.enable_gradient_checkpointing=false
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=false
    reward.num_workers=1 data.dataloader_num_workers=0 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""
FOR_THE_TEST = """
    trainer.n_gpus_per_node=2 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16 actor_rollout_ref.actor.optim.lr=2e-3
    actor_rollout_ref.rollout.ignore_eos=true trainer.logger=[file] trainer.rollout_data_dir=trained
"""
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(Path(__file__).parent),
    "VERL_USE_EXTERNAL_MODULES": "cpu_platform",
    "VERL_ENGINE_DEVICE": "cuda",
    "TORCHDYNAMO_DISABLE": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}


class Job:
    """The run and verl, each in a session of its own."""

    def __init__(self, name, model, exits):
        scratch = exits.enter_context(tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp"))
        self._name, python = name, os.environ["ROLLSTREAM_TEST_PYTHON"]
        up = [python, "-m", "rollstream", "up", "run.yaml", f"engine.model={model}", "runners.count=1"]
        self.run = processes.spawn(up, os.environ, Path(f"{name}-run.log"))
        arguments = [*ON_A_CPU.split(), *FOR_THE_TEST.split(), f"actor_rollout_ref.model.path={model}"]
        files = {"VERL_FILE_LOGGER_PATH": f"{name}.jsonl"} | dict.fromkeys(("TMPDIR", "RAY_TMPDIR", "HF_HOME"), scratch)
        self.verl = processes.spawn(["./train.sh", *arguments], os.environ | ENVIRONMENT | files, Path(f"{name}.log"))
        exits.callback(self.stop)

    def logged(self):
        """Return what verl's logger has got, by step."""
        file = Path(f"{self._name}.jsonl")
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return {entry["step"]: entry["data"] for entry in map(json.loads, lines)}

    def wait_for(self, step):
        until(lambda: step in self.logged() or self.verl.poll() is not None or self.run.poll() is not None, 500)
        logs = [Path(f"{self._name}{suffix}.log").read_text()[-6000:] for suffix in ("", "-run")]
        assert step in self.logged(), "\n".join(logs)

    def stop(self):
        processes.kill(processes.family(self.verl.pid))
        self.run.terminate()
        self.run.wait(120)
        self.verl.wait()


@pytest.mark.timeout(1200)
def test_it_learns_and_after_a_kill_of_verl_and_the_run_it_trains_on_each_task_once(tiny_model, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("runs"))
    with chdir(tmp_path / "example"), ExitStack() as exits:
        runpy.run_path("prepare.py")
        first = Job("first", tiny_model, exits)
        first.wait_for(1)
        addresses = listening(processes.family(first.verl.pid))
        assert addresses and all(address.is_loopback for address in addresses)
        first.wait_for(KILLED_AFTER)
        processes.kill([*processes.family(first.verl.pid), *processes.family(first.run.pid)])
        saved = int(Path("runs/checkpoints/latest_checkpointed_iteration.txt").read_text())

        second = Job("second", tiny_model, exits)
        second.wait_for(STEPS)
        assert second.verl.wait(120) == 0
        with rs.connect("run.yaml") as run:
            steps = list(run.reader("test").steps(timeout=60))
        trained = [Path(f"trained/{number}.jsonl").read_text().splitlines() for number in range(1, STEPS + 1)]
        before, after = first.logged(), second.logged()

    # Each of verl's steps had the samples of the run's step, and each epoch of those has every row once.
    assert sorted(after) == list(range(saved, STEPS + 1))
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    for step, lines in zip(steps, trained, strict=True):
        replies = [tokenizer.decode(one.response_ids.tolist(), skip_special_tokens=True) for one in step.experiences]
        assert sorted(json.loads(line)["output"] for line in lines) == sorted(replies)
    rows = [group.task.data["extra_info"]["index"] for step in steps for group in step.groups]
    assert sorted(rows[:ROWS]) == sorted(rows[ROWS:]) == list(range(ROWS))

    survivors = [(before if number <= saved else after)[number] for number in range(1, STEPS + 1)]
    rewards = [metrics["critic/score/mean"] for metrics in survivors]
    assert rewards[0] < 0.35 and mean(rewards[-5:]) > 0.8, rewards
    assert [metrics["rollout/reward"] for metrics in survivors] == pytest.approx(rewards)
    assert before[0][VALIDATION] < after[STEPS][VALIDATION] and after[STEPS][VALIDATION] > 0.8

    # The first step is on-policy, so only bfloat16 parts verl's logprobs from the sampler's. The next are a step old.
    gaps = [metrics["training/rollout_probs_diff_mean"] for metrics in survivors]
    assert gaps[0] < 1e-3 < max(gaps)
    assert max(metrics["training/off_policy/trajectory_staleness_worst/max"] for metrics in survivors) == 1
    assert max(metrics["rollout_corr/rollout_is_max"] for metrics in survivors) > 1.1
