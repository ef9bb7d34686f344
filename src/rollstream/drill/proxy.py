"""A proxy in front of Redis that can drop replies, so that a command runs and its sender never learns of it."""

import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

Endpoint = Path | int
"""A Unix socket, or a TCP port on loopback."""


class Proxy:
    """A proxy between two endpoints. It runs on threads, so it works while its owner's event loop is blocked."""

    def __init__(self, address: Endpoint, server: Endpoint) -> None:
        self.address = address
        """Where the proxy listens. Port 0 becomes a free port once it does."""
        self.server = server
        """Where new connections go. Those that are open stay with their server."""
        self.dropping = False
        """Whether each reply is discarded and its connection closed."""
        self.dropped = 0

    @property
    def url(self) -> str:
        return f"unix://{self.address}" if isinstance(self.address, Path) else f"redis://127.0.0.1:{self.address}"

    def __enter__(self) -> Self:
        self._listener, name = _socket_for(self.address)
        self._listener.bind(name)
        self._listener.listen(256)
        self.address = self.address or self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        _shut_down(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        server, name = _socket_for(self.server)
        with client, server, suppress(OSError):
            server.connect(name)
            commands = threading.Thread(target=self._forward, args=(client, server, False), daemon=True)
            commands.start()
            self._forward(server, client, True)
            commands.join()

    def _forward(self, source: socket.socket, sink: socket.socket, replies: bool) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if replies and self.dropping:
                    self.dropped += 1
                    break
                sink.sendall(data)
        _shut_down(source)
        _shut_down(sink)


def _socket_for(endpoint: Endpoint) -> tuple[socket.socket, str | tuple[str, int]]:
    """Return a new socket of an endpoint's family, and the name to bind or connect it to."""
    if isinstance(endpoint, Path):
        return socket.socket(socket.AF_UNIX), str(endpoint)
    made = socket.socket()
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made, ("127.0.0.1", endpoint)


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
