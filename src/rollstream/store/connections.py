"""Sends one command on a connection of its own. redis-py connects and parses, but its pool and client are left out:
their locks, events and metrics cost several times what a short command does.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Connection, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

_TIMEOUT = 15


class Connections:
    def __init__(self, url: str) -> None:
        """Raises ValueError for what is not a Redis URL."""
        self._client = Redis.from_url(
            url, protocol=2, retry=Retry(NoBackoff(), 0), socket_connect_timeout=3, socket_read_size=1 << 20
        )
        settings = self._client.connection_pool.connection_kwargs
        # redis-py's own timeout starts a task for each write, and before Python 3.12 can swallow a cancellation.
        self._timeout, settings["socket_timeout"] = settings.get("socket_timeout") or _TIMEOUT, None
        self._all: list[Connection] = []
        self._idle: list[Connection] = []

    async def execute(self, command: Sequence[Any]) -> Any:
        if not self._idle:
            self._all.append(self._client.connection_pool.make_connection())
            self._idle.append(self._all[-1])
        connection = self._idle.pop()
        try:
            async with asyncio.timeout(self._timeout):
                if connection.is_connected and await _is_stale(connection):
                    await connection.disconnect(nowait=True)
                await connection.send_packed_command(_pack(command), check_health=False)
                return await self._client.parse_response(connection, command[0])
        except BaseException as error:
            # After anything but a whole reply, the next command could be given the answer to this one.
            if not isinstance(error, exceptions.ResponseError) or isinstance(error, exceptions.ReadOnlyError):
                await connection.disconnect(nowait=True)
            if isinstance(error, TimeoutError):
                raise exceptions.TimeoutError(f"no answer within {self._timeout:g} s") from None
            raise
        finally:
            self._idle.append(connection)

    async def close(self) -> None:
        for connection in self._all:
            await connection.disconnect()
        await self._client.aclose()


def _pack(command: Sequence[Any]) -> bytes:
    """Copies each payload once, where hiredis would three times."""
    words = (*command[0].split(), *command[1:])  # As redis-py names them: "CONFIG GET".
    parts: list[bytes | memoryview] = [b"*%d\r\n" % len(words)]
    for word in words:
        data = word if isinstance(word, bytes | memoryview) else str(word).encode()
        parts += b"$%d\r\n" % len(data), data, b"\r\n"
    return b"".join(parts)


async def _is_stale(connection: Connection) -> bool:
    """Whether the server hung up while it lay idle, which loses nothing."""
    try:
        return await connection.can_read()
    except exceptions.ConnectionError:
        return True
