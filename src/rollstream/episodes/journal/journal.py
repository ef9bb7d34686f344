"""A sample's journal in memory: what its calls gave, and the rules by which a rerun is answered from that.

- Matched by content. A call's key is a digest of all that decides its answer, and the number of such calls before it.
  So a reply only ever follows the prompt that it was sampled for, in whatever order the calls come.
- Replay comes first. A step's result may depend on every step before it, so nothing new runs while the journal has
  steps that the rerun has yet to reach. If it does not reach them, it has diverged.
- No foreign effects. Steps that a diverged rerun skips are discarded. If they may have changed something that lasts,
  because one was `once` or the episode has an id, the episode starts over instead.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NoReturn

from rollstream.engines.clock import SampleClock
from rollstream.episodes.journal.entries import Began, Chunk, Discarded, Entry, Returned, Totals
from rollstream.episodes.journal.step_identity import StepIdentities
from rollstream.util.bridge import Bridge
from rollstream.wire.tokens import Tokens

log = logging.getLogger(__name__)

REPLAY_WAIT = 5.0
"""Seconds for which a new call waits for the rerun's other branches to take anything more from the journal."""


class Scope:
    """The workflow, or one step of it, within which calls are counted. A step's result stands for all calls in it.

    As a context manager, it is the `CURRENT_SCOPE` of its block and of the tasks that start there.
    """

    __slots__ = ("_counts", "_outer", "is_step", "journal", "key")

    def __init__(self, journal: "Journal", key: bytes = b"", is_step: bool = False) -> None:
        self.journal, self.key, self.is_step = journal, key, is_step
        self._counts: dict[bytes, int] = {}

    def __enter__(self) -> None:
        self._outer = CURRENT_SCOPE.set(self)

    def __exit__(self, *_: object) -> None:
        CURRENT_SCOPE.reset(self._outer)

    def next_key(self, digest: bytes) -> bytes:
        """Return the key of the next call that has this digest, which must cover the scope's own key."""
        occurrence = self._counts[digest] = self._counts.get(digest, -1) + 1
        return b"%b%d" % (digest, occurrence)


CURRENT_SCOPE: ContextVar[Scope | None] = ContextVar("rollstream_scope", default=None)
"""The scope of the running code, which is set while a workflow runs."""


@dataclass(slots=True)
class Record:
    """All that the journal has of one call."""

    scope: bytes
    seed: int = 0
    chunks: list[Tokens] = field(default_factory=list)
    began: Began | None = None
    value: bytes | None = None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))


class Journal:
    """A journal that is kept nowhere, for `rollstream debug`. A runner's `DurableJournal` subclasses it."""

    # Most samples are short and never change these, so the class holds their first values.
    episode = 0
    progress = 0
    """The tokens and other results that this attempt has got through, from the journal or not."""
    resumed = 0
    """The tokens that were not generated again after a crash."""
    loaded = False
    """Whether an earlier attempt had left a journal."""
    closed = False
    """Whether the workflow's run is over. What it has left running then records nothing, and begins no step."""
    keep = False
    """Whether the journal must survive a failure of the attempt, since others have acted on its replies."""
    cleanup: str | None = None
    """The name of the clean-up that is due when this episode ends, if there is one."""
    _unclaimed: Mapping[bytes, set[bytes]] = MappingProxyType({})
    """By scope, the keys of earlier attempts' calls that this one has not made."""
    _unclaimed_steps = 0
    _claimed: asyncio.Event | None = None

    def __init__(self, clock: SampleClock, origin: str, sample: int) -> None:
        """`origin` is unique to the sample's slice, and the same on every attempt."""
        self.clock, self.bridge, self._origin, self._number = clock, Bridge(), origin, sample
        self.totals = Totals()
        self.entries: list[Entry] = []
        self.versions: set[int] = set()
        """The versions of the weights in this attempt's turns."""
        self._records: dict[bytes, Record] = {}

    async def open(self) -> None:
        """Load what earlier attempts left, before the workflow starts."""

    async def flush(self) -> None:
        """Wait until every entry so far would survive this process."""

    def flush_soon(self) -> None:
        """Have every entry so far written without the usual delay."""

    async def _stop(self) -> NoReturn:
        """Have the sample stopped with neither a result nor a failure, so that it is leased again."""
        raise asyncio.CancelledError

    @property
    def episode_id(self) -> str:
        return f"e{self._origin}-{self._number}-{self.episode}"

    @cached_property
    def identities(self) -> StepIdentities:
        return StepIdentities(self.episode_id)

    def add(self, entry: Entry) -> None:
        if self.closed:
            return
        self.entries.append(entry)
        if isinstance(entry, Discarded):
            for key in entry.keys:
                self._records.pop(key, None)
            return
        record = self._records.get(entry.key) or self._records.setdefault(entry.key, Record(entry.scope))
        if isinstance(entry, Chunk):
            record.seed = entry.seed
            record.chunks.append(entry.tokens)
            self.progress += len(entry.tokens.ids)
        elif isinstance(entry, Returned):
            record.value = entry.value
            self.progress += 1
        else:
            record.began = entry

    def has_seed(self, seed: int) -> bool:
        """Return whether any reply in the journal was sampled with this seed."""
        return bool(self._records) and any(record.seed == seed for record in self._records.values())

    def claim(self, key: bytes) -> Record | None:
        """Return what the journal has of a call that the workflow makes, if anything."""
        if (record := self._records.get(key)) and key in (waiting := self._unclaimed.get(record.scope, set())):
            waiting.remove(key)
            self._unclaimed_steps -= record.began is not None
            self.progress += record.tokens + (record.value is not None)
            self.resumed += record.tokens
            for inner in list(self._unclaimed.get(key, ())) if record.value is not None else ():
                self.claim(inner)
            if self._claimed:
                self._claimed.set()
        return record

    @property
    def replaying(self) -> bool:
        """Whether a new call must `finish_replay` first."""
        return bool(self._unclaimed_steps)

    async def finish_replay(self) -> None:
        """Wait until the workflow's other branches have reached the remaining steps, or the rerun has diverged."""
        claimed = self._claimed = self._claimed or asyncio.Event()
        with self.clock.waiting():
            while self._unclaimed_steps:
                claimed.clear()
                try:
                    async with asyncio.timeout(REPLAY_WAIT):
                        await claimed.wait()
                except TimeoutError:
                    await self._diverge()

    async def finish(self) -> dict[str, int]:
        """Check that the rerun of a workflow that has returned skipped no step. Returns the counts of `RECOVERY`."""
        await self._diverge()
        unused = self._unused()
        return {
            "tokens_resumed": self.resumed,
            "tokens_redone": self.totals.redone + sum(record.tokens for record in unused),
            "episodes_diverged": self.totals.diverged or bool(unused),
            "episodes_restarted": self.totals.restarts,
        }

    def _load(self, totals: Totals, entries: list[Entry]) -> None:
        """Take in what earlier attempts wrote. The episode starts over if a `once` step began and left no result."""
        self.totals = totals
        for entry in entries:
            self.add(entry)
        unclaimed: dict[bytes, set[bytes]] = {}
        for key, record in self._records.items():
            unclaimed.setdefault(record.scope, set()).add(key)
            self._unclaimed_steps += record.began is not None
        self._unclaimed, self.progress = unclaimed, 0
        if any(record.began and record.began.once and record.value is None for record in self._records.values()):
            self._restart("a `once` step was interrupted")

    def _unused(self) -> list[Record]:
        return [self._records[key] for keys in self._unclaimed.values() for key in keys]

    async def _diverge(self) -> None:
        """Give up the steps that the rerun has not reached, if there are any."""
        if not self._unclaimed_steps:
            return
        self.totals.diverged = True
        skipped = [record.began for record in self._unused() if record.began]
        if self.totals.named or any(began.once for began in skipped):
            self._restart("its rerun diverged before it reached all its recorded steps")
            self.closed = True
            await self._stop()
        self._unclaimed_steps = 0
        self.add(Discarded([began.key for began in skipped]))
        for began in skipped:
            self._unclaimed[began.scope].remove(began.key)
        if self._claimed:
            self._claimed.set()

    def _restart(self, reason: str) -> None:
        log.warning("episode %s starts over: %s", self.episode_id, reason)
        self.totals.restarts += 1
        self.totals.redone += sum(record.tokens for record in self._records.values())
        self._clear()

    def _clear(self) -> None:
        """Begin a new episode, with a new id and no entries."""
        self.episode, self.totals.named, self.entries = self.episode + 1, False, []
        self._records, self._unclaimed, self._unclaimed_steps, self.versions = {}, {}, 0, set()
