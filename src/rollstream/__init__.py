"""A durable rollout service for LLM reinforcement learning.

Names are imported on first use, so that `import rollstream` costs neither Ray nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollstream import rewards as rewards
    from rollstream.client.connect import connect as connect
    from rollstream.client.connect import connect_async as connect_async
    from rollstream.client.step import Step as Step
    from rollstream.config import Config as Config
    from rollstream.errors import RollstreamError as RollstreamError
    from rollstream.producers.files import read_tasks as read_tasks
    from rollstream.stack.start import start as start
    from rollstream.stack.start import start_async as start_async
    from rollstream.wire import Experience as Experience
    from rollstream.wire import Group as Group
    from rollstream.wire import Task as Task
    from rollstream.wire.journal import Closing as Closing
    from rollstream.workflows.context import Context as Context

_HOMES = {
    "Closing": "wire.journal",
    "Config": "config",
    "Context": "workflows.context",
    "Experience": "wire",
    "Group": "wire",
    "RollstreamError": "errors",
    "Step": "client.step",
    "Task": "wire",
    "connect": "client.connect",
    "connect_async": "client.connect",
    "read_tasks": "producers.files",
    "start": "stack.start",
    "start_async": "stack.start",
}
_MODULES = ("errors", "rewards")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"rollstream.{name}")
    if name in _HOMES:
        # Kept, since a workflow may look up `rs.Experience` for every sample.
        return globals().setdefault(name, getattr(import_module(f"rollstream.{_HOMES[name]}"), name))
    raise AttributeError(f"module 'rollstream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
