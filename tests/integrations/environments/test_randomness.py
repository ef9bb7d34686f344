"""Environments that reseed the global generators disturb neither each other nor the runner."""

import pickle
import random
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from rollstream.util.private_random import PrivateRandom
from rollstream.wire import Task
from tests.support.scripted import script

EPISODES = 12

# No step ends before all episodes are in theirs, so they interleave for certain, and a lock around steps would hang.
RESEEDING = f"""
import asyncio, random, threading
import numpy as np
from random import random as imported_early

def draw():
    return f"{{random.randint(0, 10**9)}} {{imported_early()}} {{np.random.rand()}}"

class Blocking:
    barrier = threading.Barrier({EPISODES}, timeout=60)

    def reset(self, seed):
        random.seed(seed + 1)
        np.random.seed(seed + 2)
        self.turn = 0
        return draw()

    def step(self, action):
        self.barrier.wait()
        self.turn += 1
        return draw(), 0, self.turn == 3, {{}}

class Async(Blocking):
    barrier = asyncio.Barrier({EPISODES})

    async def step(self, action):
        await self.barrier.wait()
        self.turn += 1
        return draw(), 0, self.turn == 3, {{}}
"""


def alone(seed):
    """Return the observations of an episode that has the generators to itself."""
    ours, numpys = random.Random(seed + 1), np.random.RandomState(seed + 2)
    return [f"{ours.randint(0, 10**9)} {ours.random()} {numpys.rand()}" for _ in range(3)]


@pytest.mark.parametrize(("kind", "isolated"), [("Blocking", True), ("Async", True), ("Blocking", False)])
async def test_interleaved_episodes_equal_the_same_episodes_alone(play, monkeypatch, kind, isolated):
    drawn_by_others = []
    script(monkeypatch, lambda _: drawn_by_others.append(np.random.rand()) or "go")
    if not isolated:
        monkeypatch.setattr(PrivateRandom, "active", lambda _: nullcontext())
    np.random.seed(7)
    tasks = [Task(id=str(seed), n=2, data={"seed": seed}) for seed in range(EPISODES // 2)]
    played = await play(RESEEDING, tasks, use=f"user.py:{kind}")
    np.random.seed()

    seen = [[message["content"] for message in one.messages[::2]] for group in played for one in group]
    assert (seen == [alone(seed) for seed in range(EPISODES // 2) for _ in range(2)]) == isolated
    assert (drawn_by_others == list(np.random.RandomState(7).rand(3 * EPISODES))) == isolated


def test_other_code_keeps_its_state_and_its_functions():
    private, state = PrivateRandom(1), random.getstate()
    with private.active():
        first = random.random(), np.random.ranf()
        random.seed(5)
    assert first == (random.Random(1).random(), np.random.RandomState(1).rand()) and random.getstate() == state
    assert pickle.loads(pickle.dumps(random.choice)) is random.choice
    assert type("Dice", (), {"roll": random.randint})().roll(3, 3) == 3


def test_every_function_of_the_global_generators_is_covered():
    PrivateRandom(0)
    left = {name for module in (random, np.random) for name in module.__all__ if not is_replaced(module, name)}
    assert {name for name in left if name.islower()} <= {"default_rng", "get_bit_generator", "set_bit_generator"}
    with PrivateRandom(1).active():
        assert random.sample(range(99), 5) == random.Random(1).sample(range(99), 5)
        assert np.random.sample() == np.random.RandomState(1).rand()


def is_replaced(module, name):
    return type(getattr(module, name)).__module__ == PrivateRandom.__module__


def test_names_that_were_imported_before_the_first_episode_are_covered():
    program = """
from random import random, seed, Random
from numpy.random import rand, RandomState
from rollstream.util.private_random import PrivateRandom
seed(1)
with PrivateRandom(2).active():
    assert (random(), rand()) == (Random(2).random(), RandomState(2).rand())
assert random() == Random(1).random()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
