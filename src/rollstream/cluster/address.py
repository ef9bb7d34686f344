"""The address file, which says where a running stack's own Redis and Ray are.

It holds secrets, so only its owner can read it.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

import msgspec

from rollstream.cluster.identity import is_copy
from rollstream.config.root import Config
from rollstream.errors import FormatError, UnavailableError
from rollstream.util import formats
from rollstream.util.files import atomic


class Address(msgspec.Struct):
    """The contents of the address file."""

    redis: str | None = None
    ray: str | None = None
    ray_environment: dict[str, str] = {}
    """The variables that a process must set, before it imports Ray, to join the cluster."""
    host: str = msgspec.field(default_factory=socket.gethostname)
    format: int = formats.ADDRESS_FILE.version
    supervisor: str | None = None
    """The Unix socket at which the supervisor says why its Redis is silent. Format 1 has none."""
    stopping: bool = False
    """Whether the stack has begun to stop. The dashboard would otherwise take its missing services for a fault."""

    @property
    def is_out_of_reach(self) -> bool:
        """Whether the Redis is on a Unix socket of another machine."""
        path = self.redis.removeprefix("unix://") if self.redis and self.redis.startswith("unix://") else None
        return bool(path and self.host != socket.gethostname() and not os.path.exists(path))


def address_file(config: Config) -> Path:
    return config.dir / "address.json"


def write_address(config: Config, address: Address) -> None:
    with atomic(address_file(config), mode=0o600) as file:
        file.write(msgspec.json.encode(address))


def read_address(config: Config) -> Address:
    """Read the run's address file, or return an empty `Address` if there is none or it is another folder's."""
    path = address_file(config)
    if is_copy(config.dir):
        return Address()
    try:
        address = msgspec.json.decode(path.read_bytes(), type=Address)
    except FileNotFoundError:
        with suppress(OSError):
            os.listdir(config.dir)  # NFS remembers for a minute that a file was missing, unless its folder is read.
        return Address()
    except OSError as error:
        raise UnavailableError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    formats.ADDRESS_FILE.check(address.format, path)
    return address


def resolve(config: Config) -> Config:
    """Return the config with `embedded` and `local` replaced by the running stack's addresses, if it has them."""
    address = read_address(config)
    redis = address.redis if config.redis == "embedded" and not address.is_out_of_reach else None
    ray = address.ray if config.ray == "local" else None
    return config.model_copy(update={"redis": redis or config.redis, "ray": ray or config.ray})


def not_up(config: Config) -> UnavailableError:
    """Return the error for a run whose embedded Redis `resolve` does not find."""
    if (address := read_address(config)).is_out_of_reach:
        return UnavailableError(
            f"run {config.name!r} was started on {address.host} for that machine only: use `rollstream up --listen`"
        )
    return UnavailableError(f"run {config.name!r} is not up in {config.dir}: start it with `rollstream up`")
