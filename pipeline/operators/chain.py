"""Runs the config's operators in order on a group, and keeps statistics for each."""

import asyncio
import time
from dataclasses import asdict, dataclass
from typing import Any, get_type_hints

import msgspec
import numpy as np

from rollstream.config import Config
from rollstream.config.pipeline import Use
from rollstream.config.plugin import Plugin
from rollstream.errors import InputError, PermanentError
from rollstream.pipeline.operators.distillation import check_teacher, teacher
from rollstream.wire import Group
from rollstream.wire.failure import Failure, FailureError

BUILT_IN = {
    name: f"rollstream.pipeline.operators.{module}:{name}"
    for module, names in {
        "advantages": ("grpo", "dr_grpo", "rloo"),
        "built_in": ("zero_variance", "threshold", "invalid_reward", "mask_truncated", "shape", "pass_rate"),
        "distillation": ("teacher",),
    }.items()
    for name in names
}
_LARGEST = float(np.finfo(np.float32).max)
"""A trainer gets rewards and advantages as float32, in which anything larger is infinite."""


@dataclass(slots=True)
class OperatorStats:
    """One operator's totals, as `status` reports them."""

    groups: int = 0
    filtered: int = 0
    errors: int = 0
    seconds: float = 0


class Operator:
    """One operator of the config, with its arguments checked and bound."""

    def __init__(self, use: Use, config: Config, models: object) -> None:
        self.name, self.stats, self._timeout = use.name, OperatorStats(), config.pipeline.timeout
        self.plugin = plugin = Plugin("operator", use, BUILT_IN, config, inputs=("group",))
        self._args: dict[str, Any] = use.args | ({"models": models} if plugin.takes("models") else {})
        self._lock = asyncio.Lock()
        try:
            bound = plugin.signature.bind(None, **self._args)
            hints = get_type_hints(plugin.function, include_extras=True) if use.use in BUILT_IN else {}
            for name, type_ in hints.items():
                if name in use.args:
                    self._args[name] = msgspec.convert(use.args[name], type_, strict=False)
        except TypeError as error:
            raise plugin.refusal(f"is {error}") from None
        except msgspec.ValidationError as error:
            raise plugin.refusal(f"has a bad {name!r}: {error}") from None
        if plugin.function is teacher:
            bound.apply_defaults()
            try:
                check_teacher(config, bound.arguments["model"])
            except InputError as error:
                raise plugin.refusal(f"cannot run: {error}") from None

    async def __call__(self, group: Group) -> Group | None:
        if self.plugin.runs_inline or self.plugin.is_async:
            return await self._apply(group)
        async with self._lock:  # A blocking function gets one group at a time, so it need not be thread-safe.
            return await self._apply(group)

    async def _apply(self, group: Group) -> Group | None:
        started = time.perf_counter()
        try:
            result = await self.plugin.call(self._timeout, group, **self._args)
            if result is not None and not isinstance(result, Group):
                raise PermanentError(f"it returned {result!r:.80}, not the group or None")
        except Exception as error:
            self.stats.errors += 1
            raise FailureError(Failure.of(error, f"operator {self.name!r} failed: ")) from None
        finally:
            self.stats.groups += 1
            self.stats.seconds += time.perf_counter() - started
        if result is None or not result.experiences:
            self.stats.filtered += 1
            return None
        return result


class Chain:
    """The config's operators, followed by its advantage estimator."""

    def __init__(self, config: Config, models: object = None) -> None:
        """Import the user's operators, and raise InputError if that fails."""
        settings = config.pipeline
        uses = [*settings.operators, *([settings.advantage] if settings.advantage else [])]
        self._operators = [Operator(use, config, models) for use in uses]
        self.runs_inline = all(operator.plugin.runs_inline for operator in self._operators)
        """Whether the chain never waits and runs none of the user's code."""
        self.only_advantages = self.runs_inline and not settings.operators
        self._drops_invalid = any(use.use == "invalid_reward" for use in uses)

    async def apply(self, group: Group) -> Group | str:
        """Return the group to deliver, or the name of the operator that filtered it out.

        Raises FailureError if a reward or an advantage is not finite in the end. An operator may still mend or drop it.
        """
        fault, cause = _not_finite(group), "its workflow or reward; `invalid_reward` drops such groups"
        for operator in self._operators:
            if (result := await operator(group)) is None:
                return operator.name
            group, cause = result, cause if fault else f"operator {operator.name!r}"
            fault = _not_finite(group)
        if fault:
            raise FailureError(Failure(f"{fault}, from {cause}"))
        return group

    def check_eval(self, group: Group) -> None:
        """Raise FailureError if an eval's reward is not finite, unless the config asks to leave such rewards out."""
        if not self._drops_invalid and (fault := _not_finite(group)):
            raise FailureError(Failure(f"{fault}; with `invalid_reward`, an eval's score leaves such samples out"))

    def stats(self) -> dict[str, dict[str, float]]:
        return {operator.name: asdict(operator.stats) for operator in self._operators}


def _not_finite(group: Group) -> str | None:
    """Describe the first reward or advantage that a trainer would get as NaN or infinity, if there is one."""
    for experience in group.experiences:
        for name, value in (("reward", experience.reward), ("advantage", experience.advantage)):
            try:
                if value is not None and not abs(float(value)) <= _LARGEST:
                    return f"sample {experience.sample} has the {name} {float(value):g}, which is not a finite float32"
            except (TypeError, ValueError, OverflowError):
                continue  # Encoding refuses what is no number at all.
    return None
