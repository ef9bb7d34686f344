"""What the drill's own processes write down as they go. It is the only evidence: no counter of the service is used."""

import os
import zlib
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from rollstream.wire import Floats, Group, Ids

T = TypeVar("T")


class Start(msgspec.Struct, array_like=True):
    """The workflow has begun a sample."""

    task: str
    sample: int
    pid: int
    time: float


class SampleDigest(msgspec.Struct, array_like=True, frozen=True):
    number: int
    seed: int
    checksum: int
    reward: float | None


class Taken(msgspec.Struct, tag=True):
    """The reader has been given a step."""

    step: int
    groups: list[tuple[str, list[SampleDigest]]]
    time: float


class Saved(msgspec.Struct, tag=True):
    """The reader has made a checkpoint, which covers every step taken so far."""

    state: dict[str, Any]


class Resumed(msgspec.Struct, tag=True):
    """The reader has started, and forgotten the steps that it took after its last checkpoint."""


Reading = Taken | Saved | Resumed


def checksum(prompt: Ids, response: Ids, logprobs: Floats) -> int:
    return zlib.crc32(prompt.tobytes() + response.tobytes() + logprobs.tobytes())


def digest(group: Group) -> tuple[str, list[SampleDigest]]:
    return group.task_id, [
        SampleDigest(e.sample, e.seed, checksum(e.prompt_ids, e.response_ids[e.action_mask], e.logprobs), e.reward)
        for e in group.experiences
    ]


class EventLog(Generic[T]):
    """A file of JSON lines that many processes append to, and that stays readable when one is killed as it writes."""

    def __init__(self, path: Path, kind: Any) -> None:
        self._path, self._decoder = path, msgspec.json.Decoder(kind)
        self._descriptor: int | None = None
        self._place = 0

    def add(self, entry: T) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        # The first newline ends any line that a killed writer left unfinished.
        os.write(self._descriptor, b"\n" + msgspec.json.encode(entry) + b"\n")

    def news(self) -> list[T]:
        """The entries added since the last call."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._place)
            data = file.read()
        whole = data.rfind(b"\n") + 1
        self._place += whole
        entries = []
        for line in filter(None, data[:whole].split(b"\n")):
            try:
                entries.append(self._decoder.decode(line))
            except msgspec.DecodeError:
                continue
        return entries


def starts(folder: Path) -> EventLog[Start]:
    return EventLog(folder / "starts.jsonl", Start)


def readings(folder: Path) -> EventLog[Reading]:
    return EventLog(folder / "readings.jsonl", Reading)
