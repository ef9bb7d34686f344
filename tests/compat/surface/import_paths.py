"""The import paths that releases have offered. Add to these lists, and never take from them."""

from importlib import import_module

_NAMES = {
    "client.batch": "AsyncBatch Batch BatchStatus",
    "client.calls": "AsyncRunnerCall RunnerCall",
    "client.connect": "connect connect_async",
    "client.dataset": "StepDataset",
    "client.opening": "Opening",
    "client.publication": "AsyncPublication Publication",
    "client.reader": "AsyncReader Reader",
    "client.run": "AsyncRun Run",
    "client.step": "MicroBatch Step",
    "client.weights": "Delivery",
    "config.cluster": "ClusterConfig",
    "config.engine": "EngineConfig SamplingConfig",
    "config.gateway": "GatewayConfig",
    "config.logs": "LogsConfig",
    "config.pipeline": "PipelineConfig Use",
    "config.rewards": "RewardConfig ScorersConfig",
    "config.root": "Config",
    "config.scheduling": "DynamicTimeout RunnersConfig SchedulerConfig",
    "config.tasks": "Columns EvalConfig SourceConfig StageConfig TaskSetConfig",
    "config.training": "TrainingConfig",
    "engines.models": "ContextFullError Model Models",
    "engines.vllm_worker": "Extension",
    "errors": "FencedError FormatError InputError PermanentError RollstreamError StoreFullError UnavailableError "
    "WaitTimeoutError",
    "metrics.scores": "Evaluation Score",
    "pipeline.advantages": "dr_grpo grpo rloo",
    "pipeline.operators": "invalid_reward mask_truncated pass_rate shape threshold zero_variance",
    "producers.files": "read_tasks",
    "producers.selectors": "Difficulty EasyToHard Random Sequential Shuffle",
    "rewards.algebra": "symbolic",
    "rewards.answers": "exact math",
    "rewards.form": "format length",
    "rewards.judging": "judge",
    "rewards.programs": "code",
    "stack.start": "start start_async",
    "wire.calls": "Answer",
    "wire.experience": "Experience Group",
    "wire.journal": "Closing Outcome Summary",
    "wire.task": "Sampling Task",
    "workflows.built_in": "chat tools",
    "workflows.chat": "Chat Reply",
    "workflows.context": "Context",
    "workflows.openai_client": "Recording",
    "workflows.tool_calls": "ToolCall",
}
PATHS = [f"rollstream.{module}.{name}" for module, names in _NAMES.items() for name in names.split()]

PACKAGES = ["rollstream", "rollstream.config", "rollstream.rewards", "rollstream.wire"]
"""The packages that also offer some of those names."""

BUILT_BY_USERS = ["Closing", "Experience", "Group", "Sampling", "Step", "Task", *_NAMES["producers.selectors"].split()]
"""The classes whose constructors are pinned. Users get instances of the others from rollstream."""


def resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def find(name):
    """The object at the pinned path that ends in this name."""
    (path,) = [path for path in PATHS if path.endswith(f".{name}")]
    return resolve(path)
