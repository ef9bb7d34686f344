"""Liveness probes, which use Redis's PING over a Unix socket so that one prober serves Redis and our own processes.

A process answers from its event loop, and without asking Redis, so an outage of Redis silences no other process.
"""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

VARIABLE = "ROLLSTREAM_PROBE_SOCKET"
"""The environment variable that tells a service where to answer probes."""

READY = b"+PONG\r\n"
STARTING = b"-STARTING\r\n"
_SCRIPT_RUNNING = b"-BUSY"


class Prober:
    """Probes one process without ever blocking. At most one probe is outstanding."""

    def __init__(self, path: Path, password: str | None = None) -> None:
        self._path = path
        # Redis refuses a client that lacks the password even while a script runs, which would pass for an answer.
        self._probe = f"AUTH {password}\r\nPING\r\n".encode() if password else b"PING\r\n"
        self._connection: socket.socket | None = None

    def poll(self) -> bytes | None:
        """Return the answer to the last probe if it has come, and send the next."""
        try:
            if self._connection:
                if not (answer := self._connection.recv(4096)):
                    raise ConnectionResetError
            else:
                answer, self._connection = None, socket.socket(socket.AF_UNIX)
                self._connection.setblocking(False)
                if self._connection.connect_ex(str(self._path)):
                    raise ConnectionRefusedError
            self._connection.send(self._probe)
        except BlockingIOError:
            return None
        except OSError:
            self.close()
            return None
        # Redis says BUSY to every client for as long as a script runs, which may be for ever.
        return None if not answer or _SCRIPT_RUNNING in answer else answer

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def is_taken(path: Path) -> bool:
    """Return whether a living process, even a frozen one, listens at `path`."""
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        return client.connect_ex(str(path)) in (0, errno.EAGAIN)


def listen(path: Path) -> socket.socket:
    """Return a socket that listens for probes at `path`, in place of any that an earlier process left there."""
    path.unlink(missing_ok=True)
    server = socket.create_server(str(path), family=socket.AF_UNIX)
    server.setblocking(False)
    return server


async def answer_probes(server: socket.socket, answer: Callable[[], Awaitable[bytes]]) -> NoReturn:
    """Answer each probe with the result of `answer`, until cancelled."""
    loop, connections = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    async def serve(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while await loop.sock_recv(connection, 4096):
                await loop.sock_sendall(connection, await answer())

    try:
        while True:
            connection, _ = await loop.sock_accept(server)
            connections.add(task := asyncio.create_task(serve(connection)))
            task.add_done_callback(connections.discard)
    finally:
        for task in connections:
            task.cancel()
