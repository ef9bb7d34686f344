"""A sample's journal in memory: what its calls gave, and the rules by which a rerun is answered from that.

- Matched by content. A call's key is a digest of all that decides its answer, and the number of such calls before it.
  So a reply only ever follows the prompt that it was sampled for, in whatever order the calls come.
- Replay comes first. A step's result may depend on every step before it, so nothing new runs while the journal has
  steps that the rerun has yet to reach.
- All steps or none. If the rerun cannot be given exactly the steps of the earlier attempts, their effects on a sandbox
  are not those of its own history. The episode then starts over under a new id, without them. It keeps the replies.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NoReturn

from rollstream.engines.clock import SampleClock
from rollstream.episodes.journal.entries import Began, Cancelled, Chunk, Entry, Returned, Totals
from rollstream.episodes.journal.step_identity import StepIdentities
from rollstream.util import user_code
from rollstream.util.bridge import Bridge
from rollstream.wire.tokens import Tokens

log = logging.getLogger(__name__)

REPLAY_WAIT = 5.0
"""Seconds for which a new call waits for the rerun's other branches to take anything more from the journal."""
_DIVERGED = "its rerun diverged before it reached all its recorded steps"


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
user_code.pass_to_threads(CURRENT_SCOPE)


@dataclass(slots=True)
class Record:
    """All that the journal has of one call."""

    scope: bytes
    seed: int = 0
    chunks: list[Tokens] = field(default_factory=list)
    began: Began | None = None
    value: bytes | None = None
    cancelled: Cancelled | None = None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def ended(self) -> bool:
        return self.value is not None or self.cancelled is not None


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
    keep = False
    """Whether the journal must survive a failure of the attempt, since others have acted on its replies."""
    cleanup: str | None = None
    """The name of the clean-up that is due when this episode ends, if there is one."""
    _unclaimed: Mapping[bytes, set[bytes]] = MappingProxyType({})
    """By scope, the keys of earlier attempts' calls that this one has not made."""
    _unclaimed_steps = 0
    _indexed = 0
    _replay_ends = 0.0
    """When the rerun will have diverged, unless it takes anything more from the journal."""
    _replayed: asyncio.Event | None = None

    def __init__(self, clock: SampleClock, origin: str, sample: int) -> None:
        """`origin` is unique to the sample's slice, and the same on every attempt."""
        self.clock, self.bridge, self._origin, self._number = clock, Bridge(), origin, sample
        self.totals = Totals()
        self.entries: list[Entry] = []
        self.versions: set[int] = set()
        """The versions of the weights in this attempt's turns."""
        self._records: dict[bytes, Record] = {}

    @property
    def closed(self) -> bool:
        """Whether the sample has ended or is being stopped. What it has left running then records nothing."""
        return False

    async def open(self) -> None:
        """Load what earlier attempts left, before the workflow starts."""

    async def flush(self) -> None:
        """Wait until every entry so far would survive this process."""

    def flush_soon(self) -> None:
        """Have every entry so far written without the usual delay."""

    def _stop_sample(self) -> None:
        """Have the sample stopped with neither a result nor a failure, so that it is leased again."""

    @property
    def episode_id(self) -> str:
        return f"e{self._origin}-{self._number}-{self.episode}"

    @cached_property
    def identities(self) -> StepIdentities:
        return StepIdentities(self.episode_id)

    def add(self, entry: Entry) -> None:
        if not self.closed:
            self.entries.append(entry)
            self.progress += len(entry.tokens.ids) if type(entry) is Chunk else type(entry) is Returned

    def _index(self) -> dict[bytes, Record]:
        """Return the records by key. They are built on demand, since a sample of one call never looks any up."""
        for entry in self.entries[self._indexed :]:
            record = self._records.get(entry.key) or self._records.setdefault(entry.key, Record(entry.scope))
            record.cancelled = None
            if isinstance(entry, Chunk):
                record.seed = entry.seed
                record.chunks.append(entry.tokens)
            elif isinstance(entry, Returned):
                record.value = entry.value
            elif isinstance(entry, Began):
                record.began = entry
            else:
                record.cancelled = entry
        self._indexed = len(self.entries)
        return self._records

    def has_seed(self, seed: int) -> bool:
        """Return whether any reply in the journal was sampled with this seed."""
        return any(record.seed == seed for record in self._index().values())

    def claim(self, key: bytes) -> Record | None:
        """Return what the journal has of a call that the workflow makes, if anything."""
        if (record := self._index().get(key)) and key in (waiting := self._unclaimed.get(record.scope, set())):
            waiting.remove(key)
            self._unclaimed_steps -= record.began is not None
            self.progress += record.tokens + (record.value is not None)
            self.resumed += record.tokens
            for inner in list(self._unclaimed.get(key, ())) if record.ended else ():
                self.claim(inner)
            self._extend_replay(0)
            if self._replayed and not self._unclaimed_steps:
                self._replayed.set()
        return record

    async def finish_replay(self) -> None:
        """Wait until the workflow's other branches have reached the remaining steps, or else start over."""
        if not self._unclaimed_steps:
            return
        replayed = self._replayed = self._replayed or asyncio.Event()
        self._extend_replay(0)
        try:
            with self.clock.waiting():
                while not replayed.is_set() and (left := self._replay_ends - time.monotonic()) > 0:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(left):
                            await replayed.wait()
        except asyncio.CancelledError:
            # This wait may be what made the workflow give up on the call, so its result cannot be trusted.
            self._start_over(_DIVERGED)
            raise
        if self._unclaimed_steps:
            await self.start_over(_DIVERGED)

    async def await_cancellation(self, cancelled: Cancelled) -> None:
        """Give the workflow as long to cancel a call again as it took before. Returns if it does not."""
        self._extend_replay(cancelled.seconds + REPLAY_WAIT)
        await asyncio.sleep(cancelled.seconds + REPLAY_WAIT)

    async def start_over(self, reason: str) -> NoReturn:
        """End this attempt at the sample. The next has a new episode, with this one's replies and none of its steps."""
        self._start_over(reason)
        await asyncio.sleep(0)  # The sample's own task takes its cancellation here, and not in a clean-up hook.
        raise asyncio.CancelledError

    async def finish(self) -> dict[str, int]:
        """Check that the rerun of a workflow that has returned skipped no step. Returns the counts of `RECOVERY`."""
        if self._unclaimed_steps:
            await self.start_over(_DIVERGED)
        unused = [self._records[key] for keys in self._unclaimed.values() for key in keys]
        return {
            "tokens_resumed": self.resumed,
            "tokens_redone": sum(record.tokens for record in unused),
            "episodes_diverged": self.totals.diverged or bool(unused),
            "episodes_restarted": self.totals.restarts,
        }

    def _extend_replay(self, seconds: float) -> None:
        self._replay_ends = max(self._replay_ends, time.monotonic() + seconds + REPLAY_WAIT)

    def _load(self, totals: Totals, entries: list[Entry]) -> None:
        """Take in what earlier attempts wrote. The episode starts over if a crash interrupted a `once` step."""
        self.totals, self.entries = totals, entries
        if any(record.began and record.began.once and not record.ended for record in self._index().values()):
            self._drop_steps("a `once` step was interrupted")
        unclaimed: dict[bytes, set[bytes]] = {}
        for key, record in self._records.items():
            unclaimed.setdefault(record.scope, set()).add(key)
            self._unclaimed_steps += record.began is not None
        self._unclaimed = unclaimed

    def _start_over(self, reason: str) -> None:
        if not self.closed:
            self.totals.diverged = True
            self._drop_steps(reason)
            self._stop_sample()

    def _drop_steps(self, reason: str) -> None:
        log.warning("episode %s starts over: %s", self.episode_id, reason)
        self.totals.restarts += 1
        self._new_episode({key: record for key, record in self._index().items() if not record.began})

    def _new_episode(self, records: dict[bytes, Record]) -> None:
        """Begin an episode with a new id, whose journal has only these of the present one's records."""
        self.episode, self._records, self._unclaimed, self.versions = self.episode + 1, records, {}, set()
        self.entries = [entry for entry in self.entries if entry.key in records]
        self._indexed = len(self.entries)
