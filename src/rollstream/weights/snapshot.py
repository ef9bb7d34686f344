"""The trainer's copy of its last publication, on its own disk, against which the next delta is computed."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollstream.weights.delta import sizes, write_delta
from rollstream.weights.transports.leftovers import temporary_folder

MAX_CHAIN = 20
"""The most deltas after one full publication. A new engine must apply them all."""


class DeltaEncoder:
    """Turns consecutive checkpoints into deltas, with a full one now and then."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._files = ExitStack()
        self._folder: Path | None = None
        self._delta_bytes = 0
        self.chain: list[str] = []
        """The names of the last full publication and of the deltas since."""

    def write(self, write_full: Callable[[Path], None], name: str, folder: Path, *, has_base: bool) -> str | None:
        """Write the publication `name` into `folder`. Returns the name of its base, or None if it is full.

        `has_base` says whether the engines can get every publication of `chain`.
        """
        with self._replacing() as new:
            write_full(new)
            old, full_bytes = self._folder, sum(sizes(new).values())
            # Once the deltas are as large as a full version, as they soon are in float32, that is the less to fetch.
            is_short = len(self.chain) <= MAX_CHAIN and self._delta_bytes < full_bytes
            if old and has_base and is_short and sizes(old) == sizes(new):
                write_delta(old, new, folder)
                base, self._delta_bytes = self.chain[-1], self._delta_bytes + sum(sizes(folder).values())
            else:
                for path in new.iterdir():
                    shutil.copyfile(path, folder / path.name)
                base, self._delta_bytes, self.chain = None, 0, []
            self.chain.append(name)
        return base

    @contextmanager
    def _replacing(self) -> Iterator[Path]:
        """Yield an empty folder, which becomes the snapshot unless the block fails."""
        with ExitStack() as files:
            yield (folder := files.enter_context(temporary_folder(self._run_id)))
            self._files.close()
            self._folder, self._files = folder, files.pop_all()

    def close(self) -> None:
        self._files.close()
        self._folder, self.chain = None, []
