"""The event logs that the drill's own processes write. They are its only evidence: it uses no service counter."""

import os
import zlib
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from rollstream.wire import Floats, Group, Ids

T = TypeVar("T")


class Start(msgspec.Struct, array_like=True):
    """An event: the workflow has started a sample."""

    task: str
    sample: int
    pid: int
    time: float


class SampleDigest(msgspec.Struct, array_like=True, frozen=True):
    """What the checker needs to know of one sample that the reader received."""

    number: int
    seed: int
    checksum: int
    reward: float | None


class Taken(msgspec.Struct, tag=True):
    """An event: the reader has received a step."""

    step: int
    groups: list[tuple[str, list[SampleDigest]]]
    time: float


class Saved(msgspec.Struct, tag=True):
    """An event: the reader has saved a checkpoint, which covers every step received so far."""

    state: dict[str, Any]


class Resumed(msgspec.Struct, tag=True):
    """An event: the reader has started, and so has lost the steps that it received after its last checkpoint."""


Reading = Taken | Saved | Resumed
"""An event in the reader's log."""


def checksum(prompt: Ids, response: Ids, logprobs: Floats) -> int:
    return zlib.crc32(prompt.tobytes() + response.tobytes() + logprobs.tobytes())


def digest(group: Group) -> tuple[str, list[SampleDigest]]:
    """Return a group's task id and the digest of each of its samples."""
    return group.task_id, [
        SampleDigest(e.sample, e.seed, checksum(e.prompt_ids, e.response_ids[e.action_mask], e.logprobs), e.reward)
        for e in group.experiences
    ]


class EventLog(Generic[T]):
    """A file of JSON lines that many processes append to, and that stays readable when one is killed as it writes."""

    def __init__(self, path: Path, kind: Any) -> None:
        self._path, self._decoder = path, msgspec.json.Decoder(kind)
        self._descriptor: int | None = None
        self._offset = 0

    def add(self, entry: T) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        # The first newline ends any line that a killed writer left unfinished.
        os.write(self._descriptor, b"\n" + msgspec.json.encode(entry) + b"\n")

    def read_new(self) -> list[T]:
        """Return the entries added since the last call, skipping any line that a killed writer left unfinished."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        complete = data.rfind(b"\n") + 1
        self._offset += complete
        entries = []
        for line in filter(None, data[:complete].split(b"\n")):
            try:
                entries.append(self._decoder.decode(line))
            except msgspec.DecodeError:
                continue
        return entries


def starts(folder: Path) -> EventLog[Start]:
    """Open the log of the samples that workflows have started."""
    return EventLog(folder / "starts.jsonl", Start)


def readings(folder: Path) -> EventLog[Reading]:
    """Open the reader's log."""
    return EventLog(folder / "readings.jsonl", Reading)
