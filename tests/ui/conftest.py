"""The fixtures that serve a run's dashboard, and that start a run for it to show."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from rollstream.stack.follow import follow
from rollstream.ui.server import serving
from rollstream.ui.view import View
from rollstream.util.aio import cancel
from tests.support.command import write_jsonl
from tests.support.training import Trainer, forked, write_rows
from tests.support.waiting import eventually

_WORKFLOW = """
async def solve(task, ctx):
    chat = ctx.chat(task.messages)
    await chat.generate()
    experience = chat.experience()
    version = int(experience.versions.max())
    if "by_version" in task.data:
        experience.reward = float(ctx.sample < task.data["by_version"][version])
    else:
        experience.reward = task.data.get("level", 0) + version / 10 + ctx.sample / 100
    experience.metrics["politeness"] = 2.0 * version
    return experience
"""


@pytest.fixture
async def dashboard(rig):
    """Yield a function that serves a started rig's dashboard on a free port, and returns its URL."""
    async with AsyncExitStack() as exits:

        async def serve(started, config=None, **options):
            view = View(config or started.config)
            following = asyncio.create_task(follow(view._config, view.watch, view.set_unavailable))
            exits.push_async_callback(cancel, following)
            position = (await started.store.log.head()).position
            await eventually(lambda: view._run and view._index.position >= position)
            return await exits.enter_async_context(serving(view, "127.0.0.1", 0, **options))

        yield serve


@pytest.fixture
def trained(rig, tmp_path):
    """Return a function that trains a run of two sets for three epochs, and returns it with each step's metrics.

    Its eval `rising` scores 0.1, 0.2, ... at steps 0, 1, ... and 0.2 at step 6, which is the last. `flat` scores 0.5.
    """
    (tmp_path / "levels.py").write_text(_WORKFLOW)

    def source(name, rows, **settings):
        return {"path": write_jsonl(tmp_path / f"{name}.jsonl", rows)} | settings

    async def train(**settings):
        sets = {"easy": 1, "hard": 0}
        rising = [[passes + spread for passes in (1, 2, 3, 4, 5, 6, 2)] for spread in (-1, 1)]
        started = await rig(
            tasks=[
                source(name, [{"prompt": f"{name} {row}", "level": level} for row in range(4)], n=2, epochs=3)
                for name, level in sets.items()
            ],
            eval={
                "every": 1,
                "tasks": [
                    source("rising", [{"prompt": "held", "by_version": passes} for passes in rising], n=10),
                    source("flat", [{"prompt": "held", "by_version": [1] * 7}] * 2, n=2),
                ],
            },
            training={"groups_per_step": 4, "max_staleness": 0},
            workflow="levels.py:solve",
            **settings,
        )
        metrics = {}
        async for step in started.run.reader().steps(timeout=120):
            metrics[step.number] = step.metrics
            await started.run.publish_weights(None, step=step.number, timeout=120)
            await step.ack()
        await started.run.evaluations(wait=True)
        return started, metrics

    return train


@pytest.fixture
async def parent_and_fork(rig, make_config, tmp_path):
    """Return a parent with rewards of 0, and its fork with rewards of 1, each at step 6.

    The fork is after step 2, and was made when the parent was at step 4.
    """
    (tmp_path / "constant.py").write_text("zero = lambda response, task: 0.0\none = lambda response, task: 1.0\n")
    rows = write_rows(tmp_path / "rows.jsonl", range(12))
    settings = {
        "tasks": {"path": rows, "batch_size": 2},
        "eval": {"tasks": {"path": rows, "name": "held", "limit": 2}, "every_steps": 1, "at_end": False},
        "training": {"groups_per_step": 2, "max_staleness": 0},
    }
    parent = await rig(reward="constant.py:zero", **settings)
    await (trainer := Trainer(parent.run)).train(4)
    await parent.run.evaluations(wait=True)
    child = await forked(rig, make_config, parent, 2, reward="constant.py:one", **settings)
    await (await Trainer(child.run).restore(trainer.states[2])).train()
    await child.run.evaluations(wait=True)
    await trainer.train()
    await parent.history.flush(timeout=60)
    return parent, child
