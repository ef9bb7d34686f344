"""The JSONL copy of each group as it was before any operator, which `pipeline.save_raw` asks for."""

import secrets
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollstream.util import formats
from rollstream.wire import Group
from rollstream.wire.media import Media


def _to_json(images: dict[str, Media], value: Any) -> Any:
    if isinstance(value, Media):
        images[value.digest] = value
        return {"sha256": value.digest}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


class RawCopy:
    """Appends groups to a file under `raw/` that only this worker writes.

    A group is written before its verdict, so a retry writes it again. Its images are written once each, under
    `images`, and named by their digests elsewhere.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "raw" / f"{secrets.token_hex(6)}.jsonl"

    def save(self, group: Group) -> None:
        images: dict[str, Media] = {}
        fields = {"format": formats.RAW_COPY.version, "kind": group.kind} | msgspec.structs.asdict(group)
        line = msgspec.json.encode(fields, enc_hook=partial(_to_json, images))
        if images:
            files = msgspec.json.encode({digest: image.data_url for digest, image in images.items()})
            line = b'%b,"images":%b}' % (line[:-1], files)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(line + b"\n")
