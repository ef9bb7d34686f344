"""Real engines match a forward pass after each kind of publication, and after a replacement has caught up.

By default a few cases run, which between them have each engine, dtype and model. ROLLSTREAM_TEST_ALL=1 runs them all,
and `-s` prints the largest errors.
"""

import copy
import itertools
import os
import signal
from unittest import mock

import numpy as np
import pytest

import rollstream as rs
from tests.support.command import write_config
from tests.support.started import EVERY_CASE
from tests.support.waiting import eventually

# The reference is always computed in float32, so in bfloat16 the engine's own rounding is in the error.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25}
PROMPTS = ["what is 2 + 2?", "a prompt that is long enough to be kept in a prefix cache. " * 5]


def cases(*usual):
    marks = {"transformers": pytest.mark.slow, "vllm": pytest.mark.vllm}
    chosen = itertools.product(marks, TOLERANCE, ("dense", "tied", "moe")) if EVERY_CASE else usual
    return pytest.mark.parametrize(
        ("kind", "dtype", "architecture"), [pytest.param(*case, marks=marks[case[0]]) for case in chosen]
    )


class Trainer:
    """Changes a model and publishes it, and holds what the run then delivers to that model and to the one before."""

    def __init__(self, folder, kind, dtype, architecture, weights):
        from tests.support.tiny import load_tiny_model, save_tiny_model, with_lora

        save_tiny_model(folder, architecture=architecture, dtype=dtype)
        self.model = with_lora(load_tiny_model(folder)) if weights == "adapter" else load_tiny_model(folder)
        self.settings = {
            "engine": {"kind": kind, "model": str(folder), "args": {"dtype": dtype}},
            "sampling": {"max_tokens": 16, "ignore_eos": True},
            "training": {"weights": weights},
        }
        self._name, self._dtype, self._step = f"{kind} {dtype} {architecture}", dtype, 0

    def connect(self, run):
        self.run, self._groups = run, run.reader().groups(timeout=400)

    async def publish(self, kind, **how):
        import torch

        from tests.support.tiny import perturb

        self._before, self._step = copy.deepcopy(self.model), self._step + 1
        perturb(self.model, self._step, *((0.05, 0.2) if kind == "delta" else ()))
        if kind != "adapter":
            self.model.to(getattr(torch, self._dtype)).float()
        assert (await self.run.publish_weights(self.model, step=self._step, timeout=400, **how)).kind == kind

    async def assert_served(self, label):
        await self.run.submit([rs.Task(prompt=prompt, n=4) for prompt in PROMPTS])
        experiences = [each for _ in PROMPTS for each in (await anext(self._groups)).experiences]
        assert {int(version) for each in experiences for version in each.versions} == {self._step}
        error, stale = largest_error(self.model, experiences), largest_error(self._before, experiences)
        print(f"\n{self._name}, {label}: {error:.1e}, and {stale:.2f} against the version before")
        assert error < TOLERANCE[self._dtype] < stale / 2

    async def go_through_a_chain_of_deltas(self, kill, **how):
        for kind in ("full", "delta", "delta"):
            await self.publish(kind, **how)
            await self.assert_served(kind)
        await kill()
        await self.assert_served("replaced")
        await self.publish("delta", **how)
        await self.assert_served("replaced, then delta")

        async def restarts():
            return (await self.run.status())["engines"]["restarts"]

        # The count reaches the status with the scheduler's next heartbeat.
        assert await eventually(restarts) == 1


def largest_error(model, experiences):
    from tests.support.tiny import forward_logprobs

    gaps = [each.logprobs - forward_logprobs(model, each.tokens, each.prompt_length) for each in experiences]
    return float(np.abs(np.concatenate(gaps)).max())


@pytest.fixture
def train(kind, dtype, architecture, rig, tmp_path):
    """Return a function that starts a run on this event loop, and returns its trainer and a way to kill its engine."""

    async def start(weights):
        trainer = Trainer(tmp_path / "model", kind, dtype, architecture, weights)
        # The engine imports its packages in this process, which may keep its heartbeat waiting.
        started = await rig(**trainer.settings, runners={"count": 1}, scheduler={"heartbeat": 120})
        trainer.connect(started.run)
        return trainer, lambda: started.live("engine")[0].kill()

    with mock.patch.dict(os.environ):  # vLLM sets variables that other tests' processes should not inherit.
        yield start


@cases(("transformers", "float32", "tied"), ("transformers", "bfloat16", "moe"))
async def test_full_weights_and_deltas_also_after_a_kill_in_the_middle_of_a_chain(train):
    trainer, kill = await train("delta")
    await trainer.go_through_a_chain_of_deltas(kill)


@cases(("transformers", "bfloat16", "dense"), ("vllm", "bfloat16", "moe"))
async def test_adapters(train, kind, architecture):
    trainer, kill = await train("adapter")
    for _ in range(2):
        await trainer.publish("adapter")
        await trainer.assert_served("adapter")
    if kind == "transformers" or (EVERY_CASE and architecture == "tied"):
        await kill()
        await trainer.assert_served("replaced, adapter")


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        pytest.param("transformers", "tied", marks=pytest.mark.system),
        pytest.param("vllm", "moe", marks=pytest.mark.vllm),
    ],
)
async def test_deltas_through_ray_when_the_engines_process_is_killed(tmp_path, kind, architecture):
    trainer = Trainer(tmp_path / "model", kind, "bfloat16", architecture, "delta")
    async with rs.start_async(write_config(tmp_path, dir="run", **trainer.settings)) as run:

        async def kill():
            (pid,) = [each["pid"] for each in (await run.status())["processes"] if each["role"] == "engine"]
            os.kill(pid, signal.SIGKILL)

        trainer.connect(run)
        await trainer.go_through_a_chain_of_deltas(kill, transport="ray")
