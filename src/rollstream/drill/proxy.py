"""A proxy in front of Redis that can drop replies, so that a command runs and its sender never learns of it."""

import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self


class Proxy:
    """A proxy between two Unix sockets. It runs on threads, so it works while its owner's event loop is blocked."""

    def __init__(self, path: Path, server: Path) -> None:
        self._path, self._server = path, server
        self.url = f"unix://{path}"
        self.dropping = False
        """Whether each reply is discarded and its connection closed."""
        self.dropped = 0

    def __enter__(self) -> Self:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._path))
        self._listener.listen(256)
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
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(str(self._server))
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


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
