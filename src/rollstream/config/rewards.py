"""Settings of rewards, and of the processes that run the slow ones."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from rollstream.config.pipeline import Use, check_unique_names
from rollstream.config.section import Section

Place = Literal["inline", "pipeline", "scorer"]

_BUILT_IN_DEFAULTS: dict[str, dict[str, Any]] = {
    "code": {"where": "scorer"},
    "symbolic": {"where": "scorer"},
    "reasoning_gym": {"where": "scorer"},
    "judge": {"where": "pipeline", "timeout": 600.0},
}


class RewardConfig(Use):
    """One part of a reward: a function, its weight, and where and within what limits it runs."""

    weight: float = 1.0
    """The factor by which this part is multiplied in the sum of the reward's parts."""
    metric: bool = True
    """Whether the part's value, before its weight, is a metric under its name. By default, if it is in a list."""
    where: Place = "inline"
    """Where the function runs: `inline` on the runner, in the `pipeline`, or on a `scorer`.

    By default `judge` runs in the pipeline, and `code`, `symbolic` and `reasoning_gym` on a scorer.
    """
    timeout: float = Field(60, gt=0)
    """Seconds for one call; for `judge`, 600 by default. Only a scorer can kill any call that takes longer."""
    memory: ByteSize = Field(ByteSize(2 << 30), gt=0)
    """The memory that one call on a scorer may allocate."""
    retries: int = Field(2, ge=0)
    """Further calls after an exception or a timeout. The loss of a scorer does not count as one."""

    @model_validator(mode="after")
    def _apply_built_in_defaults(self) -> Self:
        for key, value in _BUILT_IN_DEFAULTS.get(self.use, {}).items():
            if key not in self.model_fields_set:
                setattr(self, key, value)
        return self


Parts = Annotated[list[RewardConfig], Field(min_length=1), AfterValidator(check_unique_names)]


class ScorersConfig(Section):
    """The `scorers` section: the processes that run slow or unsafe rewards."""

    count: int = Field(2, ge=0)
    """Scorers that `run` and `up` start if a reward needs them.

    Each runs one call at a time. With 0, you start them.
    """


def named_rewards(value: Any) -> Any:
    """Normalize each way of writing `reward` to a map of names to lists of parts."""
    if not value:
        return {}
    if not isinstance(value, dict) or "use" in value:
        spec = value.get("use") if isinstance(value, dict) else value
        value = {spec if isinstance(spec, str) else "default": value}
    return {name: parts if isinstance(parts, list) else [_lone_part(parts)] for name, parts in value.items()}


def _lone_part(part: Any) -> Any:
    """Return a part that was written outside a list, whose value is reported as the reward and needs no metric."""
    part = {"use": part} if isinstance(part, str) else part
    return {"metric": False} | part if isinstance(part, dict) else part
