"""Calls to an actor on the same machine over a Unix socket, at about a tenth of the time and CPU of a Ray call.

The socket is in Linux's abstract namespace, so no other machine can reach it and a killed actor leaves no file. Any
local process can connect to such a socket, so neither end unpickles anything until the other has shown its secret. A
caller gets the secrets from the actor, through the cluster's own authenticated calls.
"""

import asyncio
import itertools
import pickle
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from typing import Any, NamedTuple

from rollstream.cluster.handles import ActorLostError, Handle
from rollstream.errors import RollstreamError, describe

Dispatch = Callable[[str, tuple[Any, ...], dict[str, Any]], Coroutine[Any, Any, Any]]
"""A function that runs an actor's method, given its name and its arguments."""

_HEADER = struct.Struct("<QQ")
"""The start of a message: the number of its call, and the size of the pickle that follows."""
_SECRET_BYTES = 32
_READ_BUFFER_BYTES = 1 << 22
_HANDSHAKE_SECONDS = 30.0
"""How long a caller waits for the secret. A dead actor's socket stays open if a child that it forked lives on."""


class Endpoint(NamedTuple):
    """Where an actor listens, and the secret that each end shows."""

    path: str
    caller_secret: bytes
    actor_secret: bytes


class DirectListener:
    """An actor's end of its direct connections. Calls start in the order in which they were sent, and run at once."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self._server: asyncio.Server | None = None
        self._opening = asyncio.Lock()
        self._calls: set[asyncio.Task[None]] = set()
        path = f"\0rollstream-{secrets.token_hex(16)}"
        self._endpoint = Endpoint(path, secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES))

    async def open(self) -> Endpoint | None:
        """Start to listen, unless it does already. Returns None where the system has no abstract sockets."""
        async with self._opening:
            with suppress(OSError):
                self._server = self._server or await asyncio.start_unix_server(
                    self._serve, self._endpoint.path, limit=_READ_BUFFER_BYTES, backlog=socket.SOMAXCONN
                )
        return self._endpoint if self._server else None

    def close(self) -> None:
        """Accept no more connections."""
        if self._server:
            self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            await _expect(reader, self._endpoint.caller_secret)
            writer.write(self._endpoint.actor_secret)
            while True:
                self._calls.add(call := asyncio.create_task(self._answer(writer, *await _read(reader))))
                call.add_done_callback(self._calls.discard)

    async def _answer(self, writer: asyncio.StreamWriter, number: int, call: bytes) -> None:
        try:
            try:
                answer = _pickled((await self._dispatch(*pickle.loads(call)), None))
            except RollstreamError as error:
                answer = _pickled((None, error))
        except (Exception, asyncio.CancelledError) as error:  # The caller would wait for ever without an answer.
            answer = _pickled((None, RollstreamError(describe(error))))
        _write(writer, number, answer)


class DirectActor(Handle[Any]):
    """A handle whose calls take a direct connection. Once that has ended, every call raises ActorLostError."""

    is_direct = True

    def __init__(self, actor: Handle[Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(actor.id)
        self._actor, self._writer = actor, writer
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[Any]] = {}
        self._loss = ""
        self._receiving = asyncio.create_task(self._receive(reader))

    def _send(self, method: str, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        answer: asyncio.Future[Any] = self._receiving.get_loop().create_future()
        if self._loss:
            answer.set_exception(ActorLostError(self._loss))
        else:
            _write(self._writer, number := next(self._numbers), _pickled((method, args, kwargs)))
            self._unanswered[number] = answer
        return answer

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                number, message = await _read(reader)
                result, error = pickle.loads(message)
                if not (answer := self._unanswered.pop(number)).done():
                    answer.set_exception(error) if error else answer.set_result(result)
        except Exception as error:
            loss = f"the connection to {self.id} broke: {describe(error)}"
        try:
            # Only the cluster knows why an actor died, such as that its node ran out of memory.
            await self._actor.remote.endpoint()
        except RollstreamError as error:
            loss = str(error)
        finally:
            self._end(loss)

    def disconnect(self) -> None:
        self._end(f"{self.id} is gone")
        self._receiving.cancel()

    def _end(self, loss: str) -> None:
        self._loss = self._loss or loss
        self._writer.transport.abort()
        while self._unanswered:
            if not (answer := self._unanswered.popitem()[1]).done():
                answer.set_exception(ActorLostError(self._loss))

    async def kill(self) -> None:
        await self._actor.kill()


async def connect(actor: Handle[Any]) -> Handle[Any]:
    """Return a direct handle of an actor whose `endpoint` is `DirectListener.open`, or `actor` if none connects."""
    if not (endpoint := await actor.remote.endpoint()):
        return actor
    # The socket is made here, since uvloop, which Ray uses if it is installed, cannot connect to an abstract path.
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(endpoint.path):
        connection.close()
        return actor
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_READ_BUFFER_BYTES)
    try:
        writer.write(endpoint.caller_secret)
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await _expect(reader, endpoint.actor_secret)
    except BaseException as error:
        writer.close()
        if isinstance(error, OSError | EOFError):
            return actor
        raise
    return DirectActor(actor, reader, writer)


async def _expect(reader: asyncio.StreamReader, secret: bytes) -> None:
    if not secrets.compare_digest(await reader.readexactly(_SECRET_BYTES), secret):
        raise PermissionError("the other end has the wrong secret")


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


async def _read(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return number, await reader.readexactly(size)


def _write(writer: asyncio.StreamWriter, number: int, message: bytes) -> None:
    """Send a message without waiting. The buffer needs no limit, since it holds only calls that are being awaited."""
    if not writer.is_closing():
        writer.write(_HEADER.pack(number, len(message)) + message)
