"""How a checkpoint gets from the trainer to the engines. To both ends it is a folder of safetensors."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rollstream.errors import UnavailableError
from rollstream.files import sync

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


@dataclass(frozen=True)
class Route:
    """Where a run's transports keep things."""

    folder: Path | None
    run: str
    run_id: str

    def transport(self, kind: str) -> Transport:
        if kind == "ray":
            from rollstream.engines.ray_transport import RayTransport

            return RayTransport(self.run, self.run_id)
        if self.folder is None:
            raise UnavailableError("the `folder` transport needs the run's folder: connect by config, or give `dir`")
        return FolderTransport(self.folder / "weights")


class FolderTransport:
    def __init__(self, root: Path) -> None:
        self._root = root

    @contextmanager
    def sending(self, name: str) -> Iterator[Path]:
        draft = self._root / f".{name}"
        draft.mkdir(parents=True)
        try:
            yield draft
            for path in (*draft.iterdir(), draft):
                sync(path)
            os.rename(draft, self._root / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync(self._root)

    @contextmanager
    def fetching(self, name: str) -> Iterator[Path]:
        if not (folder := self._root / name).is_dir():
            raise UnavailableError(
                f"{folder} is not there for the engine; where nodes share no disk, set `training.transport: ray`"
            )
        yield folder

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        for path in self._root.glob("*"):
            with suppress(FileNotFoundError):
                if path.name in drop or (path.name not in keep and path.stat().st_mtime < time.time() - ORPHAN_AGE):
                    shutil.rmtree(path, ignore_errors=True)
