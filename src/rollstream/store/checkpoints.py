"""Checkpoints: Redis hashes, each mirrored to a JSON file in the run's folder. Redis is the truth while it has one."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollstream.errors import FormatError
from rollstream.files import atomic
from rollstream.store.link import Link

FORMAT = 1


class Checkpoint:
    def __init__(self, link: Link, run_dir: Path | None, name: str) -> None:
        """`name` is `explorer`, `trainer` or `stage`. Without the folder, only the hash is kept."""
        self._link, self._name = link, name
        self._path = run_dir and run_dir / f"{name}_meta.json"

    async def save(self, state: Mapping[str, Any]) -> None:
        state = {**state, "format": FORMAT}
        fields = {key: json.dumps(value) for key, value in state.items()}
        await self._link.run("checkpoint", {"name": self._name, "fields": fields})
        await asyncio.to_thread(self._mirror, state)

    async def load(self) -> dict[str, Any] | None:
        """The saved state, mending whichever copy is missing or damaged from the other."""
        fields = await self._link.call("HGETALL", self._link.key(f"checkpoint_{self._name}"))
        state = {key.decode(): json.loads(value) for key, value in fields.items()} or self._read_mirror()
        if state is None:
            return None
        if (found := state.pop("format", FORMAT)) > FORMAT:
            raise FormatError(f"the {self._name} checkpoint has format {found} and this release reads up to {FORMAT}")
        await self.save(state)
        return state

    def _mirror(self, state: Mapping[str, Any]) -> None:
        if self._path:
            with atomic(self._path) as file:
                file.write(json.dumps(state, indent=2).encode() + b"\n")

    def _read_mirror(self) -> dict[str, Any] | None:
        if not self._path or not self._path.exists():
            return None
        try:
            state = json.loads(self._path.read_bytes())
        except ValueError:
            state = None
        if not isinstance(state, dict):
            raise FormatError(f"{self._path} is damaged, and Redis has no copy to mend it from")
        return state
