"""The event logs that the drill's own processes write. They are its only evidence: it uses no service counter."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.drill.replies import resumed_at
from rollstream.wire import Experience, Floats, Group, Ids

T = TypeVar("T")


class Start(msgspec.Struct, array_like=True):
    """An event: the workflow has started a sample."""

    task: str
    sample: int
    pid: int
    time: float


class Requested(msgspec.Struct, array_like=True, tag=0):
    """An event: an engine has taken a request, which it samples with a seed that no other has."""

    seed: int
    prompt_length: int
    prompt_checksum: int
    time: float


class Decoding(msgspec.Struct, array_like=True, tag=1):
    """An event: an engine begins the step that brings the request with this seed to this many tokens."""

    seed: int
    tokens: int


Generation = Requested | Decoding
"""An event in the engines' log."""


class Transcript(msgspec.Struct, array_like=True, frozen=True):
    """Every token of a sample, prompt included, with its logprob and whether it was sampled."""

    ids: bytes
    logprobs: bytes
    mask: bytes
    sandbox: str
    """The name of the sandbox that the sample ended in, or empty."""

    def arrays(self) -> tuple[Ids, Floats, NDArray[np.bool_]]:
        return (
            np.frombuffer(self.ids, np.int32),
            np.frombuffer(self.logprobs, np.float32),
            np.frombuffer(self.mask, np.bool_),
        )


class SampleDigest(msgspec.Struct, array_like=True, frozen=True):
    """What the checker needs to know of one sample that the reader received."""

    number: int
    seed: int
    checksum: int
    reward: float | None
    versions: tuple[int, ...]
    """The versions of the weights that sampled its tokens."""
    offsets: tuple[int, ...] = ()
    """The offsets at which its reply was resumed, from which the checker works out what its checksum must be."""
    transcript: Transcript | None = None
    """In the episode drill, the whole sample, since no seed tells what it must be."""


class Taken(msgspec.Struct, tag=True):
    """An event: the reader has received a step."""

    step: int
    groups: list[tuple[str, list[SampleDigest]]]
    time: float


class Saved(msgspec.Struct, tag=True):
    """An event: the reader has saved a checkpoint, which covers every step received so far."""

    state: dict[str, Any]


class Resumed(msgspec.Struct, tag=True):
    """An event: the reader goes back to a checkpoint, and so loses the steps that it has received since."""

    discarded: int = 0
    """How many of its latest checkpoints it has thrown away, to load an older one."""


class Publishing(msgspec.Struct, tag=True):
    """An event: the reader is about to publish the weights of a step. If it is killed, they may be published or not."""

    step: int


class Announced(msgspec.Struct, tag=True):
    """An event: the publication that the reader last began has been given a version."""

    version: int


Reading = Taken | Saved | Resumed | Publishing | Announced
"""An event in the reader's log."""


def checksum(arrays: Iterable[NDArray[Any]]) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def digest(group: Group, transcripts: bool = False) -> tuple[str, list[SampleDigest]]:
    """Return a group's task id and the digest of each of its samples, if asked with its transcript."""
    return group.task_id, [_sample_digest(sample, transcripts) for sample in group.experiences]


def _sample_digest(sample: Experience, transcript: bool) -> SampleDigest:
    ids = sample.response_ids[sample.action_mask]
    arrays = sample.prompt_ids, ids, sample.logprobs, *sample.arrays.values()
    versions = tuple(sorted(set(sample.versions[sample.action_mask].tolist())))
    common = sample.sample, sample.seed, checksum(arrays), sample.reward, versions
    if transcript:
        logprobs, mask = (np.pad(each, (len(sample.prompt_ids), 0)) for each in (sample.logprobs, sample.action_mask))
        whole = Transcript(sample.tokens.tobytes(), logprobs.tobytes(), mask.tobytes(), sample.info.get("sandbox", ""))
        return SampleDigest(*common, transcript=whole)
    return SampleDigest(*common, resumed_at(sample.prompt_ids, sample.seed, ids, sample.logprobs[sample.action_mask]))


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


def generations(folder: Path) -> EventLog[Generation]:
    """Open the log of what the episode drill's engines have generated."""
    return EventLog(folder / "generations.jsonl", Generation)


def readings(folder: Path) -> EventLog[Reading]:
    """Open the reader's log."""
    return EventLog(folder / "readings.jsonl", Reading)
