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
    """Kept in the run's folder, so that a client which sits through a restart finds the same port and password."""

    host: str = ""
    port: int = 0
    password: str = msgspec.field(default_factory=lambda: secrets.token_hex(32))
    token: str = msgspec.field(default_factory=lambda: secrets.token_hex(32))
    format: int = formats.SECRETS_FILE.version

    @property
    def redis_url(self) -> str:
        return f"redis://:{self.password}@{self.host}:{self.port}"


def prepare(folder: Path, host: str) -> Listening:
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
    """The IPv4 address of the interface, name or address given; by default, of this host's name."""
    interfaces = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    outward = [address for found in interfaces.values() for address in found if _is_outward(address)]
    named = interfaces.get(given or "", [])
    with suppress(OSError, UnicodeError):
        named = named or [socket.gethostbyname(given or socket.gethostname())]
    if found := [address for address in named if address in outward] or ([] if given else outward):
        return found[0]
    if not outward:
        raise InputError("this machine has no IPv4 address but loopback, so no other host could reach it")
    raise InputError(f"--host {given} is not among the addresses that others can reach: {', '.join(outward)}")


def _is_outward(address: str) -> bool:
    return not ipaddress.ip_address(address).is_loopback


def _free_port(host: str, preferred: int) -> int:
    with suppress(OSError), socket.create_server((host, preferred)) as server:
        return int(server.getsockname()[1])
    with socket.create_server((host, 0)) as server:
        return int(server.getsockname()[1])
