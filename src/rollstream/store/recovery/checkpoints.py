"""Checkpoints: Redis hashes, each mirrored to a file in the run's folder. A hash that exists is authoritative."""

import asyncio
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from rollstream.errors import FormatError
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
        return (
            self._check_format({key.decode(): json.loads(value) for key, value in fields.items()}) if fields else None
        )

    def read_mirror(self) -> dict[str, Any] | None:
        """Return the file's state, or None if there is no file. Raises FormatError if it is damaged."""
        if not self._path or not self._path.exists():
            return None
        try:
            text = self._path.read_text("utf-8")
            state = {"url": text.strip()} if self._name == "server" else json.loads(text)
        except ValueError:
            state = None
        if not isinstance(state, dict):
            raise FormatError(f"{self._path} is damaged, and Redis has no copy to mend it from")
        return self._check_format(state)

    def _check_format(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the state without its format version. Raises FormatError if that is too new."""
        formats.CHECKPOINT.check(state.pop("format", 1), f"the {self._name} checkpoint")
        return state

    def _write_mirror(self, state: Mapping[str, Any]) -> None:
        if not self._path:
            return
        whole = {**state, "format": formats.CHECKPOINT.version}
        text = state["url"] if self._name == "server" else json.dumps(whole, indent=2, sort_keys=True)
        data = f"{text}\n".encode()
        with suppress(OSError):
            if self._path.read_bytes() == data:
                return
        try:
            with atomic(self._path) as file:
                file.write(data)
        except OSError as error:
            # The file stays as it was, and resuming from that earlier checkpoint is safe.
            log.warning("cannot write %s, so only Redis has this checkpoint: %s", self._path, error.strerror)
