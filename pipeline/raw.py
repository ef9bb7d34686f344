"""A readable copy of the groups as they were before any operator."""

import secrets
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollstream.util import formats
from rollstream.wire import Group


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


class RawCopy:
    """Each worker appends to a file of its own. A group is written before its verdict, so a retry writes it again."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "raw" / f"{secrets.token_hex(6)}.jsonl"
        self._encoder = msgspec.json.Encoder(enc_hook=_plain)

    def save(self, group: Group) -> None:
        line = self._encoder.encode(
            {"format": formats.RAW_COPY.version, "kind": group.kind} | msgspec.structs.asdict(group)
        )
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(line + b"\n")
