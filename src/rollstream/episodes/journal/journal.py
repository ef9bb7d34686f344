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
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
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
    """The workflow, or one step of it, within which calls are counted. A step's result stands for all calls in it."""

    __slots__ = ("_counts", "is_step", "journal", "key")

    def __init__(self, journal: "Journal", key: bytes = b"", is_step: bool = False) -> None:
        self.journal, self.key, self.is_step = journal, key, is_step
        self._counts: dict[bytes, int] = {}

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

    def __init__(self, clock: SampleClock, name: str) -> None:
        """`name` is the start of the sample's episode ids."""
        self.clock, self.bridge, self._name = clock, Bridge(), name
        self.episode, self.totals = 0, Totals()
        self.entries: list[Entry] = []
        self.versions: set[int] = set()
        """The versions of the weights in this attempt's turns."""
        self.progress = 0
        """The tokens and other results that this attempt has got through, from the journal or not."""
        self.resumed = 0
        """The tokens that were not generated again after a crash."""
        self.keep = False
        """Whether the journal must survive a failure of the attempt, since others have acted on its replies."""
        self.cleanup: str | None = None
        """The name of the clean-up that is due when this episode ends, if there is one."""
        self._records: dict[bytes, Record] = {}
        self._unclaimed: dict[bytes, set[bytes]] = {}
        """By scope, the keys of earlier attempts' calls that this one has not made."""
        self._unclaimed_steps: set[bytes] = set()
        self._claimed: asyncio.Event | None = None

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
        return f"{self._name}-{self.episode}"

    @cached_property
    def identities(self) -> StepIdentities:
        return StepIdentities(self.episode_id)

    def add(self, entry: Entry) -> None:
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
            self._unclaimed_steps.discard(key)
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
        unused = [self._records[key] for keys in self._unclaimed.values() for key in keys if key in self._records]
        return {
            "tokens_resumed": self.resumed,
            "tokens_redone": self.totals.redone + sum(record.tokens for record in unused),
            "episodes_diverged": self.totals.diverged or bool(unused),
            "episodes_restarted": self.totals.restarts,
        }

    @property
    def interrupted(self) -> bool:
        """Whether the sample has met a crash, as far as the journal knows."""
        return bool(self._unclaimed or self.resumed or self.totals.restarts)

    def _load(self, totals: Totals, entries: list[Entry]) -> None:
        """Take in what earlier attempts wrote. The episode starts over if a `once` step began and left no result."""
        self.totals = totals
        for entry in entries:
            self.add(entry)
        self.progress = 0
        for key, record in self._records.items():
            self._unclaimed.setdefault(record.scope, set()).add(key)
            if record.began:
                self._unclaimed_steps.add(key)
        if any(record.began and record.began.once and record.value is None for record in self._records.values()):
            self._restart("a `once` step was interrupted")

    async def _diverge(self) -> None:
        """Give up the steps that the rerun has not reached, if there are any."""
        if not self._unclaimed_steps:
            return
        self.totals.diverged, skipped = True, list(self._unclaimed_steps)
        if self.totals.named or any((began := self._records[key].began) and began.once for key in skipped):
            self._restart("its rerun diverged before it reached all its recorded steps")
            await self._stop()
        self._unclaimed_steps.clear()
        self.add(Discarded(skipped))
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
        self._records, self._unclaimed, self._unclaimed_steps, self.versions = {}, {}, set(), set()
