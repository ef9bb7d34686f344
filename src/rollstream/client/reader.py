"""A reader: a named cursor on the log.

A step's groups are fixed when it is sealed, so where a reader stands is a step's number, whatever its number of ranks.
"""

import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rollstream.client.collate import length_of
from rollstream.client.deadlock import DeadlockDetector
from rollstream.client.step import Step
from rollstream.errors import FencedError, InputError, UnavailableError
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.log.streams import CursorId
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.util import formats
from rollstream.util.bridge import Bridge
from rollstream.wire import Experience, Group, decode_group
from rollstream.wire.journal import Sealed
from rollstream.wire.weights import Version

if TYPE_CHECKING:
    from rollstream.client.dataset import StepDataset

_PAGE = 64


class _State(msgspec.Struct):
    format: int
    step: int
    sealed_at: float | None = None
    """When that step was sealed, which tells it from the step of the same number in another run."""
    offset: int = 0
    share: tuple[int, int] | None = None
    """The rank and world size that read `groups` up to `offset`."""


class AsyncReader:
    def __init__(
        self, store: Store, history: History, name: str, rank: int, world_size: int, folder: Path | None = None
    ) -> None:
        if not 0 <= rank < world_size:
            raise InputError(f"rank {rank} is not within a world_size of {world_size}")
        self._store, self._history, self._folder = store, history, folder
        self._cursor_id = CursorId(name, rank, world_size, secrets.token_hex(8))
        self._claimed = self._paces = False
        self._step = self._offset = 0
        self._last: Sealed | None = None

    async def _claim(self, state: _State | None = None) -> None:
        if state or not self._claimed:
            self._paces = (await self._store.weights.pacing()).trainer == self._cursor_id.name
            cursor_id = self._cursor_id._replace(token=secrets.token_hex(8)) if state else self._cursor_id
            step, offset = (state.step, state.offset) if state else (None, None)
            self._step, self._offset = await self._store.log.move(cursor_id, claim=True, step=step, offset=offset)
            self._cursor_id, self._claimed, self._last = cursor_id, True, None

    async def steps(self, timeout: float | None = None) -> AsyncIterator[Step]:
        """The steps after the last one acknowledged, to the end of the data. `timeout` is for each."""
        await self._claim()
        while sealed := await self._await_step(self._step + 1, timeout):
            step = await self._read(sealed)
            await self._check_last_step()
            self._step, self._last = step.number, sealed
            yield step

    async def _check_last_step(self) -> None:
        """After a failover, Redis may be a replica that never heard of the steps that were handed out."""
        with suppress(UnavailableError):  # It is archived, then.
            if self._last and await self._history.step(self._last.step) != self._last:
                raise FencedError(
                    f"Redis has gone back in time and lost step {self._last.step}, which this reader had handed out: "
                    "go back to the trainer's last checkpoint and load the reader's state from it"
                )

    async def _await_step(self, number: int, timeout: float | None) -> Sealed | None:
        """None at the end of the data."""
        what = f"step {number}"
        wait, stall = (
            Wait(self._store, what, timeout),
            DeadlockDetector(self._store, self._cursor_id.name, what, number),
        )
        await self._store.log.move(self._cursor_id, awaited=number)
        sealed = await self._history.step(number)
        while not sealed:
            ledger = await self._store.ledger()
            await self._check_last_step()
            if ledger.sealed < number:
                if ledger.ended and not ledger.pending_train:
                    return None
                await wait.check()
                if self._paces:
                    await stall.check(ledger)
            sealed = await self._history.step(number, wait.slice)
            await self._store.log.move(self._cursor_id, awaited=number)  # Raises if this reader was replaced meanwhile.
        while self._paces:
            view = await self._store.weights.view()
            # The trainer needs the memory that colocated engines hold.
            if not view.serving.colocated or (not view.loading and (view.serving.asleep or number <= view.step)):
                break
            await wait.check()
            await self._store.weights.changed(view.news, wait.slice)
        return sealed

    async def _read(self, sealed: Sealed) -> Step:
        """Every rank looks at all of the step, so that they agree on its totals without talking to each other."""
        _, rank, world_size, _ = self._cursor_id
        mine: list[Group] = []
        lengths: list[list[int]] = [[] for _ in range(world_size)]
        tokens, used = 0, set[int]()
        for first in range(0, len(sealed.offsets), _PAGE):
            for place, payload in enumerate(
                await self._history.groups_at(sealed.offsets[first : first + _PAGE]), first
            ):
                group = decode_group(payload)
                used |= _versions_in(group)
                tokens += sum(map(_actions, group.experiences))
                lengths[place % world_size] += map(length_of, group.experiences)
                if place % world_size == rank:
                    mine.append(group)
        versions = await self._flag(mine, used)
        oldest = min((versions[number].step if number in versions else 0 for number in used), default=sealed.step)
        ack = partial(self._ack, self._cursor_id, sealed.step)
        return Step(sealed.step, mine, ack, tokens, max(0, sealed.step - 1 - oldest), lengths, rank)

    async def _flag(self, groups: Sequence[Group], used: set[int]) -> dict[int, Version]:
        versions = await self._store.weights.versions(used - {0})
        if abandoned := {number for number, version in versions.items() if version.abandoned}:
            for group in groups:
                group.abandoned = not abandoned.isdisjoint(_versions_in(group))
        return versions

    async def _ack(self, cursor_id: CursorId, number: int) -> None:
        await self._store.log.move(cursor_id, step=number)

    async def groups(self, timeout: float | None = None) -> AsyncIterator[Group]:
        """Delivered groups in the order that they finished, to the end of the data. `timeout` is for each.

        Asking for the next acknowledges those before, a page at a time.
        """
        await self._claim()
        while payloads := await self._await_groups(timeout):
            cursor_id, after = self._cursor_id, self._offset
            page = {
                offset: decode_group(payload)
                for offset, payload in enumerate(payloads, after + 1)
                if (offset - 1) % cursor_id.world_size == cursor_id.rank
            }
            await self._flag(list(page.values()), {v for group in page.values() for v in _versions_in(group)})
            for self._offset, group in page.items():
                yield group
                if self._cursor_id is not cursor_id:  # A state was loaded meanwhile.
                    break
            else:
                self._offset = after + len(payloads)

    async def _await_groups(self, timeout: float | None) -> list[bytes]:
        """Empty at the end of the data."""
        what = "the next group"
        wait, stall = Wait(self._store, what, timeout), DeadlockDetector(self._store, self._cursor_id.name, what, None)
        passed, _ = await self._store.log.move(self._cursor_id, offset=self._offset)
        self._step = max(self._step, passed)
        payloads = await self._history.groups(self._offset, _PAGE)
        while not payloads:
            ledger = await self._store.ledger()
            if ledger.offset <= self._offset:
                await self._store.log.move(self._cursor_id, offset=self._offset, awaited=ledger.sealed + 1)
                if ledger.ended and not ledger.pending_train:
                    break
                await wait.check()
                if self._paces:
                    await stall.check(ledger)
            payloads = await self._history.groups(self._offset, _PAGE, wait.slice)
        return payloads

    async def state_dict(self, *, step: int | None = None, timeout: float = 300) -> dict[str, Any]:
        """Where this reader stands: past all that it has handed out, or past `step` for a trainer that reads ahead.

        Save it with the model. It returns once the archive holds everything before it, so that it outlives Redis.
        """
        await self._claim()
        if step is not None and not 0 <= step <= self._step:
            raise InputError(f"this reader has handed out the steps up to {self._step}, so it cannot stand at {step}")
        state = _State(formats.READER_STATE.version, self._step if step is None else step, offset=self._offset)
        state.sealed_at = await self._sealed_at(state.step)
        if state.offset:
            state.share = self._cursor_id.rank, self._cursor_id.world_size
        await self._store.log.move(self._cursor_id, offset=state.offset)
        await self._history.flush(timeout)
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(state))
        if self._cursor_id.name == ((await self._store.weights.pacing()).trainer or "trainer"):
            # Without the run's folder at hand, the archiver writes the mirror.
            folder = self._folder if self._folder and self._folder.is_dir() else None
            saved = {"latest_iteration": state.step, "sample_strategy_state": plain}
            await Checkpoint(self._store.client, folder, "trainer").save(saved)
        return plain

    async def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Go on from a saved state, or with None from the start, whatever was acknowledged since.

        Earlier readers of this rank are fenced.
        """
        if isinstance(state, Mapping) and isinstance(found := state.get("format"), int):
            formats.READER_STATE.check(found, "this reader state")
        try:
            loaded = _State(formats.READER_STATE.version, 0) if state is None else msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise InputError(f"this is not what a reader's state_dict returned: {error}") from None
        head = await self._store.log.head()
        if not (0 <= loaded.step <= head.step and 0 <= loaded.offset <= head.offset):
            raise InputError(
                f"this state is at step {loaded.step}, group {loaded.offset}, and run {self._store.name!r} has only "
                f"reached step {head.step}, group {head.offset}: it is from another run"
            )
        if loaded.sealed_at and await self._sealed_at(loaded.step) not in (None, loaded.sealed_at):
            raise InputError(
                f"this state is from another run: step {loaded.step} of {self._store.name!r} is not its own"
            )
        if loaded.share not in (None, (self._cursor_id.rank, self._cursor_id.world_size)):
            raise InputError(
                "with `groups()` each rank needs its own state, and this is that of rank {} of {}".format(*loaded.share)
            )
        await self._claim(loaded)

    async def _sealed_at(self, number: int) -> float | None:
        with suppress(UnavailableError):  # It is in an archive that this process cannot see, and may not need.
            if number and (sealed := await self._history.step(number)):
                return sealed.time
        return None


def _actions(experience: Experience) -> int:
    return len(experience.response_ids) if experience.mask is None else int(experience.mask.sum())


def _versions_in(group: Group) -> set[int]:
    return {version for experience in group.experiences for _, _, version in experience.spans}


class Reader:
    """The blocking form of `AsyncReader`."""

    def __init__(self, inner: AsyncReader, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge

    def steps(self, timeout: float | None = None) -> Iterator[Step]:
        for step in self._bridge.iterate(self._inner.steps(timeout)):
            step.ack = partial(lambda ack: self._bridge.run(ack()), step.ack)
            yield step

    def groups(self, timeout: float | None = None) -> Iterator[Group]:
        return self._bridge.iterate(self._inner.groups(timeout))

    def dataset(self, timeout: float | None = None) -> "StepDataset":
        """The steps as a torch `IterableDataset`."""
        from rollstream.client.dataset import StepDataset

        return StepDataset(self, timeout)

    def state_dict(self, *, step: int | None = None, timeout: float = 300) -> dict[str, Any]:
        return self._bridge.run(self._inner.state_dict(step=step, timeout=timeout))

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._bridge.run(self._inner.load_state_dict(state))
