"""The whole config."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from rollstream.config.cluster import ClusterConfig, fill_url
from rollstream.config.engine import EngineConfig, SamplingConfig
from rollstream.config.environment import EnvironmentConfig, named_environments
from rollstream.config.gateway import GatewayConfig
from rollstream.config.invocation import Invocation
from rollstream.config.logs import LogsConfig
from rollstream.config.mcp import McpServerConfig
from rollstream.config.pipeline import PipelineConfig
from rollstream.config.rewards import Parts, ScorersConfig, named_rewards
from rollstream.config.scheduling import RunnersConfig, SchedulerConfig
from rollstream.config.section import LocalPath, Section
from rollstream.config.tasks import EvalConfig, SourceConfig, StageConfig, TaskSets, as_stages
from rollstream.config.training import TrainingConfig

POLICY = "policy"
"""The name of the model that is being trained, beside the auxiliary ones in `models`."""
SELF_CONTAINED_WORKFLOWS = ("chat", "tools")
"""The workflows that leave every experience to the config's reward, and change neither the task nor the sampling."""


def check_name(name: str) -> str:
    """A run's name goes into keys, paths and actor names, so it holds nothing that any of them would interpret."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise ValueError(f"{name!r} must be 1 to 100 letters, digits, '_', '.' or '-', starting with a letter or digit")
    return name


class Config(Section):
    """A run's validated settings.

    Each key of docs/config.md is an attribute, and each section is a nested object, as in `config.engine.model`: an
    `EngineConfig` for a model, a `StageConfig` for a stage, a `SourceConfig` for a task set, and so on. Those classes
    are public too: import them from `rollstream.config`. Build a config with its keys as keyword arguments, or get that
    of a connected run from `run.config`.
    """

    name: str = "run"
    """The run's name. Runs that share a Redis need different ones."""
    base: LocalPath = Field(Path("."), validate_default=True)
    """Where `file.py:name` and `package.module:name` are looked for. By default, beside the config."""
    dir: LocalPath = Field(None, validate_default=True)
    """The run's folder: archive, checkpoints, logs and the embedded server's data. By default, `runs/NAME`."""
    redis: str = Field("embedded", repr=False)
    """`embedded`, or a redis://, rediss:// or unix:// URL, in which `${NAME}` is an environment variable."""
    ray: str = "local"
    """`local`, or a cluster's address."""
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    """What runners and engines take along to other nodes, and how long they wait for one."""
    seed: int = 0
    """Every sample's seed derives from this and the sample's identity."""
    tasks: TaskSets = []
    """One task set, or a list of them."""
    steps: int | None = Field(None, ge=1)
    """Feed `tasks` until this many steps are sealed."""
    stages: list[StageConfig] = []
    """Instead of `tasks`: stages that follow each other, each with its own tasks and settings."""
    eval: EvalConfig | None = None
    """Eval sets, and when to run them."""
    engine: EngineConfig
    """The model that is being trained."""
    models: dict[str, EngineConfig] = {}
    """Auxiliary models by name, such as a judge. Their weights are never updated."""
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    """How replies are sampled."""
    workflow: str | dict[str, str] = "chat"
    """A built-in, `package.module:name` or `file.py:name`; or a map of names to those, the first the default."""
    environment: Annotated[dict[str, EnvironmentConfig], BeforeValidator(named_environments)] = {}
    """What the [`env` workflow](environments.md) plays: one environment, or a map of names to them."""
    reward: Annotated[dict[str, Parts], BeforeValidator(named_rewards)] = {}
    """Scores what the workflow leaves unscored: one part, a list of parts to add up, or a map of names to those."""
    scorers: ScorersConfig = Field(default_factory=ScorersConfig)
    """The processes that run slow or unsafe rewards."""
    tools: list[str] = []
    """Functions, each `package.module:name` or `file.py:name`, that the `tools` workflow offers the model."""
    mcp_servers: dict[str, McpServerConfig] = {}
    """[MCP servers](mcp.md) by name, whose tools join those of `tools`."""
    cleanup: str | None = None
    """A function of an attempt's id, named like a tool. It runs after every attempt, also one whose runner died."""
    episode_cleanup: str | None = None
    """A function of an [episode's id](episodes.md#sandboxes), named like a tool. It runs once the episode is over."""
    concurrency: int | None = Field(None, ge=1)
    """The most samples of one task that run at once on a runner: 1 is one after another. By default, all."""
    gateway: GatewayConfig | None = None
    """With this section, even an empty `{}`, `run` and `up` start the OpenAI endpoint for outside agents."""
    runners: RunnersConfig = Field(default_factory=RunnersConfig)
    """The processes that run workflows."""
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
    """Timeouts, retries and health."""
    pipeline: PipelineConfig = Field(default_factory=PipelineConfig)
    """From finished samples to the archive."""
    training: TrainingConfig | None = None
    """Declares a trainer. Without it, a run just generates into the archive."""
    logs: LogsConfig = Field(default_factory=LogsConfig)
    """How the services log."""
    _invocation: Invocation = PrivateAttr(default_factory=Invocation)

    @property
    def engines(self) -> dict[str, EngineConfig]:
        """The settings of every model by name: `engine` as `policy`, and those of `models`."""
        return {POLICY: self.engine, **self.models}

    @property
    def plan(self) -> list[StageConfig]:
        """The stages, or `tasks` as a single one."""
        return as_stages(self.tasks, self.steps, self.stages)

    @property
    def sources(self) -> list[SourceConfig]:
        """Every task set and eval set. A run that has any has a feeder."""
        return [*(taskset for stage in self.plan for taskset in stage.tasks), *(self.eval.tasks if self.eval else ())]

    @property
    def needs_scorers(self) -> bool:
        """Whether any part of a reward runs on a scorer."""
        return any(part.where == "scorer" for parts in self.reward.values() for part in parts)

    @model_validator(mode="after")
    def _colocation_takes_turns(self) -> Self:
        in_turns = self.training and self.training.max_staleness == 0 and self.training.sync_every == 1
        if self.engine.colocate and not in_turns:
            raise ValueError("engine.colocate needs `training` with max_staleness: 0 and sync_every: 1")
        if any(model.colocate for model in self.models.values()):
            raise ValueError("only the model under `engine` can colocate")
        return self

    @model_validator(mode="after")
    def _one_choice_of_devices(self) -> Self:
        if any(model.devices is not None for model in self.models.values()):
            raise ValueError("`devices` goes under `engine`, where it lists the GPUs for the engines of every model")
        names = {entry.partition("=")[0] for entry in self.cluster.env}
        if self.engine.devices is not None and "CUDA_VISIBLE_DEVICES" in names:
            raise ValueError("CUDA_VISIBLE_DEVICES in cluster.env would override engine.devices: keep one of them")
        return self

    @model_validator(mode="after")
    def _environments_are_played(self) -> Self:
        workflows = set(workflows_of(self).values())
        if ("env" in workflows) != bool(self.environment):
            raise ValueError("`workflow: env` and the section `environment` go together: set both")
        is_graded = any(one.rewards == "config" for one in self.environment.values())
        if is_graded and not self.reward:
            raise ValueError("`environment.rewards: config` needs a `reward`")
        if workflows == {"env"} and self.reward and not is_graded:
            raise ValueError("the environment gives rewards: drop `reward`, or set `environment.rewards: config`")
        return self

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
        value = fill_url(value)
        if value != "embedded" and not value.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("must be `embedded`, or a redis://, rediss:// or unix:// URL")
        return value

    @model_validator(mode="after")
    def _one_plan(self) -> Self:
        if self.stages and self.tasks:
            raise ValueError("with `stages`, each stage has its own `tasks`: leave out the run's")
        if self.steps and not self.tasks:
            raise ValueError("`steps` counts the steps made from `tasks`; with `stages`, give it in each stage")
        return self


def workflows_of(config: Config) -> dict[str, str]:
    """Return each workflow by name, the default first. A workflow is a built-in's name, or the path of a user's own."""
    return {config.workflow: config.workflow} if isinstance(config.workflow, str) else config.workflow


def workflow_named(config: Config, name: str | None) -> str:
    """Return the workflow of this name, the default for None, or nothing if the config does not list it."""
    workflows = workflows_of(config)
    return workflows.get(name or next(iter(workflows), ""), "")
