"""Applies the config's rewards to experiences."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from rollstream.config import Config
from rollstream.errors import InputError, PermanentError
from rollstream.loading import load, suggest
from rollstream.wire import Experience, Task

BUILT_IN = {"math": "rollstream.rewards.answers:math", "exact": "rollstream.rewards.answers:exact"}


class Grader:
    def __init__(self, spec: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(f"reward {spec!r} is not a function")
        self._spec, self._function = spec, function
        self._takes_experience = "experience" in inspect.signature(function).parameters
        # A user's plain function may block, and the event loop is shared with every other sample.
        self._threaded = spec not in BUILT_IN and not inspect.iscoroutinefunction(function)

    async def grade(self, experience: Experience, task: Task) -> None:
        """Set the experience's reward. Named parts are summed, and each becomes a metric."""
        more = task.reward_args | ({"experience": experience} if self._takes_experience else {})
        if self._threaded:
            score = await asyncio.to_thread(self._function, experience.response, task, **more)
        else:
            score = self._function(experience.response, task, **more)
        if inspect.isawaitable(score):
            score = await score
        parts = score if isinstance(score, Mapping) else {"": score}
        if not parts or not all(isinstance(part, Real) for part in parts.values()):
            raise PermanentError(f"reward {self._spec!r} returned {score!r}, not a number or a dict of numbers")
        experience.reward = float(sum(parts.values()))
        experience.metrics |= {name: float(part) for name, part in parts.items() if name}


class Graders:
    """The rewards that the config lists. A task picks one by name, or gets the first."""

    def __init__(self, config: Config) -> None:
        specs = {config.reward: config.reward} if isinstance(config.reward, str) else config.reward or {}
        self._named = {name: Grader(spec, load("reward", spec, BUILT_IN, config.base)) for name, spec in specs.items()}

    def of(self, task: Task) -> Grader | None:
        if task.reward is None:
            return next(iter(self._named.values()), None)
        if task.reward not in self._named:
            raise PermanentError(f"the config lists no reward {task.reward!r}: {suggest(task.reward, self._named)}")
        return self._named[task.reward]
