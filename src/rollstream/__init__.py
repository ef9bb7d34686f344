"""A durable rollout service for LLM reinforcement learning.

The names exported here are the public Python API, which docs/api.md describes. Every other module is internal. Each
name is imported on first use, so that `import rollstream` costs neither Ray nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollstream import _moved
from rollstream.util.tuning import gc_paused as _gc_paused

if TYPE_CHECKING:
    from rollstream import errors as errors
    from rollstream import rewards as rewards
    from rollstream.client.batch import AsyncBatch as AsyncBatch
    from rollstream.client.batch import Batch as Batch
    from rollstream.client.batch import BatchStatus as BatchStatus
    from rollstream.client.calls import AsyncRunnerCall as AsyncRunnerCall
    from rollstream.client.calls import RunnerCall as RunnerCall
    from rollstream.client.collate import collate as collate
    from rollstream.client.connect import connect as connect
    from rollstream.client.connect import connect_async as connect_async
    from rollstream.client.dataset import StepDataset as StepDataset
    from rollstream.client.forward.logprob_gap import mismatch as mismatch
    from rollstream.client.forward.renormalise import sampler_logprobs as sampler_logprobs
    from rollstream.client.forward.route_replay import replay_routes as replay_routes
    from rollstream.client.opening import Opening as Opening
    from rollstream.client.publication import AsyncPublication as AsyncPublication
    from rollstream.client.publication import Publication as Publication
    from rollstream.client.reader import AsyncReader as AsyncReader
    from rollstream.client.reader import Reader as Reader
    from rollstream.client.run import AsyncRun as AsyncRun
    from rollstream.client.run import Run as Run
    from rollstream.client.step import MicroBatch as MicroBatch
    from rollstream.client.step import Step as Step
    from rollstream.config import Config as Config
    from rollstream.engines.models import Model as Model
    from rollstream.engines.models import Models as Models
    from rollstream.engines.protocol import Constraint as Constraint
    from rollstream.engines.protocol import Engine as Engine
    from rollstream.engines.protocol import EngineInfo as EngineInfo
    from rollstream.engines.protocol import Request as Request
    from rollstream.episodes.journal.steps import recorded as recorded
    from rollstream.errors import RollstreamError as RollstreamError
    from rollstream.monitoring.scores import Evaluation as Evaluation
    from rollstream.monitoring.scores import Score as Score
    from rollstream.producers.sources.reader import read_tasks as read_tasks
    from rollstream.rendering.tool_calls import ToolCall as ToolCall
    from rollstream.stack.start import start as start
    from rollstream.stack.start import start_async as start_async
    from rollstream.weights.publisher import Delivery as Delivery
    from rollstream.wire import Experience as Experience
    from rollstream.wire import Group as Group
    from rollstream.wire import Sampling as Sampling
    from rollstream.wire import Task as Task
    from rollstream.wire.calls import Answer as Answer
    from rollstream.wire.journal import Closing as Closing
    from rollstream.wire.journal import Outcome as Outcome
    from rollstream.wire.journal import Summary as Summary
    from rollstream.wire.media import Media as Media
    from rollstream.wire.media import ProcessorSpec as ProcessorSpec
    from rollstream.wire.media import image as image
    from rollstream.wire.tokens import Scores as Scores
    from rollstream.wire.tokens import Tokens as Tokens
    from rollstream.workflows.agent_command import AgentResult as AgentResult
    from rollstream.workflows.chat import Chat as Chat
    from rollstream.workflows.chat import Reply as Reply
    from rollstream.workflows.context import Context as Context
    from rollstream.workflows.openai_client import Recording as Recording

_EXPORTS = {
    "AgentResult": "rollstream.workflows.agent_command",
    "Answer": "rollstream.wire.calls",
    "AsyncBatch": "rollstream.client.batch",
    "AsyncPublication": "rollstream.client.publication",
    "AsyncReader": "rollstream.client.reader",
    "AsyncRun": "rollstream.client.run",
    "AsyncRunnerCall": "rollstream.client.calls",
    "Batch": "rollstream.client.batch",
    "BatchStatus": "rollstream.client.batch",
    "Chat": "rollstream.workflows.chat",
    "Closing": "rollstream.wire.journal",
    "Config": "rollstream.config",
    "Constraint": "rollstream.engines.protocol",
    "Context": "rollstream.workflows.context",
    "Delivery": "rollstream.weights.publisher",
    "Engine": "rollstream.engines.protocol",
    "EngineInfo": "rollstream.engines.protocol",
    "Evaluation": "rollstream.monitoring.scores",
    "Experience": "rollstream.wire",
    "Group": "rollstream.wire",
    "Media": "rollstream.wire.media",
    "MicroBatch": "rollstream.client.step",
    "Model": "rollstream.engines.models",
    "Models": "rollstream.engines.models",
    "Opening": "rollstream.client.opening",
    "Outcome": "rollstream.wire.journal",
    "ProcessorSpec": "rollstream.wire.media",
    "Publication": "rollstream.client.publication",
    "Reader": "rollstream.client.reader",
    "Recording": "rollstream.workflows.openai_client",
    "Reply": "rollstream.workflows.chat",
    "Request": "rollstream.engines.protocol",
    "RollstreamError": "rollstream.errors",
    "Run": "rollstream.client.run",
    "RunnerCall": "rollstream.client.calls",
    "Sampling": "rollstream.wire",
    "Score": "rollstream.monitoring.scores",
    "Scores": "rollstream.wire.tokens",
    "Step": "rollstream.client.step",
    "StepDataset": "rollstream.client.dataset",
    "Summary": "rollstream.wire.journal",
    "Task": "rollstream.wire",
    "Tokens": "rollstream.wire.tokens",
    "ToolCall": "rollstream.rendering.tool_calls",
    "collate": "rollstream.client.collate",
    "connect": "rollstream.client.connect",
    "connect_async": "rollstream.client.connect",
    "image": "rollstream.wire.media",
    "mismatch": "rollstream.client.forward.logprob_gap",
    "read_tasks": "rollstream.producers.sources.reader",
    "recorded": "rollstream.episodes.journal.steps",
    "replay_routes": "rollstream.client.forward.route_replay",
    "sampler_logprobs": "rollstream.client.forward.renormalise",
    "start": "rollstream.stack.start",
    "start_async": "rollstream.stack.start",
}
_SUBMODULES = ("errors", "rewards")
# These names import openai and torch, which `from rollstream import *` must not need.
_NEED_EXTRAS = ("Recording", "StepDataset", "replay_routes", "sampler_logprobs")

__all__ = [name for name in (*_EXPORTS, *_SUBMODULES) if name not in _NEED_EXTRAS]

_moved.install()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"rollstream.{name}")
    if name in _EXPORTS:
        with _gc_paused():  # Collections would take a seventh of the import's time, and free little.
            module = import_module(_EXPORTS[name])
        # The name is cached, since a workflow may look up `rs.Experience` for every sample.
        return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'rollstream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
