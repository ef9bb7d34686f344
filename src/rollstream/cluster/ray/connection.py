"""Connects to a Ray cluster, and finds and calls a run's actors on it.

The actors are detached and named, so they outlive the scheduler that made them.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rollstream.cluster import direct
from rollstream.cluster.handles import ActorLostError, Handle
from rollstream.cluster.ids import ActorId
from rollstream.cluster.ray.environment import QUIET
from rollstream.errors import FormatError, UnavailableError, describe

for _name, _value in QUIET.items():
    os.environ.setdefault(_name, _value)

import ray as ray  # noqa: E402
from ray.exceptions import RayError, RayTaskError  # noqa: E402

_joining = threading.Lock()


def join(address: str) -> None:
    """Connect this process to a cluster that exists. It never starts one."""
    if address == "local":
        raise UnavailableError("this run's Ray is not running: start it with `rollstream up`")
    try:
        if not ray.is_initialized():
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise UnavailableError(f"cannot join Ray at {address}: {describe(error)}") from None


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Connect a user's process for the length of a block. Ray would end one still connected when its cluster stops."""
    with _joining:
        if ray.is_initialized():
            yield
            return
        # Ray reads the token once in a process, and each local stack has a new one.
        tokens = ray._raylet.AuthenticationTokenLoader.instance()  # type: ignore[attr-defined]
        tokens.reset_cache()
        try:
            join(address)
            yield
        finally:
            ray.shutdown()
            tokens.reset_cache()


class RayActor(Handle[Any]):
    """A handle of a runner or an engine on Ray."""

    def __init__(self, actor_id: ActorId, handle: Any) -> None:
        super().__init__(actor_id)
        self._handle = handle

    def _send(self, method: str, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        return self._result(self._handle.call.remote(method, args, kwargs))

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise ActorLostError(f"{self.id} is gone: {_cause(error)}") from None

    async def connect(self) -> Handle[Any]:
        return await direct.connect(self)

    async def kill(self) -> None:
        await asyncio.to_thread(ray.kill, self._handle)


class RayDirectory:
    """Finds a run's actors by name, in the run's own Ray namespace."""

    def __init__(self, run: str, run_id: str) -> None:
        self.namespace = f"rollstream-{run}-{run_id}"

    async def find(self, actor_id: ActorId) -> RayActor | None:
        try:
            return RayActor(actor_id, await asyncio.to_thread(ray.get_actor, str(actor_id), self.namespace))
        except ValueError:
            return None

    async def ids(self) -> list[ActorId]:
        return await asyncio.to_thread(actors_in, self.namespace)


def actors_in(namespace: str) -> list[ActorId]:
    """List the living runners and engines in a run's namespace. It blocks."""
    found: Any = ray.util.list_named_actors(True)
    ids = []
    for actor in found:
        if actor["namespace"] == namespace:
            with suppress(FormatError):  # Someone else's actor must not stop the run.
                ids.append(ActorId.parse(actor["name"]))
    return ids


def _cause(error: RayError) -> str:
    """Return the last line of Ray's long error message, which is the one that gives the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1][:300]
