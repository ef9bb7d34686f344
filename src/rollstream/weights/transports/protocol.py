"""The interface of a transport. Both the trainer and the engines see a publication as a folder of files."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

ORPHAN_AGE = 3600.0
"""Seconds after which weights that were never announced are assumed to be left by a publisher that died."""


class Transport(Protocol):
    """A way to carry publications, by name, from the trainer to the engines. Its methods block."""

    def sending(self, name: str) -> AbstractContextManager[Path]:
        """Yield an empty folder to write into. Afterwards all of it can be fetched, or after an error none of it."""

    def fetching(self, name: str) -> AbstractContextManager[Path]:
        """Yield the publication as a local folder, which lasts as long as the context. Raises UnavailableError."""

    def has(self, names: Collection[str]) -> bool:
        """Return whether all these publications can still be fetched."""

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        """Delete the publications in `drop`, and any older than `ORPHAN_AGE` that are not in `keep`."""
