"""The JSONL copy of each group as it was before any operator, which `pipeline.save_raw` asks for."""

import secrets
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollstream.util import formats
from rollstream.wire import Group


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


class RawCopy:
    """Appends groups to a file under `raw/` that only this worker writes.

    A group is written before its verdict, so a retry writes it again.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "raw" / f"{secrets.token_hex(6)}.jsonl"
        self._encoder = msgspec.json.Encoder(enc_hook=_to_json)

    def save(self, group: Group) -> None:
        line = self._encoder.encode(
            {"format": formats.RAW_COPY.version, "kind": group.kind} | msgspec.structs.asdict(group)
        )
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(line + b"\n")
