"""The `folder` transport: weights in the run's folder, on a disk that the trainer and the engines share."""

import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollstream.errors import UnavailableError
from rollstream.util.files import sync
from rollstream.weights.transports import leftovers
from rollstream.weights.transports.protocol import ORPHAN_AGE

_NAME = re.compile(r"\.?step-\d+-[0-9a-f]+")
"""The name of a draft or a publication. Anything else in the folder is the user's."""


class FolderTransport:
    """A `Transport` that writes each publication to a hidden folder, and renames it once it is complete."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @contextmanager
    def sending(self, name: str) -> Iterator[Path]:
        leftovers.remove(leftovers.abandoned(self._root.glob(".*")))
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

    def has(self, names: Collection[str]) -> bool:
        return all((self._root / name).is_dir() for name in names)

    def abandoned(self) -> set[str]:
        """Return the names of the drafts and publications whose writer, on this machine, has ended."""
        return {path.name for path in leftovers.abandoned(self._root.glob("*"))}

    def prune(self, drop: Collection[str], keep: Collection[str]) -> None:
        for path in self._root.glob("*"):
            with suppress(FileNotFoundError):
                is_orphan = _NAME.fullmatch(path.name) and path.name not in keep
                if path.name in drop or (is_orphan and path.stat().st_mtime < time.time() - ORPHAN_AGE):
                    shutil.rmtree(path, ignore_errors=True)
