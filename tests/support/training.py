"""A trainer with no model, on a `Rig`: it reads steps, publishes weights that have no files, and keeps its states."""

import shutil
from contextlib import aclosing

from rollstream.stack.fork import fork
from rollstream.store import Store
from rollstream.store.recovery.resume import resume
from tests.support.command import write_jsonl


def write_rows(path, numbers, ids=True, **columns):
    """Write a task file whose prompts are `question N`. Each column is a function of N."""
    rows = [({"id": f"q{n}"} if ids else {}) | {"prompt": f"question {n}"} for n in numbers]
    return write_jsonl(
        path, [row | {k: f(n) for k, f in columns.items()} for n, row in zip(numbers, rows, strict=True)]
    )


def questions(steps):
    """Return the N of each group of these steps, in order."""
    return [int(group.task.messages[-1]["content"].split()[-1]) for step in steps for group in step.groups]


class Trainer:
    def __init__(self, run, rank=0, world_size=1):
        self.run, self.reader = run, run.reader("trainer", rank, world_size)
        self.states = {0: None}

    async def restore(self, state, **options):
        await self.reader.load_state_dict(state, **options)
        await self.run.publish_weights(None, step=state["step"] if state else 0, timeout=120)
        return self

    async def train(self, until=None):
        """Train up to step `until` or the end of the data, and return the steps."""
        steps = []
        async with aclosing(self.reader.steps(timeout=120)) as source:
            async for step in source:
                steps.append(step)
                await self.run.publish_weights(None, step=step.number, timeout=120)
                await step.ack()
                self.states[step.number] = await self.reader.state_dict()
                if step.number == until:
                    break
        return steps


async def forked(rig, make_config, parent, step, delete_parent=False, **settings):
    """Fork the run of the rig `parent`, and start the child on a rig of its own."""
    name = f"{parent.config.name}-{step}"
    settings |= {"name": name, "dir": parent.config.dir.with_name(name)}
    made = await fork(parent.config, config := make_config(**settings), step)
    if delete_parent:
        for service in list(parent.services):
            await parent.kill_service(service)
        shutil.rmtree(parent.config.dir)
    # A stack does this before it starts any service.
    await resume(store := Store(config.redis, config.name), config, owns_folder=True)
    await store.close()
    child = await rig(**settings)
    child.made = made
    return child
