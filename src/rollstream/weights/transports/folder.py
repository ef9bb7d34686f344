"""The `folder` transport: weights in the run's folder, on a disk that the trainer and the engines share."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollstream.errors import UnavailableError
from rollstream.util.files import sync
from rollstream.weights.transports.protocol import ORPHAN_AGE


class FolderTransport:
    """A `Transport` that writes each publication to a hidden folder, and renames it once it is complete."""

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
