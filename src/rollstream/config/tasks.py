"""Settings of a run's task sets, stages and evals."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from rollstream.config.engine import SamplingConfig
from rollstream.config.section import Section, base_of

STDIN = "-"
HUB = "hf:"
SEEDS = "seeds:"
GYM = "reasoning_gym:"
GYM_COLUMN = "reasoning_gym"
"""The key in `task.data` under which a reasoning-gym task has all that its reward needs."""
_GYM_TASKS = 500


class Columns(Section):
    """The columns that a task is read from.

    A dot selects a nested key, and false means that there is no such column.
    """

    prompt: str | Literal[False] | None = None
    """The column with the whole prompt. By default, the row's [layout](tasks.md#columns) decides."""
    reference: str | Literal[False] | None = None
    """The reference answer's column. By default `reference`, `answer` or [another usual one](tasks.md#columns)."""
    id: str | Literal[False] | None = None
    """The task id's column. By default `id`, or else the row's number, from 0."""
    n: str | None = None
    """A column that gives each row its own number of samples."""
    tools: str | Literal[False] | None = None
    """The column with the schemas of the tools to offer the model. By default `tools`, if it holds schemas."""
    images: str | Literal[False] | None = None
    """The column with the row's [images](tasks.md#images). By default `images`, `image` and any of an image's type."""


class TaskSettings(Section):
    """Settings for how tasks are run. The most specific level wins: row, then task set, then stage, then run."""

    workflow: str | None = None
    """One of the names under the run's `workflow`."""
    reward: str | None = None
    """One of the names under the run's `reward`."""
    workflow_args: dict[str, Any] = {}
    """Keyword arguments for the workflow."""
    reward_args: dict[str, Any] = {}
    """Keyword arguments for the reward."""
    sampling: dict[str, Any] = {}
    """Overrides of the run's `sampling` settings."""
    chat_template_kwargs: dict[str, Any] = {}
    """Overrides of the run's `engine.chat_template_kwargs`."""

    @field_validator("sampling", mode="before")
    @classmethod
    def _valid_sampling(cls, value: Any) -> Any:
        return SamplingConfig.model_validate(value).model_dump(mode="json", exclude_unset=True)


class SourceConfig(TaskSettings):
    """A source of tasks: where its rows come from, and how they become tasks."""

    path: str
    """A file, a folder, a glob, `hf:NAME` on Hugging Face, or [`reasoning_gym:NAME`](tasks.md#reasoning-gym).

    [`seeds:COUNT` or `seeds:FIRST-LAST`](environments.md#tasks-and-seeds) gives tasks that have only a seed.
    """
    name: str = ""
    """The set's name in reports. By default, the file's name without its extensions."""
    n: int = Field(1, ge=1)
    """Samples of each task."""
    batch_size: int = Field(16, ge=1)
    """Tasks submitted together. Task sets that are mixed share the first one's."""
    limit: int | None = Field(None, ge=1)
    """Read only this many tasks, from the start. For reasoning-gym, 500 by default."""
    columns: Columns = Field(default_factory=Columns)
    """The columns to read, needed only where they have uncommon names."""
    system: str | None = None
    """A system prompt, for the rows that have none."""
    template: str | None = None
    """The user's message, with `{prompt}` or `{column}` filled in."""
    skip_bad_rows: bool = False
    """Count and skip the rows that cannot be read, instead of stopping."""
    encoding: str | None = None
    """The text encoding, needed only if it is not UTF-8, UTF-16 or Windows-1252."""
    split: str | None = None
    """The split of a Hugging Face data set. By default its only one, or `train`.

    For reasoning-gym it is `train`, `test` or `all`: by default `test` in an eval set, and otherwise `train`.
    """
    subset: str | None = None
    """The subset of a Hugging Face data set that has several, such as `main`."""
    args: dict[str, Any] = {}
    """The configuration of a reasoning-gym dataset, such as `max_digits` or `seed`."""
    reading: Literal[1, 2, 3] | None = None
    """[How rows are read](tasks.md#runs-of-release-01): 1 as in release 0.1, 3 with images. By default, the run's."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @field_validator("path", mode="before")
    @classmethod
    def _resolve_path(cls, path: Any, info: ValidationInfo) -> Any:
        if not isinstance(path, str | Path) or path == STDIN:
            return path
        if not str(path):
            raise ValueError("is empty")
        if gym := re.match(r"reasoning[-_]gym:", str(path)):
            return GYM + str(path)[gym.end() :]
        if str(path).startswith(SEEDS):
            return path
        if not str(path).startswith(HUB):
            return str(base_of(info) / Path(path).expanduser())
        name = str(path).removeprefix(HUB).removeprefix("//").removeprefix("datasets/")
        return HUB + (str(base_of(info) / name) if (base_of(info) / name).is_dir() else name)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(name or "utf-8").name)
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding; try one such as cp1251, gbk or shift_jis") from None
        return name

    @model_validator(mode="after")
    def _gym_settings(self) -> Self:
        if not self.path.startswith(GYM):
            if self.args:
                raise ValueError(f"`args` configures a dataset of reasoning-gym, whose path is {GYM}NAME")
            return self
        if self.subset or self.encoding:
            raise ValueError("reasoning-gym has no `subset` or `encoding`: its datasets are configured with `args`")
        if self.split not in (None, "train", "test", "all"):
            raise ValueError(f"the `split` of a reasoning-gym dataset is train, test or all, not {self.split!r}")
        self.name, self.limit = self.name or self.path.removeprefix(GYM), self.limit or _GYM_TASKS
        return self

    @model_validator(mode="after")
    def _seeds_have_no_prompt(self) -> Self:
        if self.path.startswith(SEEDS):
            self.name = self.name or "seeds"
            if self.columns.prompt is None:
                self.columns = self.columns.model_copy(update={"prompt": False})
        return self

    @model_validator(mode="after")
    def _default_name(self) -> Self:
        if not self.name:
            stems = (re.split(r"[.*?\[]", part)[0].strip("-_ ") for part in Path(self.path.removeprefix(HUB)).parts)
            self.name = [stem for stem in ("tasks", *stems) if stem][-1]
        return self


class TaskSetConfig(SourceConfig):
    """A source of training tasks, with its epochs, its weight in the mix and its selector."""

    epochs: int | None = Field(None, ge=1)
    """Passes over the set. By default one, or with `steps` as many as it takes."""
    weight: float | None = Field(None, gt=0)
    """The set's relative share where several sets are mixed. By default they are mixed by size."""
    selector: str = "sequential"
    """How rows are picked: `sequential`, `shuffle`, `random`, `easy_to_hard`, `difficulty`, or your `file.py:name`."""
    selector_args: dict[str, Any] = {}
    """Keyword arguments for the selector."""


S = TypeVar("S", bound=SourceConfig)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


def _uniquify(sets: list[S]) -> list[S]:
    """Add a number to each repeated name of a set, and refuse standard input as a source."""
    names = [source.name for source in sets]
    for index, source in enumerate(sets):
        if source.path == STDIN:
            raise ValueError("a run cannot resume from standard input: use `rollstream submit CONFIG -`")
        if source.name in names[:index]:
            source.name = f"{source.name}-{index + 1}"
    return sets


def held_out(source: S) -> S:
    """Return a source as an eval reads it: a reasoning-gym set that names no split gets the one held out."""
    return source.model_copy(update={"split": source.split or "test"}) if source.path.startswith(GYM) else source


def _check_mixable(sets: list[TaskSetConfig]) -> list[TaskSetConfig]:
    if len({taskset.weight is None for taskset in sets}) > 1:
        raise ValueError("give every task set a `weight`, or none")
    if any(taskset.batch_size not in (sets[0].batch_size, 16) for taskset in sets):
        raise ValueError("task sets are mixed within each batch, so give `batch_size` on the first only")
    return sets


TaskSets = Annotated[
    list[TaskSetConfig], BeforeValidator(_as_list), AfterValidator(_uniquify), AfterValidator(_check_mixable)
]


class StageConfig(TaskSettings):
    """An entry of `stages`: a phase of training with its own task sets and settings."""

    name: str = ""
    """The stage's name in the log."""
    tasks: TaskSets = Field(min_length=1)
    """One task set, or a list of them."""
    steps: int | None = Field(None, ge=1)
    """End the stage after this many steps of its own."""


class EvalConfig(Section):
    """The `eval` section: eval sets, and when to run them."""

    tasks: Annotated[list[SourceConfig], BeforeValidator(_as_list), AfterValidator(_uniquify)] = Field(min_length=1)
    """One eval set, or a list of them. Each is scored by itself, with its own `n` and `sampling`."""
    every: int | None = Field(None, ge=1)
    """Evaluate after this many publications of weights. With `training`, only those that advance the step count."""
    every_steps: int | None = Field(None, ge=1)
    """Evaluate the first weights that are published at or after each multiple of this many steps."""
    at_start: bool = True
    """Evaluate before the first training task."""
    at_end: bool = True
    """Evaluate the last weights, once the trainer has acknowledged the last step."""
    hold_weights: bool = True
    """Make `publish_weights` wait for the evals that are due, so that each eval samples from one version."""
    pass_reward: float = 1.0
    """The least reward that counts as a pass."""

    @field_validator("tasks")
    @classmethod
    def _held_out(cls, sets: list[SourceConfig]) -> list[SourceConfig]:
        return [held_out(source) for source in sets]

    @model_validator(mode="after")
    def _one_interval(self) -> Self:
        if self.every and self.every_steps:
            raise ValueError("`every` and `every_steps` both say when to evaluate: set one of them to null")
        return self


def inherit(source: S, outer: TaskSettings) -> S:
    """Return a copy of `source` in which the settings that it leaves unset are taken from its stage, `outer`."""
    names = {key: getattr(source, key) or getattr(outer, key) for key in ("workflow", "reward")}
    maps = {
        key: getattr(outer, key) | getattr(source, key)
        for key in ("workflow_args", "reward_args", "sampling", "chat_template_kwargs")
    }
    return source.model_copy(update=names | maps)


def as_stages(tasks: list[TaskSetConfig], steps: int | None, stages: Sequence[StageConfig]) -> list[StageConfig]:
    """Return a run's stages, with each task set inheriting its stage's settings. Plain `tasks` make a single stage."""
    if tasks:
        return [StageConfig.model_construct(tasks=tasks, steps=steps)]
    return [stage.model_copy(update={"tasks": [inherit(s, stage) for s in stage.tasks]}) for stage in stages]
