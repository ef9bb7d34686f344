"""Builds a run's transport by the name that a publication gives."""

from dataclasses import dataclass
from pathlib import Path

from rollstream.errors import UnavailableError
from rollstream.weights.transports.folder import FolderTransport
from rollstream.weights.transports.protocol import Transport


@dataclass(frozen=True)
class Transports:
    """The folder, name and id of a run, from which any process can build its transports."""

    folder: Path | None
    run: str
    run_id: str

    def get(self, kind: str) -> Transport:
        if kind == "ray":
            from rollstream.weights.transports.object_store import RayTransport

            return RayTransport(self.run, self.run_id)
        if self.folder is None:
            raise UnavailableError("the `folder` transport needs the run's folder: connect by config, or give `dir`")
        return FolderTransport(self.folder / "weights")
