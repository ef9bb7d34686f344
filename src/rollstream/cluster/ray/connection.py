"""Actors on Ray. They are detached and named, so they outlive the scheduler that made them."""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

from rollstream.cluster.actors import ActorLostError
from rollstream.cluster.ray.environment import QUIET
from rollstream.errors import UnavailableError, describe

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
    """Join for a moment, from a user's process: Ray ends one that is still joined when its cluster has stopped."""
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


class RayActor:
    def __init__(self, name: str, handle: Any) -> None:
        self.name, self._handle = name, handle

    def call(self, method: str, *args: Any) -> Awaitable[Any]:
        return self._result(self._handle.call.remote(method, args))

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise ActorLostError(f"{self.name} is gone: {_cause(error)}") from None

    async def kill(self) -> None:
        await asyncio.to_thread(ray.kill, self._handle)


class RayDirectory:
    def __init__(self, run: str, run_id: str) -> None:
        self.namespace = f"rollstream-{run}-{run_id}"

    async def find(self, name: str) -> RayActor | None:
        try:
            return RayActor(name, await asyncio.to_thread(ray.get_actor, name, self.namespace))
        except ValueError:
            return None

    async def names(self) -> list[str]:
        found: Any = await asyncio.to_thread(ray.util.list_named_actors, True)
        return [actor["name"] for actor in found if actor["namespace"] == self.namespace]


def _cause(error: RayError) -> str:
    """Ray's account runs to many lines, of which the last says why."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1][:300]
