"""The config's rewards. Each is a weighted sum of parts, and each part is a function that runs in one place.

A runner applies a reward whose parts are all inline. Whatever it leaves unscored, the pipeline scores.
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
    def __init__(self, config: RewardConfig, run: Config, alone: bool) -> None:
        self.config, self.name, self._run, self._alone = config, config.name, run, alone

    @cached_property
    def plugin(self) -> Plugin:
        """Loaded on first use, so that a process imports only the code that it runs."""
        plugin = Plugin("reward", self.config, BUILT_IN, self._run, inputs=("response", "task"))
        if plugin.takes("models") and self.config.where == "scorer":
            raise plugin.refusal("takes `models`, which scorers cannot reach: set `where: pipeline`")
        return plugin

    async def score(self, experience: Experience, task: Task, models: object = None) -> float:
        """Call the function in this process, under its timeout."""
        more = self._arguments(experience, task)
        if self.plugin.takes("models"):
            more["models"] = models
        return self._value(await self.plugin.call(self.config.timeout, experience.response, task, **more), experience)

    def score_blocking(self, experience: Experience, task: Task) -> float:
        """Call the function on this thread, for a caller that will kill the process if it takes too long."""
        call = partial(self.plugin.function, experience.response, task, **self._arguments(experience, task))
        return self._value(user_code.call_blocking(call), experience)

    def _arguments(self, experience: Experience, task: Task) -> dict[str, Any]:
        more: dict[str, Any] = self.config.args | (
            task.reward_args if self._alone else task.reward_args.get(self.name, {})
        )
        if self.plugin.takes("experience"):
            more["experience"] = experience
        return more

    def _value(self, score: object, experience: Experience) -> float:
        """Named numbers are summed, and each becomes a metric."""
        if type(score) is not float:
            named: Mapping[Any, Any] = score if isinstance(score, Mapping) else {"": score}
            if not named or not all(isinstance(number, Real | np.bool_) for number in named.values()):
                raise PermanentError(f"it returned {score!r:.80}, not a number or a dict of numbers")
            experience.metrics |= {str(name): float(number) for name, number in named.items() if name != ""}
            score = float(sum(map(float, named.values())))
        if not self._alone:
            experience.metrics.setdefault(self.name, score)
        return self.config.weight * score


class Grader:
    def __init__(self, name: str, parts: list[RewardConfig], run: Config) -> None:
        self.name, self.parts = name, [RewardPart(part, run, len(parts) == 1) for part in parts]
        self.inline = all(part.where == "inline" for part in parts)

    @cached_property
    def needs_models(self) -> bool:
        """Whether a runner's try does."""
        return self.inline and any(part.plugin.takes("models") for part in self.parts)

    async def grade(self, experience: Experience, task: Task, models: object = None) -> None:
        """A runner's try. It leaves no reward where the function fails, so that the failure costs no generation."""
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
        names = [part.name for part in self.parts]
        for name, args in task.reward_args.items() if len(names) > 1 else ():
            if name not in names or not isinstance(args, dict):
                raise PermanentError(f"reward_args must map {self.name!r}'s parts ({', '.join(names)}) to arguments")


class Graders:
    """The rewards that the config lists. A task picks one by name, or gets the first."""

    def __init__(self, config: Config, places: Container[str] = ("inline",)) -> None:
        """Imports the parts that run in these places now, and raises InputError where that fails."""
        self.named = {name: Grader(name, parts, config) for name, parts in config.reward.items()}
        for grader in self.named.values():
            for part in grader.parts:
                if part.config.where in places:
                    _ = part.plugin

    def of(self, task: Task) -> Grader | None:
        if task.reward is not None and task.reward not in self.named:
            raise PermanentError(f"the config lists no reward {task.reward!r}: {suggest(task.reward, self.named)}")
        grader = next(iter(self.named.values()), None) if task.reward is None else self.named[task.reward]
        if grader and task.reward_args:
            grader.check(task)
        return grader


def spell_out(experience: Experience, task: Task) -> None:
    """Give an experience the messages that are not stored because they follow from its task and response."""
    experience.messages = experience.messages or [*task.messages, {"role": "assistant", "content": experience.response}]
