"""Typed handles of actors, and the interfaces that find and create them. Nothing here depends on Ray."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, cast

from rollstream.cluster.ids import ActorId
from rollstream.errors import RollstreamError

Api = TypeVar("Api", covariant=True)


class ActorLostError(RollstreamError):
    """The actor's process is gone, or cannot be reached."""


class Handle(ABC, Generic[Api]):
    """A handle of an actor whose methods are those of the protocol `Api`.

    `handle.remote.method(...)` sends the call at once. Awaiting it gives the method's result, or raises the method's
    own exception or ActorLostError.
    """

    is_direct = False
    """Whether calls take a connection of the handle's own, on which they cost little."""

    def __init__(self, actor_id: ActorId) -> None:
        self.id = actor_id
        self.remote = cast(Api, _Remote(self._send))

    @abstractmethod
    def _send(self, method: str, /, *args: Any, **kwargs: Any) -> Awaitable[Any]: ...

    @abstractmethod
    async def kill(self) -> None: ...

    async def connect(self) -> "Handle[Api]":
        """Return the best handle for frequent calls from this event loop. Its owner must `disconnect` it."""
        return self

    def disconnect(self) -> None:
        """Close the handle's own connection, if it has one."""


class _Remote:
    def __init__(self, send: Callable[..., Awaitable[Any]]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._send, method)


class Directory(Protocol):
    """Finds a run's actors. The role in an actor's id says which protocol its handle has."""

    async def find(self, actor_id: ActorId) -> Handle[Any] | None: ...


class Factory(Directory, Protocol):
    """Creates and lists a run's actors."""

    async def spawn(self, actor_id: ActorId) -> Handle[Any]:
        """Create an actor, which does nothing until `start` is called on it."""

    async def ids(self) -> list[ActorId]:
        """List every actor of the run that is alive."""
