"""The config's rewards. Each is a weighted sum of parts, and each part is a function with its own `where`.

A runner applies a reward whose parts are all inline. The pipeline scores whatever the runner leaves unscored.
"""

import logging
from collections.abc import Container, Mapping
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np

from rollstream.config import Config
from rollstream.config.plugin import Plugin
from rollstream.config.rewards import RewardConfig
from rollstream.errors import PermanentError, describe
from rollstream.util import user_code
from rollstream.util.loading import suggest
from rollstream.wire import Experience, Task

log = logging.getLogger(__name__)

BUILT_IN = {
    "math": "rollstream.rewards.answers:math",
    "exact": "rollstream.rewards.answers:exact",
    "format": "rollstream.rewards.form:format",
    "length": "rollstream.rewards.form:length",
    "symbolic": "rollstream.rewards.algebra:symbolic",
    "code": "rollstream.rewards.programs:code",
    "judge": "rollstream.rewards.judging:judge",
}


class RewardPart:
    """One function of a reward, with its weight and its arguments."""

    def __init__(self, config: RewardConfig, run: Config, only_part: bool) -> None:
        self.config, self.name, self._run, self._only_part = config, config.name, run, only_part

    @cached_property
    def plugin(self) -> Plugin:
        """The part's function, loaded on first use so that a process imports only the code that it runs."""
        plugin = Plugin("reward", self.config, BUILT_IN, self._run, inputs=("response", "task"))
        if plugin.takes("models") and self.config.where == "scorer":
            raise plugin.refusal("takes `models`, which scorers cannot reach: set `where: pipeline`")
        return plugin

    async def score(self, experience: Experience, task: Task, models: object = None) -> float:
        """Call the function in this process, under its timeout, and return its weighted value."""
        arguments = self._arguments(experience, task)
        if self.plugin.takes("models"):
            arguments["models"] = models
        score = await self.plugin.call(self.config.timeout, experience.response, task, **arguments)
        return self._weighted_value(score, experience)

    def score_blocking(self, experience: Experience, task: Task) -> float:
        """Call the function on this thread, for a caller that will kill the process if it takes too long."""
        call = partial(self.plugin.function, experience.response, task, **self._arguments(experience, task))
        return self._weighted_value(user_code.call_blocking(call), experience)

    def _arguments(self, experience: Experience, task: Task) -> dict[str, Any]:
        arguments: dict[str, Any] = self.config.args | (
            task.reward_args if self._only_part else task.reward_args.get(self.name, {})
        )
        if self.plugin.takes("experience"):
            arguments["experience"] = experience
        return arguments

    def _weighted_value(self, score: object, experience: Experience) -> float:
        """Check and weight what the function returned. A dict is summed, and each of its entries becomes a metric."""
        if type(score) is not float:
            named: Mapping[Any, Any] = score if isinstance(score, Mapping) else {"": score}
            if not named or not all(isinstance(number, Real | np.bool_) for number in named.values()):
                raise PermanentError(f"it returned {score!r:.80}, not a number or a dict of numbers")
            experience.metrics |= {str(name): float(number) for name, number in named.items() if name != ""}
            score = float(sum(map(float, named.values())))
        if not self._only_part:
            experience.metrics.setdefault(self.name, score)
        return self.config.weight * score


class Grader:
    """One named reward, which is the weighted sum of its parts."""

    def __init__(self, name: str, parts: list[RewardConfig], run: Config) -> None:
        self.name, self.parts = name, [RewardPart(part, run, len(parts) == 1) for part in parts]
        self.inline = all(part.where == "inline" for part in parts)

    @cached_property
    def needs_models(self) -> bool:
        """Whether `grade` needs the auxiliary models."""
        return self.inline and any(part.plugin.takes("models") for part in self.parts)

    async def grade(self, experience: Experience, task: Task, models: object = None) -> None:
        """Set the reward on the runner, if every part is inline.

        A failure leaves the reward unset for the pipeline to retry, so that it costs no generation.
        """
        if self.inline:
            try:
                await self.score(experience, task, models)
            except Exception as error:
                log.warning("reward %r of task %r is left to the pipeline: %s", self.name, task.id, describe(error))

    async def score(self, experience: Experience, task: Task, models: object = None) -> None:
        """Run every part in this process, wherever the config puts it, and set the reward."""
        total = 0.0
        for part in self.parts:
            total += await part.score(experience, task, models)
        experience.reward = total

    def check(self, task: Task) -> None:
        """Raise PermanentError unless the task's `reward_args` are keyed by part, as a reward of several requires."""
        names = [part.name for part in self.parts]
        for name, args in task.reward_args.items() if len(names) > 1 else ():
            if name not in names or not isinstance(args, dict):
                raise PermanentError(f"reward_args must map {self.name!r}'s parts ({', '.join(names)}) to arguments")


class Graders:
    """The rewards that the config lists. A task picks one by name, or gets the first."""

    def __init__(self, config: Config, places: Container[str] = ("inline",)) -> None:
        """Import the parts whose `where` is in `places`, and raise InputError if that fails."""
        self.named = {name: Grader(name, parts, config) for name, parts in config.reward.items()}
        for grader in self.named.values():
            for part in grader.parts:
                if part.config.where in places:
                    _ = part.plugin

    def of(self, task: Task) -> Grader | None:
        """Return a task's reward, or None if the config has none. Raises PermanentError for a bad name or arguments."""
        if task.reward is not None and task.reward not in self.named:
            raise PermanentError(f"the config lists no reward {task.reward!r}: {suggest(task.reward, self.named)}")
        grader = next(iter(self.named.values()), None) if task.reward is None else self.named[task.reward]
        if grader and task.reward_args:
            grader.check(task)
        return grader


def fill_messages(experience: Experience, task: Task) -> None:
    """Fill in an experience's messages if they were not stored, because they follow from its task and response."""
    experience.messages = experience.messages or [*task.messages, {"role": "assistant", "content": experience.response}]
