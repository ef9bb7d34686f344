"""A task that a tiny model can learn only by reading its prompt: answer with digits, or with letters."""

import json
from pathlib import Path

import pytest

import rollstream as rs
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples" / "grpo"
WANTED = {"1111": "0123456789", "aaaa": "abcdefghij"}
REWARD = """
def reward(response, task):
    return sum(character in task.reference for character in response) / 4
"""


def toy_tasks(count, n=8):
    prompts = list(WANTED) * count
    return [rs.Task(id=f"q{i}", prompt=prompts[i], reference=WANTED[prompts[i]], n=n) for i in range(count)]


def unrewarded(count, n=8):
    """Return tasks on which every sample gets 0, so that `zero_variance` filters them."""
    return [rs.Task(id=f"q{i}", prompt="1111", reference="", n=n) for i in range(count)]


@pytest.fixture
def toy(make_config, tiny_model, tmp_path):
    """Return a function that writes the config of a toy run on the tiny model, and returns its path and settings."""
    (tmp_path / "toy.py").write_text(REWARD)

    def write(**given):
        settings = {
            "engine": {"kind": "transformers", "model": str(tiny_model)} | given.pop("engine", {}),
            "sampling": {"max_tokens": 4, "ignore_eos": True} | given.pop("sampling", {}),
            "runners": {"count": 1, "slots": 128},
            "reward": "toy.py:reward",
        } | given
        (path := tmp_path / "run.yaml").write_text(
            json.dumps(make_config(**settings).model_dump(mode="json", exclude_unset=True))
        )
        return path, settings

    return write


@pytest.fixture
def toy_rig(toy, rig):
    """Return a function that starts a toy run on a rig.

    It waits for the engines, since transformers cannot load models in two threads at once.
    """

    async def start(limit=120, **given):
        path, settings = toy(**given)
        started = await rig(**settings)
        count = started.config.engine.count
        scheduler = started.scheduler
        await eventually(lambda: scheduler.leader and len(scheduler.leader.dispatcher.engines) == count, limit)
        started.path = path
        return started

    return start
