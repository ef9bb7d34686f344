"""A reader: a named cursor on the run's log of delivered groups.

A step's groups are fixed when it is sealed, so a reader's position is a step's number, whatever its number of ranks.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rollstream.client.gpu_sharing import SharedGpuWarning, freeing_cache_for_engines
from rollstream.client.reading.deadlock import DeadlockDetector
from rollstream.client.reading.lost import at_end, past_lost, without_lost
from rollstream.client.reading.moved_model import follow_moved_model
from rollstream.client.reading.replays import warn_of_no_state, warn_of_replay
from rollstream.client.reading.rewind import Rewind
from rollstream.client.reading.rollback import HandedOut, is_archived
from rollstream.client.step import Step
from rollstream.errors import InputError, UnavailableError
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.log.streams import CursorId, ReplayError
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.reader_state import ReaderState
from rollstream.util import formats
from rollstream.util.bridge import Bridge
from rollstream.util.gpus import free_gpu_cache
from rollstream.util.tuning import gc_paused
from rollstream.wire import Group, decode_group
from rollstream.wire.codec import Payload
from rollstream.wire.journal import GroupLayout, Sealed
from rollstream.wire.weights import Version

if TYPE_CHECKING:
    from rollstream.client.dataset import StepDataset

_PAGE_SIZE = 64


class AsyncReader:
    """The asyncio twin of `Reader`. It has no `dataset`.

    Iterate over `steps` and `groups` with `async for`. Await the other methods, and each step's `ack()`.
    """

    def __init__(
        self, store: Store, history: History, name: str, rank: int, world_size: int, folder: Path | None = None
    ) -> None:
        if not 0 <= rank < world_size:
            raise InputError(f"rank {rank} is not within a world_size of {world_size}")
        self._store, self._history, self._folder = store, history, folder
        self._cursor_id = CursorId(name, rank, world_size, secrets.token_hex(8))
        self._claimed = self._is_trainer = self._is_colocated = False
        self._step = self._offset = 0
        self._handed_before = 0
        """The last step that this rank had been handed when its cursor was claimed."""
        self._warns = False
        """Whether the next replayed step gets a warning."""
        self._handed_out = HandedOut(store.log, history)
        self._shared_gpus = SharedGpuWarning(store)

    async def _claim(self, state: ReaderState | None = None, *, replay: bool = True) -> None:
        """Take over this rank's cursor, fencing its earlier reader: on first use, and again to move it to `state`."""
        if state or not self._claimed:
            pacing = await self._store.weights.pacing()
            self._is_trainer = pacing.trainer == self._cursor_id.name
            self._is_colocated = self._is_trainer and pacing.colocated_engines > 0
            cursor_id = self._cursor_id._replace(token=secrets.token_hex(8)) if state else self._cursor_id
            step, offset = (state.step, state.offset) if state else (None, None)
            cursor = await self._store.log.move(cursor_id, claim=True, step=step, offset=offset, no_replay=not replay)
            self._step, self._offset, self._handed_before = cursor
            self._cursor_id, self._claimed = cursor_id, True
            self._warns = cursor_id.name == (pacing.trainer or "trainer") and cursor_id.rank == 0
            self._handed_out.reset()
            if self._warns and self._is_trainer and self._step and not state:
                warn_of_no_state(cursor_id.name, self._step)

    async def steps(self, timeout: float | None = None) -> AsyncIterator[Step]:
        """Yield this rank's share of each step. See `Reader.steps`."""
        await self._claim()
        while sealed := await self._await_step(self._step + 1, timeout):
            rest, lost = await without_lost(self._store, sealed)
            step = await self._read(rest)
            step.lost = lost
            await self._handed_out.advance(sealed, f"step {sealed.step}")
            await self._store.log.move(self._cursor_id, handed=step.number)
            self._step = step.number
            if step.replayed and self._warns:
                self._warns = False
                warn_of_replay(step, self._handed_before)
            may_not_publish = self._is_colocated and self._cursor_id.world_size > 1
            async with freeing_cache_for_engines(self._store) if may_not_publish else nullcontext():
                yield step

    async def _make_way_for_engines(self) -> None:
        """Before the trainer waits, free its GPU cache for colocated engines, and warn of any other on its GPUs."""
        if self._is_colocated:
            free_gpu_cache()
        if self._is_trainer:
            await self._shared_gpus.check_in_use()

    async def _await_step(self, number: int, timeout: float | None) -> Sealed | None:
        """Wait until a step is sealed and return its record, or None at the end of the data."""
        await self._make_way_for_engines()
        what = f"step {number}"
        wait = Wait(self._store, what, timeout, for_training=True)
        deadlock = DeadlockDetector(self._store, self._cursor_id.name, what, number)
        await self._store.log.move(self._cursor_id, awaited=number)
        sealed = await self._history.step(number)
        while not sealed:
            ledger = await self._store.ledger()
            await self._handed_out.check()
            if ledger.sealed < number:
                if await at_end(self._store, ledger):
                    return None
                await wait.check()
                if self._is_trainer:
                    await deadlock.check(ledger)
            sealed = await self._history.step(number, wait.read_timeout)
            # This raises if another reader has claimed the rank meanwhile.
            await self._store.log.move(self._cursor_id, awaited=number)
        while self._is_trainer:
            view = await self._store.weights.view()
            # The trainer needs the GPU memory of colocated engines, so it gets the step only once they sleep.
            if not view.serving.colocated or (not view.loading and (view.serving.asleep or number <= view.step)):
                break
            await wait.check()
            await self._store.weights.changed(view.cursor, wait.read_timeout)
        return sealed

    async def _read(self, sealed: Sealed) -> Step:
        """Fetch and return this rank's share of a step.

        The step's record has each group's layout, so the ranks agree on its totals without communicating. Where it
        lacks one, every rank fetches that group.
        """
        _, rank, world_size, _ = self._cursor_id
        layouts = list(sealed.layouts) or [GroupLayout() for _ in sealed.offsets]
        wanted = [index for index, layout in enumerate(layouts) if index % world_size == rank or not layout.lengths]
        own_groups: list[Group] = []
        for first in range(0, len(wanted), _PAGE_SIZE):
            page = wanted[first : first + _PAGE_SIZE]
            payloads = await self._history.groups_at([sealed.offsets[index] for index in page])
            with gc_paused():
                groups = list(map(decode_group, payloads))
            for index, group in zip(page, groups, strict=True):
                if not layouts[index].lengths:
                    layouts[index] = GroupLayout.of(group)
                if index % world_size == rank:
                    own_groups.append(group)
        lengths = [[n for layout in layouts[each::world_size] for n in layout.lengths] for each in range(world_size)]
        tokens = sum(layout.action_tokens for layout in layouts)
        used = {version for layout in layouts for version in layout.versions}
        versions = await self._mark_abandoned(own_groups, used)
        await follow_moved_model(self._store, own_groups)
        oldest = min((versions[number].step if number in versions else 0 for number in used), default=sealed.step)
        ack = partial(self._ack, self._cursor_id, sealed.step)
        staleness, current = max(0, sealed.step - 1 - oldest), await self._current(sealed.step, used, versions)
        step = Step(sealed.step, own_groups, ack, tokens, staleness, lengths, rank, _version=current, _sealed=sealed)
        if sealed.offsets and not own_groups:
            # This rank's padding rows need the arrays that the other ranks' rows have, such as expert routes.
            (payload,) = await self._history.groups_at(sealed.offsets[:1])
            step._like = next(iter(decode_group(payload).experiences), None)
        step.replayed = sealed.step <= self._handed_before or any(version.abandoned for version in versions.values())
        return step

    async def _current(self, step: int, used: set[int], versions: Mapping[int, Version]) -> int | None:
        """Return the one of the used versions that is certain to be the trainer's weights at the start of a step.

        It must be the latest publication, since a restored trainer may publish other weights under the same step.
        """
        newest = max(used, default=0)
        record = versions.get(newest) if newest else Version(0)
        if not record or record.abandoned or record.step != step - 1:
            return None
        return None if await self._store.weights.versions([newest + 1]) else newest

    async def _mark_abandoned(self, groups: Sequence[Group], used: set[int]) -> dict[int, Version]:
        """Set `abandoned` on the groups that abandoned weights sampled, and return the records of the used versions."""
        versions = await self._store.weights.versions(used - {0})
        if abandoned := {number for number, version in versions.items() if version.abandoned}:
            for group in groups:
                group.abandoned = not abandoned.isdisjoint(_versions_in(group))
        return versions

    async def _ack(self, cursor_id: CursorId, number: int) -> None:
        await self._store.log.move(cursor_id, step=number)

    async def groups(self, timeout: float | None = None) -> AsyncIterator[Group]:
        """Yield this rank's share of the delivered groups. See `Reader.groups`."""
        await self._claim()
        while payloads := await self._await_groups(timeout):
            cursor_id, after, guard = self._cursor_id, self._offset, self._store.client.rollback_guard()
            await self._handed_out.advance_to_head(f"groups up to number {after + len(payloads)}")
            if guard.tripped:
                continue
            with gc_paused():
                page = {
                    offset: decode_group(payload)
                    for offset, payload in enumerate(payloads, after + 1)
                    if (offset - 1) % cursor_id.world_size == cursor_id.rank
                }
            await self._mark_abandoned(list(page.values()), {v for group in page.values() for v in _versions_in(group)})
            await follow_moved_model(self._store, list(page.values()))
            for self._offset, group in page.items():
                yield group
                if self._cursor_id is not cursor_id:  # A state was loaded meanwhile.
                    break
            else:
                self._offset = after + len(payloads)

    async def _await_groups(self, timeout: float | None) -> list[Payload]:
        """Acknowledge the groups read so far and wait for the next page, which is empty at the end of the data."""
        await self._make_way_for_engines()
        what = "the next group"
        wait = Wait(self._store, what, timeout, for_training=True)
        deadlock = DeadlockDetector(self._store, self._cursor_id.name, what, None)
        if self._is_trainer and self._offset < await self._store.client.counter("rewound_offset"):
            await self._pass_superseded_groups()
        self._step = max(self._step, (await self._store.log.move(self._cursor_id, offset=self._offset)).step)
        self._offset, count = await past_lost(self._store, self._offset, _PAGE_SIZE)
        payloads = await self._history.groups(self._offset, count)
        while not payloads:
            ledger = await self._store.ledger()
            await self._handed_out.check()
            if ledger.offset <= self._offset:
                await self._store.log.move(self._cursor_id, offset=self._offset, awaited=ledger.sealed + 1)
                if await at_end(self._store, ledger):
                    break
                await wait.check()
                if self._is_trainer:
                    await deadlock.check(ledger)
            payloads = await self._history.groups(self._offset, count, wait.read_timeout)
        return payloads

    async def _pass_superseded_groups(self) -> None:
        """Move past the groups from before the latest rewind, which the trainer has either used or given up."""
        if self._step < (ledger := await self._store.ledger()).rewound_step:
            raise InputError(
                f"the run went back to step {ledger.rewound_step}, and `groups()` cannot tell the groups of the "
                "steps before from the superseded ones: read those with `steps()`"
            )
        self._offset = ledger.rewound_offset

    async def state_dict(self, *, step: int | None = None, timeout: float = 300) -> dict[str, Any]:
        """Return the reader's position. See `Reader.state_dict`."""
        await self._claim()
        if step is not None and not 0 <= step <= self._step:
            raise InputError(f"cannot save a state at step {step}: this reader has handed out steps up to {self._step}")
        state = ReaderState(formats.READER_STATE.version, self._step if step is None else step, offset=self._offset)
        state.sealed_at = await self._sealed_at(state.step)
        if state.offset:
            state.share = self._cursor_id.rank, self._cursor_id.world_size
        await self._store.log.move(self._cursor_id, offset=state.offset)
        await self._history.flush(timeout)
        # The model must not be saved beside a state whose step now has other groups than it was trained on.
        await self._handed_out.check()
        if self._cursor_id.name == ((await self._store.weights.pacing()).trainer or "trainer"):
            await self._checkpoint().save(state.as_checkpoint())
        return state.as_dict()

    def _checkpoint(self) -> Checkpoint:
        # If this process cannot see the run's folder, the archiver writes the checkpoint's file.
        return Checkpoint(
            self._store.client, self._folder if self._folder and self._folder.is_dir() else None, "trainer"
        )

    async def load_state_dict(self, state: Mapping[str, Any] | None, *, replay: bool = True) -> None:
        """Move the reader to a saved position. See `Reader.load_state_dict`."""
        if isinstance(state, Mapping) and isinstance(found := state.get("format"), int):
            formats.READER_STATE.check(found, "this reader state")
        try:
            loaded = (
                ReaderState(formats.READER_STATE.version, 0) if state is None else msgspec.convert(state, ReaderState)
            )
        except msgspec.ValidationError as error:
            raise InputError(f"this is not what a reader's state_dict returned: {error}") from None
        wait = Wait(self._store, "Redis to be restored from the run's folder", None)
        while mismatch := await self._mismatch(loaded):
            if not is_archived(self._folder, loaded.step, loaded.sealed_at, loaded.offset):
                raise InputError(mismatch)
            await wait.check()
            await asyncio.sleep(0.1)
        if loaded.share not in (None, (self._cursor_id.rank, self._cursor_id.world_size)):
            raise InputError(
                "with `groups()` each rank needs its own state, and this is that of rank {} of {}".format(*loaded.share)
            )
        await (self._claim(loaded) if replay else self._claim_without_replay(loaded))

    async def _claim_without_replay(self, state: ReaderState) -> None:
        """Claim the cursor at `state`, after rewinding the run if this reader has been past that."""
        if state.offset:
            raise InputError("replay=False goes back to a step, and this state was saved by a reader of `groups()`")
        rewind = Rewind(self._store, self._history, state.step, state.as_checkpoint())
        while True:
            try:
                return await self._claim(state, replay=False)
            except ReplayError as error:
                if not self._is_trainer:
                    raise InputError(
                        "replay=False changes the run, so only its trainer may ask for it: the reader that the "
                        f"config's `training.reader` names, which {self._cursor_id.name!r} is not"
                    ) from None
                await rewind.attempt(error.rewound)
                await self._checkpoint().mirror()

    async def _mismatch(self, state: ReaderState) -> str | None:
        """Return why a state is not a position in the log as Redis has it, or None if it is one."""
        head = await self._store.log.head()
        if not (0 <= state.step <= head.step and 0 <= state.offset <= head.offset):
            return (
                f"this state is at step {state.step}, group {state.offset}, and run {self._store.name!r} has only "
                f"reached step {head.step}, group {head.offset}: it is from another run, "
                "or `replay=False`, a fork or a repair has taken this one back. Load an earlier checkpoint"
            )
        if state.sealed_at and await self._sealed_at(state.step) not in (None, state.sealed_at):
            return (
                f"this state is from another run: its step {state.step} is not that of {self._store.name!r}. A step "
                "that `replay=False` or a fork has superseded counts as another run's"
            )
        return None

    async def _sealed_at(self, number: int) -> float | None:
        with suppress(UnavailableError):  # The step is in an archive that this process cannot see and may not need.
            if number and (sealed := await self._history.step(number)):
                return sealed.time
        return None


def _versions_in(group: Group) -> set[int]:
    return {version for experience in group.experiences for _, _, version in experience.spans}


class Reader:
    """A named cursor on the run's delivered groups, for one rank. `Run.reader` returns one.

    Its first use fences any earlier reader of the same name and rank, which then raises FencedError. The data ends when
    the config's `tasks` do, or at `Run.end_of_data`.
    """

    def __init__(self, inner: AsyncReader, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge

    def steps(self, timeout: float | None = None) -> Iterator[Step]:
        """Yield this rank's share of each step after the last acknowledged one, until the data ends.

        Args:
            timeout: The most seconds to wait for each step, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. Call `steps` again to go on.
            RollstreamError: The next step cannot come until this trainer publishes weights, or tasks are missing.
            FormatError: The step's file in the archive is damaged. `rollstream verify --repair` is the way on.
        """
        for step in self._bridge.iterate(self._inner.steps(timeout)):
            step.ack = partial(lambda ack: self._bridge.run(ack()), step.ack)
            yield step

    def groups(self, timeout: float | None = None) -> Iterator[Group]:
        """Yield this rank's share of the delivered groups in the order that they finished, until the data ends.

        Asking for more acknowledges the groups before, up to 64 at a time.

        Args:
            timeout: The most seconds to wait for each group, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. Call `groups` again to go on.
            RollstreamError: The next group cannot come until this trainer publishes weights, or tasks are missing.
        """
        return self._bridge.iterate(self._inner.groups(timeout))

    def dataset(self, timeout: float | None = None) -> "StepDataset":
        """Return the steps as a torch `IterableDataset`.

        Args:
            timeout: The most seconds to wait for each step, or None for no limit.
        """
        from rollstream.client.dataset import StepDataset

        return StepDataset(self, timeout)

    def state_dict(self, *, step: int | None = None, timeout: float = 300) -> dict[str, Any]:
        """Return the reader's position as a small JSON-safe dict, to save with the model.

        It returns once the archive has everything before that position, so that the state outlives Redis. Any rank's
        state serves any number of ranks, except that with `groups` each rank needs its own.

        Args:
            step: The last step that the checkpoint has trained on, for a trainer that reads ahead. By default, the last
                step handed out.
            timeout: The most seconds to wait for the archive.

        Raises:
            FencedError: Redis has lost data that this reader handed out. Save nothing, and load the last checkpoint.
            InputError: The reader has not handed out `step`.
            WaitTimeoutError: The archive was not written in time.
        """
        return self._bridge.run(self._inner.state_dict(step=step, timeout=timeout))

    def load_state_dict(self, state: Mapping[str, Any] | None, *, replay: bool = True) -> None:
        """Move the reader to a saved position, whatever has been acknowledged since.

        It then yields exactly the steps that the checkpoint has not seen. Earlier readers of this rank are fenced.

        Args:
            state: What `state_dict` returned, or None to go back to the start.
            replay: Whether the steps that the reader had been handed past that position come again as they were, with
                `Step.replayed` set. With False the run goes back too, and generates them anew once you have published
                the checkpoint's weights. Every rank passes the same value.

        Raises:
            InputError: The state is malformed, from another run, or saved by another rank that read `groups`.
            FormatError: The state is from a newer release.
        """
        self._bridge.run(self._inner.load_state_dict(state, replay=replay))
