"""Checkpoints: Redis hashes, each mirrored to a file in the run's folder. A hash that exists is authoritative."""

import asyncio
import json
import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from rollstream.errors import DamagedError, FormatError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.util import formats
from rollstream.util.files import atomic

log = logging.getLogger(__name__)


Name = Literal["explorer", "trainer", "stage", "server", "config"]
FILES: dict[Name, str] = {
    "explorer": "explorer_meta.json",
    "trainer": "trainer_meta.json",
    "stage": "stage_meta.json",
    "server": "explorer_server_url.txt",
    "config": "config.json",
}


def as_fields(state: Mapping[str, Any]) -> dict[str, str]:
    """Encode a checkpoint's state as hash fields: each value as JSON, plus the format version."""
    return {key: json.dumps(value) for key, value in {**state, "format": formats.CHECKPOINT.version}.items()}


def read_file(path: Path, name: Name) -> dict[str, Any] | None:
    """Return the state in a checkpoint's file, or None if there is no file. Raises DamagedError if it is damaged."""
    try:
        text = path.read_text("utf-8-sig")
        state = {"url": text.strip()} if name == "server" else json.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        state = None
    if not isinstance(state, dict) or not (name == "server" or "format" in state):
        raise DamagedError(f"{path} is damaged: it does not hold a checkpoint")
    # Format 1 has no checksum.
    if ("crc32" in state or state.get("format") == 2) and state.pop("crc32", None) != _checksum(state):
        raise DamagedError(f"{path} is damaged: it does not match its checksum")
    return _without_format(state, name)


def peek_config(folder: Path) -> dict[str, Any]:
    """Return a folder's `config` checkpoint, or an empty one if it has none that can be read. This reports no fault."""
    with suppress(FormatError, OSError):
        return read_file(folder / FILES["config"], "config") or {}
    return {}


def write_file(path: Path, name: Name, state: Mapping[str, Any]) -> None:
    """Write a checkpoint's file, unless it has this state already."""
    whole = {**state, "format": formats.CHECKPOINT.version}
    whole["crc32"] = _checksum(json.loads(json.dumps(whole)))
    text = state["url"] if name == "server" else json.dumps(whole, indent=2, sort_keys=True)
    data = f"{text}\n".encode()
    with suppress(OSError):
        if path.read_bytes() == data:
            return
    with atomic(path) as file:
        file.write(data)


def _checksum(state: Mapping[str, Any]) -> int:
    """Return the CRC-32 of a file's values, which does not depend on how they are laid out."""
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _without_format(state: dict[str, Any], name: Name) -> dict[str, Any]:
    """Return the state without its format version. Raises FormatError if that is too new."""
    formats.CHECKPOINT.check(state.pop("format", 1), f"the {name} checkpoint")
    return state


class Checkpoint:
    """One named checkpoint.

    Without `run_dir`, only the hash is written, and the archiver mirrors it. The `server` checkpoint holds only a
    `url`.
    """

    def __init__(self, client: RedisClient, run_dir: Path | None, name: Name) -> None:
        self._client, self._name = client, name
        self._path = run_dir and run_dir / FILES[name]

    async def save(self, state: Mapping[str, Any]) -> None:
        await self._client.run("recovery/checkpoint", {"name": self._name, "fields": as_fields(state)})
        await asyncio.to_thread(self._write_mirror, state)

    async def load(self) -> dict[str, Any] | None:
        """Return the saved state, if any, repairing whichever copy is missing or damaged from the other."""
        if (state := await self.mirror()) is None and (state := self.read_mirror()) is not None:
            await self.save(state)
        return state

    async def mirror(self) -> dict[str, Any] | None:
        """Bring the file up to date with the hash, and return the hash's state, or None if there is no hash."""
        if (state := await self.read_hash()) is not None:
            await asyncio.to_thread(self._write_mirror, state)
        return state

    async def read_hash(self) -> dict[str, Any] | None:
        fields = await self._client.call("HGETALL", self._client.key(Key(f"checkpoint_{self._name}")))
        state = {key.decode(): json.loads(value) for key, value in fields.items()}
        return _without_format(state, self._name) if state else None

    def read_mirror(self) -> dict[str, Any] | None:
        """Return the file's state, or None if there is no file. Raises DamagedError if it is damaged."""
        return read_file(self._path, self._name) if self._path else None

    def _write_mirror(self, state: Mapping[str, Any]) -> None:
        if not self._path:
            return
        try:
            write_file(self._path, self._name, state)
        except OSError as error:
            # The file stays as it was, and resuming from that earlier checkpoint is safe.
            log.warning("cannot write %s, so only Redis has this checkpoint: %s", self._path, error.strerror)
