"""The whole config."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from rollstream.config.engine import EngineConfig, SamplingConfig
from rollstream.config.pipeline import PipelineConfig
from rollstream.config.scheduling import RunnersConfig, SchedulerConfig
from rollstream.config.section import LocalPath, Section
from rollstream.config.tasks import TaskSetConfig
from rollstream.config.training import TrainingConfig

POLICY = "policy"
"""The name of the model that is being trained, beside the auxiliary ones in `models`."""


def check_name(name: str) -> str:
    """A run's name goes into keys, paths and actor names, so it holds nothing that any of them would interpret."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise ValueError(f"{name!r} must be 1 to 100 letters, digits, '_', '.' or '-', starting with a letter or digit")
    return name


class Config(Section):
    name: str = "run"
    """The run's name. Runs that share a Redis need different ones."""
    base: LocalPath = Field(Path("."), validate_default=True)
    """Where `file.py:name` and `package.module:name` are looked for. By default, beside the config."""
    dir: LocalPath = Field(None, validate_default=True)
    """The run's folder: archive, checkpoints, logs and the embedded server's data. By default, `runs/NAME`."""
    redis: str = "embedded"
    """`embedded`, or a redis://, rediss:// or unix:// URL."""
    ray: str = "local"
    """`local`, or a cluster's address."""
    seed: int = 0
    """Every sample's seed derives from this and the sample's identity."""
    tasks: list[TaskSetConfig] = []
    """One task set, or a list of them."""
    engine: EngineConfig
    """The model that is being trained."""
    models: dict[str, EngineConfig] = {}
    """Auxiliary models by name, such as a judge. Their weights are never updated."""
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    """How replies are sampled."""
    workflow: str | dict[str, str] = "chat"
    """A built-in, `package.module:name` or `file.py:name`; or a map of names to those, the first the default."""
    reward: str | dict[str, str] | None = None
    """Likewise. It scores the experiences that the workflow leaves without a reward."""
    runners: RunnersConfig = Field(default_factory=RunnersConfig)
    """The processes that run workflows."""
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
    """Timeouts, retries and health."""
    pipeline: PipelineConfig = Field(default_factory=PipelineConfig)
    """From finished samples to the archive."""
    training: TrainingConfig | None = None
    """Declares a trainer. Without it, a run just generates into the archive."""

    @property
    def engines(self) -> dict[str, EngineConfig]:
        return {POLICY: self.engine, **self.models}

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        return check_name(name)

    @field_validator("models")
    @classmethod
    def _plain_model_names(cls, models: dict[str, EngineConfig]) -> dict[str, EngineConfig]:
        if POLICY in models:
            raise ValueError(f"{POLICY!r} is the name of the model under `engine`")
        return {check_name(name): model for name, model in models.items()}

    @field_validator("dir", mode="before")
    @classmethod
    def _default_dir(cls, value: Any, info: ValidationInfo) -> Any:
        return f"runs/{info.data.get('name', 'run')}" if value is None else value

    @field_validator("redis")
    @classmethod
    def _redis_url(cls, value: str) -> str:
        if value != "embedded" and not value.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("must be `embedded`, or a redis://, rediss:// or unix:// URL")
        return value

    @field_validator("tasks", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        sets = value if isinstance(value, list) else [] if value is None else [value]
        return [{"path": item} if isinstance(item, str | Path) else item for item in sets]
