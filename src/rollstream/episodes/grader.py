"""The config's rewards. Each is a weighted sum of parts, and each part is a function with its own `where`.

A runner applies a reward whose parts are all inline. The pipeline scores whatever the runner leaves unscored.
"""

import logging
from collections.abc import Container, Mapping
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
from pydantic import ValidationError

from rollstream.config import Config
from rollstream.config.plugin import Plugin
from rollstream.config.rewards import RewardConfig
from rollstream.config.root import SELF_CONTAINED_WORKFLOWS, workflow_named
from rollstream.config.section import Section, explain
from rollstream.errors import InputError, PermanentError, describe
from rollstream.util import user_code
from rollstream.util.loading import load, suggest
from rollstream.wire import Experience, Task
from rollstream.wire.experience import messages_of, peek_messages

log = logging.getLogger(__name__)

BUILT_IN = {
    "math": "rollstream.rewards.answers:math",
    "exact": "rollstream.rewards.answers:exact",
    "format": "rollstream.rewards.form:format",
    "length": "rollstream.rewards.form:length",
    "symbolic": "rollstream.rewards.algebra:symbolic",
    "code": "rollstream.rewards.programs:code",
    "judge": "rollstream.rewards.judging:judge",
    "reasoning_gym": "rollstream.integrations.reasoning_gym.reward:reasoning_gym",
}
_RULES = "rollstream.rewards.rules:RULES"


class Rules(Section):
    """The validated arguments of a built-in reward, with what it requires of a task."""

    def check_settings(self, config: Config, max_tokens: int | None) -> None:
        """Raise ValueError if the arguments do not fit each other, the config, or a known `max_tokens`."""

    def check_task(self, task: Task) -> None:
        """Raise PermanentError if no reply to this task could be graded."""

    def reference_reply(self, task: Task) -> str | None:
        """Return the task's reference as a reply that should earn the full reward, or None if there is none."""
        return None


class RewardPart:
    """One function of a reward, with its weight and its arguments."""

    def __init__(self, config: RewardConfig, run: Config, only_part: bool, places: Container[str]) -> None:
        """Check the part's arguments, and import its function if its `where` is in `places`. Raises InputError."""
        self.config, self.name, self._run, self._only_part = config, config.name, run, only_part
        self._rules_type: type[Rules] | None = load("reward", _RULES, {}, run.base).get(config.use)
        self._imported = config.where in places
        try:
            self._default_rules = self._validate(config.args)
        except PermanentError as error:
            raise InputError(str(error)) from None
        if self._imported:
            _ = self.plugin

    def check_arguments(self, reward_args: dict[str, Any]) -> Rules | None:
        """Return a built-in's rules under a task's `reward_args`. Raises PermanentError for a bad argument."""
        return self._validate(self._merged(reward_args)) if reward_args else self._default_rules

    def check_task(self, task: Task) -> None:
        """Raise PermanentError if this part is certain to fail on any reply to the task."""
        if rules := self.check_arguments(task.reward_args):
            self._check_settings(rules, task.sampling.get("max_tokens", self._run.sampling.max_tokens))
            rules.check_task(task)
        elif self._imported and (missing := self.plugin.required - self._merged(task.reward_args).keys()):
            raise PermanentError(f"reward {self.name!r} needs the argument {min(missing)!r}: give it under `args`")

    def reference_reply(self, task: Task) -> str | None:
        """Return the task's reference as a reply that should earn this built-in's full reward.

        It is None for a user's function, for `format`, `length` and `judge`, and if the task has no solution to show.
        """
        try:
            rules = self.check_arguments(task.reward_args)
            return rules.reference_reply(task) if rules else None
        except PermanentError:
            return None

    def _merged(self, reward_args: dict[str, Any]) -> dict[str, Any]:
        own: dict[str, Any] = reward_args if self._only_part else reward_args.get(self.name, {})
        return self.config.args | own

    def _validate(self, arguments: dict[str, Any]) -> Rules | None:
        """Check these arguments, and return them as rules if the part is a built-in. Raises PermanentError."""
        if self._rules_type is None:
            if self._imported and (problem := self.plugin.problem_with(arguments)):
                raise PermanentError(f"reward {self.name!r} {problem}")
            return None
        try:
            rules = self._rules_type.model_validate(arguments)
        except ValidationError as error:
            raise PermanentError(f"reward {self.name!r} has a bad argument: {explain(error)}") from None
        self._check_settings(rules, None)
        return rules

    def _check_settings(self, rules: Rules, max_tokens: int | None) -> None:
        try:
            rules.check_settings(self._run, max_tokens)
        except ValueError as error:
            raise PermanentError(f"reward {self.name!r} cannot run: {error}") from None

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
        rules = self.check_arguments(task.reward_args) if self._rules_type else None
        arguments = dict(vars(rules)) if rules else self._merged(task.reward_args)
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
        if self.config.metric:
            experience.metrics.setdefault(self.name, score)
        return self.config.weight * score


class Grader:
    """One named reward, which is the weighted sum of its parts."""

    def __init__(self, name: str, parts: list[RewardConfig], run: Config, places: Container[str]) -> None:
        self.name, self.parts = name, [RewardPart(part, run, len(parts) == 1, places) for part in parts]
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

    def check_arguments(self, reward_args: dict[str, Any]) -> None:
        """Raise PermanentError unless a task's `reward_args` are valid, and keyed by part if there are several."""
        names = [part.name for part in self.parts]
        for name, args in reward_args.items() if len(names) > 1 else ():
            if name not in names or not isinstance(args, dict):
                raise PermanentError(f"reward_args must map {self.name!r}'s parts ({', '.join(names)}) to arguments")
        for part in self.parts:
            part.check_arguments(reward_args)


class Graders:
    """The rewards that the config lists. A task picks one by name, or gets the first."""

    def __init__(self, config: Config, places: Container[str] = ("inline",)) -> None:
        """Import the parts whose `where` is in `places`, and check the config's arguments. Raises InputError."""
        self.named = {name: Grader(name, parts, config, places) for name, parts in config.reward.items()}
        self._config = config
        for source in config.sources:
            try:
                self._choose(source.reward, source.reward_args)
            except PermanentError as error:
                raise InputError(f"task set {source.name!r}: {error}") from None

    def of(self, task: Task) -> Grader | None:
        """Return a task's reward, or None if the config has none.

        Raises PermanentError for a bad name or argument, and for a task that the reward is certain to fail on. Only a
        built-in workflow makes that certain: a user's own may set the reward itself, or fill in the task.
        """
        grader = self._choose(task.reward, task.reward_args)
        if grader and workflow_named(self._config, task.workflow) in SELF_CONTAINED_WORKFLOWS:
            for part in grader.parts:
                part.check_task(task)
        return grader

    def _choose(self, name: str | None, reward_args: dict[str, Any]) -> Grader | None:
        if name is not None and name not in self.named:
            raise PermanentError(f"the config lists no reward {name!r}: {suggest(name, self.named)}")
        grader = next(iter(self.named.values()), None) if name is None else self.named[name]
        if grader and reward_args:
            grader.check_arguments(reward_args)
        return grader


def fill_messages(experience: Experience, task: Task) -> None:
    """Fill in an experience's messages if they were not stored, because they follow from its task and response."""
    if not peek_messages(experience):
        experience.messages = messages_of(experience, task)
