"""`up --listen`: the address at which other hosts reach this one, and the secrets that they need."""

import ipaddress
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from rollstream.errors import InputError
from rollstream.util import formats
from rollstream.util.files import atomic


class Listening(msgspec.Struct):
    """The address and secrets of a stack that serves other hosts.

    They are kept in the run's folder, so that a client that outlives a restart finds the same port and password.
    """

    host: str = ""
    port: int = 0
    """The embedded Redis's port."""
    password: str = msgspec.field(default_factory=lambda: secrets.token_hex(32))
    """The embedded Redis's password."""
    token: str = msgspec.field(default_factory=lambda: secrets.token_hex(32))
    """Ray's authentication token."""
    format: int = formats.SECRETS_FILE.version

    @property
    def redis_url(self) -> str:
        return f"redis://:{self.password}@{self.host}:{self.port}"


def prepare(folder: Path, host: str) -> Listening:
    """Load or create the run's secrets, choose a port on `host` (the last one, if it is free), and save both."""
    path = folder / "secrets.json"
    try:
        listening = msgspec.json.decode(path.read_bytes(), type=Listening)
    except (FileNotFoundError, msgspec.DecodeError):
        listening = Listening()
    formats.SECRETS_FILE.check(listening.format, path)
    listening.host, listening.port = host, _free_port(host, listening.port)
    with atomic(path, mode=0o600) as file:
        file.write(msgspec.json.encode(listening))
    return listening


def own_address(given: str | None) -> str:
    """Return this machine's IPv4 address for the given interface, host name or address. It is never loopback.

    By default it is the address of this host's name, or else of the first interface that other hosts can reach.
    """
    interfaces = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    external = [address for found in interfaces.values() for address in found if _is_external(address)]
    named = interfaces.get(given or "", [])
    with suppress(OSError, UnicodeError):
        named = named or [socket.gethostbyname(given or socket.gethostname())]
    if found := [address for address in named if address in external] or ([] if given else external):
        return found[0]
    if not external:
        raise InputError("this machine has no IPv4 address but loopback, so no other host could reach it")
    raise InputError(f"--host {given} is not among the addresses that others can reach: {', '.join(external)}")


def _is_external(address: str) -> bool:
    return not ipaddress.ip_address(address).is_loopback


def _free_port(host: str, preferred: int) -> int:
    with suppress(OSError), socket.create_server((host, preferred)) as server:
        return int(server.getsockname()[1])
    with socket.create_server((host, 0)) as server:
        return int(server.getsockname()[1])
