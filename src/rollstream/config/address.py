"""Where a running stack's own Redis and Ray are. It holds secrets, so only its owner can read the file."""

from pathlib import Path

import msgspec

from rollstream.config.root import Config
from rollstream.errors import FormatError
from rollstream.files import atomic

FORMAT = 1


class Address(msgspec.Struct):
    redis: str | None = None
    ray: str | None = None
    ray_environment: dict[str, str] = {}
    """What a process needs in its environment, before it imports Ray, to join."""
    format: int = FORMAT


def address_file(config: Config) -> Path:
    return config.dir / "address.json"


def write_address(config: Config, address: Address) -> None:
    with atomic(address_file(config), mode=0o600) as file:
        file.write(msgspec.json.encode(address))


def read_address(config: Config) -> Address:
    path = address_file(config)
    try:
        address = msgspec.json.decode(path.read_bytes(), type=Address)
    except FileNotFoundError:
        return Address()
    except msgspec.DecodeError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    if address.format > FORMAT:
        raise FormatError(f"{path} has format {address.format} and this release reads up to {FORMAT}")
    return address


def resolve(config: Config) -> Config:
    """The config with `embedded` and `local` replaced by the running stack's addresses, where it has them."""
    address = read_address(config)
    redis = address.redis if config.redis == "embedded" else None
    ray = address.ray if config.ray == "local" else None
    return config.model_copy(update={"redis": redis or config.redis, "ray": ray or config.ray})
