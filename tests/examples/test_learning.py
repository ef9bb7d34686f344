"""A tiny model with random weights learns from the example trainer, through real Redis, Ray and engines."""

import asyncio
import json
import os
import runpy
import signal
import subprocess
import sys
from statistics import mean

import numpy as np
import pytest

import rollstream as rs
from tests.support.toy import EXAMPLES, toy_tasks
from tests.support.waiting import until

pytestmark = pytest.mark.slow

STEPS, GROUPS = 40, 4
TRAINER = [sys.executable, EXAMPLES / "train.py"]
RATE = "--lr=3e-3"


def submit(run, steps=STEPS):
    run.submit(toy_tasks(steps * GROUPS), "toy")
    run.end_of_data()


def assert_learned(rewards):
    """Assert that the reward rose from the level of guessing, which gets 10 characters of 48."""
    assert len(rewards) == STEPS
    assert rewards[0] < 0.35
    assert mean(rewards[-5:]) > 0.8


def assert_each_task_once(reports, steps):
    trained = [task for report in reports for task in report["tasks"]]
    assert sorted(trained) == sorted(f"toy/q{index}" for index in range(steps * GROUPS))


def test_on_policy_it_learns_and_a_trainer_killed_between_checkpoints_trains_on_each_task_once(toy, ray_address):
    path, _ = toy(ray=ray_address, training={"groups_per_step": GROUPS, "max_staleness": 0})
    command = [*TRAINER, path, RATE, "--save-every=15"]
    with rs.start(path) as run:
        submit(run)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
            first = [json.loads(trainer.stdout.readline()) for _ in range(18)]
            trainer.kill()
        second = [json.loads(line) for line in subprocess.check_output(command, timeout=550).splitlines()]
    assert second[0]["step"] == 16
    assert [report["tasks"] for report in second[:3]] == [report["tasks"] for report in first[15:]]
    survivors = first[:15] + second
    assert_each_task_once(survivors, STEPS)
    assert_learned([report["reward"] for report in survivors])
    assert {report["staleness"] for report in survivors} == {0}
    assert not any(report["mismatch/warning"] for report in first + second)
    assert all(report["mismatch/on_policy_abs_max"] < 1e-3 for report in first[1:])
    assert not any(report["mismatch/on_policy_tokens"] for report in second[:3])  # These steps are replayed.


def test_it_learns_from_stale_groups_with_weights_sent_through_ray(toy, ray_address, capsys):
    path, _ = toy(ray=ray_address, training={"groups_per_step": GROUPS, "max_staleness": 2, "transport": "ray"})
    with rs.start(path) as run:
        submit(run)
        runpy.run_path(EXAMPLES / "train.py")["main"]([str(path), RATE])
    reports = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert_learned([report["reward"] for report in reports])
    assert max(report["staleness"] for report in reports) in (1, 2)
    assert max(report["mismatch/abs_mean"] for report in reports) > 0.1
    assert not any(report["mismatch/warning"] for report in reports)
    assert not (run.config.dir / "weights").exists()


def test_it_does_not_learn_until_weights_are_published_and_each_transport_brings_them_whole(
    toy, ray_address, tmp_path, capsys, monkeypatch
):
    from transformers import AutoModelForCausalLM

    from tests.support.tiny import forward_logprobs, save_tiny_model

    def assert_sampled_by(folder, version):
        """Check new samples against a checkpoint. The prompt never changes, so a stale prefix cache would show."""
        run.submit([rs.Task(prompt="a long prompt, " * 20, n=4, reference="", sampling={"temperature": 0.6})])
        model = AutoModelForCausalLM.from_pretrained(folder)
        for experience in next(groups).experiences:
            assert set(experience.versions) == {version}
            expected = forward_logprobs(model, experience.tokens, experience.prompt_length, 0.6)
            np.testing.assert_allclose(experience.logprobs, expected, atol=1e-3)

    path, settings = toy(ray=ray_address, training={"groups_per_step": GROUPS})
    with rs.start(path) as run:
        submit(run)
        with monkeypatch.context() as patch:
            patch.setattr(type(run), "publish_weights", lambda *_, **__: None)
            runpy.run_path(EXAMPLES / "train.py")["main"]([str(path), RATE])
        rewards = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
        assert len(rewards) == STEPS and mean(rewards[-10:]) < 0.3

        reader = run.reader("checker")
        assert len(list(reader.groups())) == STEPS * GROUPS
        groups = (next(reader.groups(timeout=120)) for _ in range(4))
        assert_sampled_by(settings["engine"]["model"], 0)
        run.publish_weights(save_tiny_model(tmp_path / "one", seed=1), step=STEPS)
        assert_sampled_by(tmp_path / "one", 1)

        # These weights are published by a process that then exits, to an engine that is then replaced.
        publish = "rs.connect(sys.argv[1]).publish_weights(sys.argv[2], step=40, transport='ray')"
        publish = f"import rollstream as rs, sys; {publish}"
        subprocess.run([sys.executable, "-c", publish, path, save_tiny_model(tmp_path / "two", seed=2)], check=True)
        assert_sampled_by(tmp_path / "two", 2)
        until(lambda: not list((run.config.dir / "weights").iterdir()))
        (engine,) = (process for process in run.status()["processes"] if process["role"] == "engine")
        os.kill(engine["pid"], signal.SIGKILL)
        assert_sampled_by(tmp_path / "two", 2)


async def test_two_fsdp_ranks_train_from_one_run_and_one_rank_resumes(toy_rig, tmp_path):
    import torch
    from safetensors.torch import load_file

    async def train(*options, **environment):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""} | environment
        command = [*TRAINER, path, RATE, "--max-tokens=300", *options]
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, env=environment)
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0
        return [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]

    rig = await toy_rig(training={"groups_per_step": 3, "max_staleness": 1})
    path = rig.path
    await rig.run.submit(toy_tasks(STEPS * GROUPS), "toy")
    await rig.run.end_of_data()
    options = ["--steps=5", f"--rendezvous=file://{tmp_path}/rendezvous"]
    ranks = await asyncio.gather(*(train(*options, RANK=str(rank), WORLD_SIZE="2") for rank in range(2)))
    assert [[len(report["tasks"]) for report in reports] for reports in ranks] == [[2] * 5, [1] * 5]

    saved = torch.load(rig.config.dir / "trainer.pt", weights_only=True)["model"]
    (file,) = rig.config.dir.glob("weights/step-5-*/*.safetensors")
    published = load_file(file)
    assert len(published) == len(saved) - 1 and all(torch.equal(saved[name], published[name]) for name in published)

    assert await train("--steps=5") == []
    alone = await train()
    assert alone[0]["step"] == 6
    assert_each_task_once(ranks[0] + ranks[1] + alone, STEPS)
    assert mean(report["reward"] for report in alone[-6:]) > 0.8
