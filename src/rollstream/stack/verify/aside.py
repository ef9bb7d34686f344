"""The folder in which a repair keeps whatever it replaces or removes."""

import os
import secrets
import shutil
import time
from pathlib import Path

from rollstream.util.files import atomic, sync


class Aside:
    """A new folder under `damaged` in the run's folder, made on first use. A file keeps its relative path there."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self.folder = run_dir / "damaged" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def move(self, path: Path) -> None:
        """Move a file or a folder aside, if it exists."""
        if os.path.lexists(path):
            shutil.move(path, target := self._target(path))
            sync(target.parent)
            sync(path.parent)

    def copy(self, path: Path) -> None:
        """Keep a copy of a file, if it exists, before it is changed or replaced."""
        if path.exists():
            with path.open("rb") as source, atomic(self._target(path)) as target:
                shutil.copyfileobj(source, target)

    def _target(self, path: Path) -> Path:
        target = self.folder / path.relative_to(self._run_dir)
        while target.exists():
            target = target.with_name(f"{target.name}.again")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target
