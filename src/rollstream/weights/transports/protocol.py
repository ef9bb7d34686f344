"""The interface of a transport. Both the trainer and the engines see a publication as a folder of safetensors."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

ORPHAN_AGE = 3600.0
"""Seconds after which weights that were never announced are taken for those of a publisher that died."""


class Transport(Protocol):
    """Its methods block."""

    def sending(self, name: str) -> AbstractContextManager[Path]:
        """An empty folder to write into. On leaving, it can be fetched whole, or after an error not at all."""

    def fetching(self, name: str) -> AbstractContextManager[Path]:
        """A folder on this machine, for as long as the context lasts. Raises UnavailableError."""

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        """Remove `drop`, and whatever is old and not in `keep`."""
