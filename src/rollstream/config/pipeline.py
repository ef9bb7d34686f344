"""Settings of the pipeline, which processes a group between its last sample and the archive."""

from collections import Counter
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, ByteSize, Field, JsonValue, model_validator

from rollstream.config.section import Section


class Use(Section):
    """A function that the config names, with its arguments. A plain string is short for `{use: STRING}`."""

    use: str
    """The function: a built-in's name, `package.module:name` or `file.py:name`."""
    name: str = ""
    """The function's label in metrics and messages. By default, its own name."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for the function."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _default_name(self) -> Self:
        self.name = self.name or self.use.rpartition(":")[2]
        return self


U = TypeVar("U", bound=Use)


def check_unique_names(uses: list[U]) -> list[U]:
    for name, count in Counter(use.name for use in uses).items():
        if count > 1:
            raise ValueError(f"{count} entries are called {name!r}: give each its own `name`")
    return uses


class PipelineConfig(Section):
    """The `pipeline` section: operators, advantages, backpressure and archiving."""

    operators: Annotated[list[Use], AfterValidator(check_unique_names)] = []
    """Operators that run in this order on each training group, once it is scored."""
    advantage: Use | None = Field("grpo", validate_default=True)
    """The advantage estimator, which runs last: `grpo`, `dr_grpo`, `rloo`, your own operator, or null for none."""
    timeout: float = Field(60, gt=0)
    """Seconds that `teacher`, or one of your own operators, may take for one group."""
    workers: int = Field(1, ge=1)
    """Pipeline processes that `run` and `up` start."""
    max_groups: int = Field(256, ge=1)
    """The most groups that a worker keeps in memory while they wait for a scorer or an operator."""
    save_raw: bool = False
    """Append each scored group, as it is before any operator, to JSONL files under `raw/` in the run's folder."""
    keep_text: bool = True
    """Deliver each reply's text and messages beside its token ids."""
    max_bytes: ByteSize = ByteSize(1 << 30)
    """Bytes of the run in Redis, mostly of groups on their way to the trainer, at which admission pauses."""
    max_group_bytes: ByteSize = Field(ByteSize(4 << 30), gt=1)
    """The most bytes of one encoded group. The task of a larger one is dead."""
    archive_every: float = Field(10, gt=0)
    """Seconds after which finished groups are written to the archive, if they have not filled a file before."""
