"""The run's config: one pydantic model for each section of the YAML file."""

from rollstream.config.cluster import ClusterConfig
from rollstream.config.engine import EngineConfig, SamplingConfig
from rollstream.config.environment import EnvironmentConfig
from rollstream.config.gateway import GatewayConfig
from rollstream.config.logs import LogsConfig
from rollstream.config.mcp import McpServerConfig
from rollstream.config.pipeline import PipelineConfig, Use
from rollstream.config.read import ConfigSource, load_config
from rollstream.config.rewards import RewardConfig, ScorersConfig
from rollstream.config.root import Config
from rollstream.config.scheduling import DynamicTimeout, RunnersConfig, SchedulerConfig
from rollstream.config.tasks import Columns, EvalConfig, SourceConfig, StageConfig, TaskSetConfig
from rollstream.config.training import TrainingConfig

__all__ = [
    "ClusterConfig",
    "Columns",
    "Config",
    "ConfigSource",
    "DynamicTimeout",
    "EngineConfig",
    "EnvironmentConfig",
    "EvalConfig",
    "GatewayConfig",
    "LogsConfig",
    "McpServerConfig",
    "PipelineConfig",
    "RewardConfig",
    "RunnersConfig",
    "SamplingConfig",
    "SchedulerConfig",
    "ScorersConfig",
    "SourceConfig",
    "StageConfig",
    "TaskSetConfig",
    "TrainingConfig",
    "Use",
    "load_config",
]
