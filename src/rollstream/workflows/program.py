"""The config's workflows and rewards, loaded: all that it takes to run one sample."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from rollstream.config import Config
from rollstream.errors import InputError, PermanentError
from rollstream.loading import load, suggest
from rollstream.rewards.grader import Graders
from rollstream.wire import Experience, Sampling, Task
from rollstream.workflows.built_in import BUILT_IN
from rollstream.workflows.context import Context

Workflow = Callable[..., Awaitable[Any]]


class Program:
    def __init__(self, config: Config) -> None:
        """Imports the user's code, and raises InputError where that fails."""
        specs = {config.workflow: config.workflow} if isinstance(config.workflow, str) else config.workflow
        if not specs:
            raise InputError("the config lists no workflow")
        self._workflows = {name: _workflow(spec, config) for name, spec in specs.items()}
        self._graders = Graders(config)
        self.sampling = Sampling(**config.sampling.model_dump())

    async def run(self, task: Task, ctx: Context) -> list[Experience]:
        """One sample: its workflow, then its reward."""
        name = next(iter(self._workflows)) if task.workflow is None else task.workflow
        if name not in self._workflows:
            raise PermanentError(f"the config lists no workflow {name!r}: {suggest(name, self._workflows)}")
        grader = self._graders.of(task)
        result = await self._workflows[name](task, ctx, **task.workflow_args)
        experiences = list(result) if isinstance(result, list | tuple) else [result]
        if not experiences or not all(isinstance(experience, Experience) for experience in experiences):
            raise PermanentError(f"workflow {name!r} returned {result!r:.80}, not an experience or a list of them")
        for turn, experience in enumerate(experiences):
            experience.sample, experience.turn, experience.seed = ctx.sample, turn, ctx.seed
            if grader and experience.reward is None:
                await grader.grade(experience, task)
            if experience.messages == [*task.messages, {"role": "assistant", "content": experience.response}]:
                experience.messages = []
        return experiences


def _workflow(spec: str, config: Config) -> Workflow:
    function: Workflow = load("workflow", spec, BUILT_IN, config.base)
    if not inspect.iscoroutinefunction(function):
        raise InputError(f"workflow {spec!r} must be an `async def` of (task, ctx)")
    return function
