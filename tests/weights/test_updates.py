"""Real engines match a forward pass after each kind of publication, and after a replacement has caught up.

By default a few cases run, which between them have each engine, dtype and kind. ROLLSTREAM_TEST_ALL=1 runs them all,
and `-s` prints the largest errors.
"""

import itertools
import os
import signal

import numpy as np
import pytest

import rollstream as rs
from tests.support.command import write_config
from tests.support.started import EVERY_CASE

# The reference is always computed in float32, so in bfloat16 the engine's own rounding is in the error.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25}
PROMPTS = ["what is 2 + 2?", "a prompt that is long enough to be kept in a prefix cache. " * 5]


def cases(*usual):
    marks = {"vllm": pytest.mark.vllm, "transformers": pytest.mark.system}
    every = itertools.product(marks, TOLERANCE, ("dense", "tied", "moe"))
    chosen = every if EVERY_CASE else usual
    return pytest.mark.parametrize(
        ("kind", "dtype", "architecture"), [pytest.param(*case, marks=marks[case[0]]) for case in chosen]
    )


class Trainer:
    """Changes a model and publishes it, and holds what the run then delivers to that model and to the one before."""

    def __init__(self, run, model, dtype):
        self.run, self.model, self.dtype = run, model, dtype
        self._groups, self._step = run.reader().groups(timeout=400), 0
        self._before = None
        self.errors, self.stale_errors = {}, []

    def publish(self, kind, share=1.0, spread=0.1):
        import copy

        import torch

        from tests.support.tiny import perturb

        self._before, self._step = copy.deepcopy(self.model), self._step + 1
        perturb(self.model, self._step, share, spread)
        if kind != "adapter":
            self.model.to(getattr(torch, self.dtype)).float()
        assert self.run.publish_weights(self.model, step=self._step, timeout=400).kind == kind

    def assert_served(self, label):
        self.run.submit([rs.Task(prompt=prompt, n=4) for prompt in PROMPTS])
        experiences = [each for _ in PROMPTS for each in next(self._groups).experiences]
        assert {int(version) for each in experiences for version in each.versions} == {self._step}
        error, stale = largest_error(self.model, experiences), largest_error(self._before, experiences)
        assert error < TOLERANCE[self.dtype] < stale / 2
        self.errors[label] = max(error, self.errors.get(label, 0))
        self.stale_errors.append(stale)

    def kill_engine(self):
        (pid,) = [each["pid"] for each in self.run.status()["processes"] if each["role"] == "engine"]
        os.kill(pid, signal.SIGKILL)


def largest_error(model, experiences):
    from tests.support.tiny import forward_logprobs

    gaps = [each.logprobs - forward_logprobs(model, each.tokens, each.prompt_length) for each in experiences]
    return float(np.abs(np.concatenate(gaps)).max())


@pytest.fixture
def train(kind, dtype, architecture, ray_address, tmp_path):
    """Return a function that starts a run with this `training.weights`, and returns its `Trainer`."""
    from tests.support.tiny import load_tiny_model, save_tiny_model, with_lora

    folder, trainers = save_tiny_model(tmp_path / "model", architecture=architecture, dtype=dtype), []

    def start(weights):
        settings = {
            "engine": {"kind": kind, "model": str(folder), "args": {"dtype": dtype}},
            "sampling": {"max_tokens": 24, "ignore_eos": True},
            "training": {"weights": weights, "transport": "ray" if dtype == "bfloat16" else "folder"},
        }
        model = with_lora(load_tiny_model(folder)) if weights == "adapter" else load_tiny_model(folder)
        trainers.append(Trainer(rs.start(write_config(tmp_path, dir="run", ray=ray_address, **settings)), model, dtype))
        return trainers[-1]

    yield start
    for trainer in trainers:
        trainer.run.close()
        errors = ", ".join(f"{label} {error:.1e}" for label, error in trainer.errors.items())
        stale = min(trainer.stale_errors, default=np.nan)
        print(f"\n{kind} {dtype} {architecture}: {errors}; against the version before, at least {stale:.2f}")


@cases(("vllm", "bfloat16", "moe"), ("transformers", "float32", "tied"))
def test_full_weights_and_deltas_also_after_a_kill_in_the_middle_of_a_chain(train):
    trainer = train("delta")
    trainer.publish("full")
    trainer.assert_served("full")
    for _ in range(2):
        trainer.publish("delta", share=0.05, spread=0.2)
        trainer.assert_served("delta")
    trainer.kill_engine()
    trainer.assert_served("killed")
    trainer.publish("delta", share=0.05, spread=0.2)
    trainer.assert_served("killed")
    assert trainer.run.status()["engines"]["restarts"] == 1


@cases(("vllm", "bfloat16", "moe"), ("transformers", "bfloat16", "dense"))
def test_adapters(train, kind, architecture):
    trainer = train("adapter")
    for _ in range(2):
        trainer.publish("adapter")
        trainer.assert_served("adapter")
    if kind == "transformers" or (EVERY_CASE and architecture == "tied"):
        trainer.kill_engine()
        trainer.assert_served("killed")
