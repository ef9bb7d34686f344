"""The throwaway run in which the engine is checked. It shares no folder, Redis or Ray with the user's run."""

import asyncio
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

from rollstream.check.task_sets import read_start, sources_of
from rollstream.client.run import AsyncRun
from rollstream.cluster.address import resolve
from rollstream.config import Config
from rollstream.config.read import load_section
from rollstream.config.training import TrainingConfig
from rollstream.errors import InputError, RollstreamError
from rollstream.stack.folder import in_use
from rollstream.stack.stack import Stack, running
from rollstream.util.logs import printable, redact
from rollstream.wire import Experience, Task
from rollstream.wire.media import Media
from rollstream.wire.messages import images_in

log = logging.getLogger(__name__)

_REPLY_TOKENS = 48
_LOG_LINES = 30
_TASKS_SEARCHED = 200
"""How many tasks at the start of each set are searched for an image."""
# The prompts are the same in every round, and one is long, so that a prefix that stays cached through an update shows.
_PROMPTS = (
    "A train leaves at 9:40 and travels 210 km at 84 km an hour. It then waits for 25 minutes, and returns at 70 km an "
    "hour with two stops of 5 minutes each. A second train leaves an hour after the first, and takes a third longer. "
    "When is each of them back? Explain every step, and then check the result in another way.",
    "Write a short story about a lighthouse.",
    "Write a Python function that merges two sorted lists.",
)


class ScratchRun:
    """A run with one engine, in which each round of samples is a step."""

    def __init__(self, stack: Stack, temperature: float, image: Media | None) -> None:
        self.stack, self._temperature, self._image = stack, temperature, image
        self.client = AsyncRun(stack.store, stack.config.dir, resolve(stack.config))
        self._steps = self.client.reader().steps()
        self.step = 0
        """The number of the last step that was sampled."""

    async def sample(self) -> list[Experience]:
        """Sample replies at temperature 1 and at the user's. Colocated engines are asleep when this returns."""
        limit = self.stack.config.engine.max_length
        contents: list[Any] = [prompt[: limit and limit // 3] for prompt in _PROMPTS]
        if self._image:
            contents.append([{"type": "image", "image": self._image}, {"type": "text", "text": "Describe this."}])
        tasks = [
            Task(messages=[{"role": "user", "content": content}], sampling={"temperature": temperature})
            for content in contents
            for temperature in (1.0, self._temperature or 1.0)
        ]
        async for outcome in (await self.client.submit(tasks, f"round-{self.step}")).outcomes():
            if outcome.outcome != "delivered":
                raise RollstreamError(outcome.reason or outcome.outcome)
        step = await anext(self._steps)
        await step.ack()
        self.step = step.number
        return [each for group in sorted(step.groups, key=lambda group: group.task_id) for each in group.experiences]


@asynccontextmanager
async def scratch_run(config: Config) -> AsyncIterator[ScratchRun]:
    """Start the config's engine in a run of its own, and remove every trace of that run on exit."""
    image = await asyncio.to_thread(_first_image, config)
    with _folder_beside(config.dir) as folder:
        try:
            async with running(_scratch_config(config, folder)) as stack:
                yield ScratchRun(stack, config.sampling.temperature, image)
        except RollstreamError:
            _show_engine_log(folder)
            raise


def _first_image(config: Config) -> Media | None:
    """Return an image from the config's tasks, if those at the start of a set have one."""
    for source, kind in sources_of(config):
        with suppress(InputError):  # The check of the tasks reports a set that cannot be read.
            for task in read_start(config, source, kind, _TASKS_SEARCHED).tasks:
                for image in images_in(task.messages):
                    return image
    return None


def _scratch_config(config: Config, folder: Path) -> Config:
    kept = config.model_dump(include={"cluster", "engine", "scheduler"}, exclude_unset=True)
    training = config.training or TrainingConfig()
    # Sleep would take a server from its other users.
    kept["engine"] |= {"count": 1, "colocate": config.engine.colocate and config.engine.kind != "openai"}
    own = {
        "name": "engine-check",
        "base": config.base,
        "dir": folder,
        "runners": {"count": 1},
        "sampling": {"max_tokens": _REPLY_TOKENS, "ignore_eos": True},
        "training": {"max_staleness": 0, "transport": training.transport, "weights": training.weights},
    }
    return load_section(Config, kept | own, (), "config", config.base)


@contextmanager
def _folder_beside(run_folder: Path) -> Iterator[Path]:
    """Yield a folder on the run's disk, since /tmp is often too small for weights.

    Its name is the same each time, so that what a killed check has left is removed by the next.
    """
    parent = next(parent for parent in run_folder.parents if parent.is_dir())
    digest = hashlib.sha256(os.fsencode(f"{os.getuid()} {run_folder}")).hexdigest()[:8]
    folder = Path(parent if os.access(parent, os.W_OK) else tempfile.gettempdir(), f".rollstream-check-{digest}")
    if in_use(folder):
        raise InputError(f"another `rollstream check --engine` of this run is under way, in {folder}")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield folder
    finally:
        if not in_use(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _show_engine_log(folder: Path) -> None:
    """Log the end of the engine's output, whose file is about to be removed."""
    for path in folder.glob("logs/engine-*.log"):
        with suppress(OSError):
            if lines := path.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]:
                log.warning("The engine's log ends with:\n%s", "\n".join(printable(redact(line)) for line in lines))
