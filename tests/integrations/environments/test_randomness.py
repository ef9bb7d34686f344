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


async def test_reset_does_not_repeat_the_constructors_numbers(play):
    source = """
        import random

        class Env:
            def __init__(self):
                self.goal = random.random()

            def reset(self):
                return f"{self.goal} {random.random()}"

            def step(self, action):
                return "", 0, True, {}
    """
    (group,) = await play(source, [Task(id="0", n=2)])
    ((goal, start),) = {tuple(one.messages[0]["content"].split()) for one in group}
    assert goal != start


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


def test_functions_that_were_imported_or_kept_before_the_first_episode_are_covered(tmp_path):
    """Loading the code alone replaces nothing, since a trainer's process does that in `rs.start`."""
    for name in ("user.py", "other.py"):
        (tmp_path / name).write_text("import random\ndef make(draw=random.random):\n    return draw()\n")
    program = """
from pathlib import Path
from random import random, seed, Random
from numpy.random import rand, RandomState
from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.config import load_config
from rollstream.runners.executor import Executor
from rollstream.runners.runner import Runner
from rollstream.util.loading import load
from rollstream.util.private_random import PrivateRandom
seed(1)
config = load_config({"name": "a", "engine": {"kind": "sim"}, "workflow": "env", "environment": "other.py:make"})
Executor(config)
assert type(random).__name__ == "builtin_function_or_method"
Runner(ActorId(ReplicaId.runner(0), 1), config.model_copy(update={"redis": "redis://127.0.0.1"}), None)
make = load("environment", "user.py:make", {}, Path())
with PrivateRandom(2).active():
    assert (random(), rand()) == (Random(2).random(), RandomState(2).rand())
with PrivateRandom(3).active():
    assert make() == Random(3).random()
assert random() == Random(1).random()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120, cwd=tmp_path)
