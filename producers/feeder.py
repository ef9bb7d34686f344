"""Feeds the config's task sets to the run, keeping only a window of them in Redis.

Batches have fixed ids and submitting is safe to repeat, so a feeder that was killed just starts from its checkpoint.
"""

from collections.abc import Iterator
from itertools import islice

from rollstream.config import Config
from rollstream.config.tasks import TaskSetConfig
from rollstream.errors import InputError
from rollstream.producers.files import read_tasks
from rollstream.store import Store
from rollstream.store.checkpoints import Checkpoint
from rollstream.wire import Task


def batches(taskset: TaskSetConfig) -> Iterator[list[Task]]:
    tasks = read_tasks(taskset)
    while batch := list(islice(tasks, taskset.batch_size)):
        yield batch


def check_tasks(config: Config) -> None:
    """Raise for what is wrong with the task files, before anything starts."""
    for taskset in config.tasks:
        if not sum(1 for _ in read_tasks(taskset)):
            raise InputError(f"{taskset.path} has no tasks")


async def run_feeder(config: Config, store: Store) -> None:
    checkpoint = Checkpoint(store.link, config.dir, "explorer")
    done = (await checkpoint.load() or {}).get("latest_iteration", 0)
    window = max(4 * config.runners.count * config.runners.slots, 1024)
    iteration, states = 0, [{"current_index": 0} for _ in config.tasks]
    for state, taskset in zip(states, config.tasks, strict=True):
        for batch in batches(taskset):
            iteration += 1
            state["current_index"] += len(batch)
            if iteration <= done:
                continue
            async for _ in store.log.watch():
                if (await store.ledger()).queued < window:
                    break
            await store.batches.submit(f"train-{iteration}", batch)
            await checkpoint.save({"latest_iteration": iteration, "taskset_states": states})
    await store.batches.end_of_data()
