"""The feeder submits the config's task sets and evals to the run, keeping only a window of them in Redis.

A batch's rows go into the checkpoint before it is submitted, and stay there until it is finished and archived.
Submitting is idempotent, so a new feeder starts by submitting those batches again, whether it was the last feeder or
Redis that died. The checkpoint is written once for each refill of the window, not for each batch.

After a rewind or a fork the checkpoint is out of date, and is worked out again from the journal.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import msgspec

from rollstream.config import Config
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError, RollstreamError
from rollstream.monitoring.due_evals import due_version
from rollstream.producers import evals
from rollstream.producers.checkpoint import FeederState, PlannedBatch
from rollstream.producers.curriculum.mixing import Mix, TaskSource, selector_class
from rollstream.producers.replay import FeederReplay
from rollstream.producers.sources.reader import TaskReader
from rollstream.producers.sources.task_cache import TaskCache
from rollstream.producers.sources.text import ChangedError
from rollstream.producers.submit import planned_tasks, submit_batch
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.hint import put_back_error
from rollstream.store.recovery.reading import stored_reading
from rollstream.store.tasks.ledger import Ledger
from rollstream.wire import Kind, Task
from rollstream.wire.batch_ids import training_batch_id
from rollstream.wire.journal import BatchStage, Outcome, Record

log = logging.getLogger(__name__)

MIN_WINDOW = 1024
"""The smallest window of queued tasks that the feeder refills, unless a selector learns from results."""
_WINDOW_BYTES = 128 << 20
"""The window has fewer tasks where they would take more than this, as with large images, but at least two batches."""
_POLL_INTERVAL = 0.1
"""Seconds between polls. Admission and new weights add nothing to the journal, so watching it is not enough."""
_RECONCILE_INTERVAL = 1.0


def check_selectors(config: Config) -> None:
    """Import and check the selectors, before any service starts."""
    for stage in config.plan:
        for taskset in stage.tasks:
            selector_class(taskset, config)


async def run_feeder(config: Config, store: Store) -> None:
    """Run the feeder until every task is submitted, finished and archived.

    If the config has evals it never returns, since more weights may be published.
    """
    while True:
        with ExitStack() as exits:
            try:
                if await Feeder(config, store, exits).run():
                    return
            except ChangedError as error:
                log.warning("%s, so it is read again", error)
                await asyncio.sleep(1)


async def feed_after_rewinds(config: Config, store: Store) -> None:
    """Once `run_feeder` has returned, run it again whenever the trainer rewinds the run. This never returns."""
    while True:
        state = await Checkpoint(store.client, None, "explorer").read_hash() or {}
        async for _ in store.log.watch():
            if await store.client.counter("rewound") != state.get("rewound", 0):
                break
        await run_feeder(config, store)


def _within_bytes(mix: Mix, window: int) -> int:
    """Return how many of `window` tasks may be queued, going by the size of those that have been read."""
    size = max(1, *(source.cache.mean_bytes for source in mix.sources.values()))
    return min(window, max(2 * mix.batch_size, _WINDOW_BYTES // size))


class Feeder:
    """Plans, checkpoints and submits a run's batches.

    A new one is built after a rewind, or if a task file changes while it is read.
    """

    def __init__(self, config: Config, store: Store, exits: ExitStack) -> None:
        self._config, self._store, self._exits, self._stages = config, store, exits, config.plan
        self._groups_per_step = config.training and config.training.groups_per_step
        self._checkpoint = Checkpoint(store.client, config.dir, "explorer")
        self._history = History(store.log, config.dir)
        self._state = FeederState()
        self._reading: int | None = None
        self._mix: Mix | None = None
        self._caches: dict[tuple[Kind, str], TaskCache] = {}
        self._stage_submitted = False
        """Whether the current stage has nothing more to submit."""
        self._last_reconciled = 0.0
        self._guard, self._restored = store.client.rollback_guard(), 0.0
        self._last_delivery = (-1, 0)
        """The counts of delivered and of dropped tasks when a new delivery was last seen."""

    async def run(self) -> bool:
        """Feed the run. Returns True once that is done, or False if the run has been rewound."""
        await self._resume()
        async for _ in self._store.log.watch(lambda: _POLL_INTERVAL):
            ledger, state = await self._store.ledger(), self._state
            if ledger.rewound != state.rewound:
                break
            # A wipe and a restore can both happen between two of this process's commands, with no outage to see.
            if rolled_back := self._guard.tripped or ledger.restored != self._restored:
                self._guard, self._restored = self._store.client.rollback_guard(), ledger.restored
                # Batches that Redis lost must be submitted again before the end of the data is marked.
                self._last_reconciled = 0
            if changed := await self._reconcile(ledger):
                ledger = await self._store.ledger()
            # A restore does not recover this value, and without it clients would wait for an eval that is done.
            if rolled_back:
                await self._store.control.evaluated_version.set(state.evaluated)
            planned = await self._plan_evals(ledger) + await self._plan_training(ledger)
            if planned or changed:
                state.open += planned
                await self._save()
                await self._submit(planned)
            if not self._stage_submitted:
                continue
            if state.stage + 1 < len(self._stages):
                if not any(batch.kind == "train" for batch in state.open):
                    await self._next_stage()
            elif planned or not ledger.ended:
                await self._store.batches.end_of_data(rewound=state.rewound)
            elif not state.open and not self._config.eval:
                state.ended_at = ledger.submitted
                await self._save()
                return True
        return False

    async def _resume(self) -> None:
        """Load the checkpoint, open the current stage, and submit the open batches again."""
        self._state = state = FeederState.of(await self._checkpoint.load(), self._config.dir)
        if state.rewound != (await self._store.ledger()).rewound:
            await self._store.notes.feeder.set("finding the tasks that the run has used")
            async with FeederReplay(self._config, self._store) as replay:
                self._state = state = await replay.rebuild_checkpoint()
        state.position, state.ended_at = min(state.position, (await self._store.log.head()).position), None
        self._reading = await stored_reading(self._config, self._store.client)
        for source in self._config.eval.tasks if self._config.eval else ():
            self._open_cache("eval", source)
        await self._open_stage()
        await self._submit(state.open, again=True)

    def _open_cache(self, kind: Kind, source: SourceConfig) -> TaskCache:
        reader = TaskReader(source, self._config, reading=self._reading)
        cache = self._caches[kind, source.name] = TaskCache(reader, self._config.dir)
        self._exits.callback(cache.close)
        return cache

    async def _open_stage(self) -> None:
        state, self._stage_submitted = self._state, False
        if not self._stages:
            return
        if state.stage >= len(self._stages):
            raise put_back_error(self._config, f"the run has reached stage {state.stage + 1}, which the config lacks")
        stage, saved = self._stages[state.stage], {saved.name: saved for saved in state.taskset_states}
        if missing := saved.keys() - {taskset.name for taskset in stage.tasks}:
            raise put_back_error(self._config, f"the run was started with the task set {min(missing)!r}, which is gone")

        def read() -> Mix:
            endless = stage.steps is not None
            return Mix(
                [
                    TaskSource(s, self._open_cache("train", s), self._config, saved.get(s.name), endless)
                    for s in stage.tasks
                ]
            )

        await self._store.notes.feeder.set(f"reading {', '.join(s.path for s in stage.tasks)}")
        self._mix = await asyncio.to_thread(read)
        await self._store.notes.feeder.set(None)
        await Checkpoint(self._store.client, self._config.dir, "stage").save({"latest_stage": state.stage})
        if self._config.stages:
            log.info("stage %d of %d %s", state.stage + 1, len(self._stages), stage.name)

    async def _next_stage(self) -> None:
        state, self._mix = self._state, None
        for key in [key for key in self._caches if key[0] == "train"]:
            self._caches.pop(key).close()
        state.stage, state.stage_first_batch, state.taskset_states = state.stage + 1, state.latest_iteration + 1, []
        ledger = await self._store.ledger()
        state.stage_start = ledger.sealed if self._groups_per_step else state.latest_iteration
        state.position = ledger.position
        await self._save()
        await self._open_stage()

    async def _save(self) -> None:
        if self._mix:
            sources = self._mix.sources.values()
            self._state.taskset_states = await asyncio.to_thread(lambda: [source.checkpoint() for source in sources])
        await self._checkpoint.save(msgspec.to_builtins(self._state))

    async def _plan_evals(self, ledger: Ledger) -> list[PlannedBatch]:
        version = await due_version(self._config, self._store, ledger, self._state.evaluated)
        if version is None or not self._config.eval:
            return []
        planned: list[PlannedBatch] = []
        self._state.evaluated = version
        for source in self._config.eval.tasks:
            size = await asyncio.to_thread(len, self._caches["eval", source.name])
            planned += evals.plan_batches(source, size, version)
        return planned

    async def _plan_training(self, ledger: Ledger) -> list[PlannedBatch]:
        """Plan the training batches that refill the window, within the stage's `steps`."""
        if not (mix := self._mix) or mix.exhausted:
            return []
        state, steps = self._state, self._stages[self._state.stage].steps
        tasks = batches = float("inf")
        if steps and self._groups_per_step:
            # Plan exactly the tasks that the remaining steps lack. Each task that is dropped adds one more.
            steps += state.stage_start - ledger.sealed
            self._stage_submitted = steps <= 0
            tasks = steps * self._groups_per_step - ledger.unsealed - ledger.pending_train
            self._check_progress(mix, ledger)
        elif steps:
            batches = steps + state.stage_start - state.latest_iteration
            self._stage_submitted = batches <= 0
        runners = self._config.runners
        window = max(MIN_WINDOW, 4 * runners.count * runners.slots)
        if mix.learns:  # The window is small, since rows that are picked early cannot benefit from later results.
            window = max(2 * mix.batch_size, self._groups_per_step or 0)
        if self._stage_submitted or tasks <= 0 or ledger.queued > _within_bytes(mix, window) // 2:
            return []
        if mix.learns:
            await self._give_feedback(mix)
        return await asyncio.to_thread(self._pick, mix, window, ledger.queued, tasks, batches)

    def _pick(self, mix: Mix, window: int, queued: int, tasks: float, batches: float) -> list[PlannedBatch]:
        """Pick batches until the window is full, without exceeding the limits `tasks` and `batches`."""
        planned: list[PlannedBatch] = []
        stage = BatchStage(self._state.stage, self._stages[self._state.stage].name, self._state.stage_first_batch)
        while min(_within_bytes(mix, window) - queued, tasks, batches - len(planned)) > 0:
            if not (picks := mix.pick(int(min(mix.batch_size, tasks)))):
                break
            self._state.latest_iteration += 1
            planned.append(batch := PlannedBatch.of(training_batch_id(self._state.latest_iteration), picks))
            batch.stage, batch.epochs = stage, [mix.sources[name].epoch() for name in picks]
            size = sum(map(len, picks.values()))
            queued, tasks = queued + size, tasks - size
        self._stage_submitted = mix.exhausted
        return planned

    def _check_progress(self, mix: Mix, ledger: Ledger) -> None:
        """Raise if a long series of tasks has all been dropped.

        A stage that ends by `steps` would otherwise feed a broken workflow, or a filter that passes nothing, for ever.
        """
        delivered = ledger.outcomes["delivered"]
        dropped = sum(ledger.outcomes.values()) - delivered - ledger.outcomes["evaluated"]
        if delivered != self._last_delivery[0]:
            self._last_delivery = delivered, dropped
        if all(source.state.epoch for source in mix.sources.values()):
            in_a_row = dropped - self._last_delivery[1]
            if in_a_row > max(200, 3 * sum(len(source.cache) for source in mix.sources.values())):
                counts = ", ".join(f"{count:,} {name}" for name, count in ledger.outcomes.items() if count)
                raise RollstreamError(
                    f"none of the last {in_a_row:,} tasks was delivered, so no step can fill ({counts})"
                )

    async def _give_feedback(self, mix: Mix) -> None:
        """Pass the rewards of the training tasks that have finished since the last call to their selectors."""

        def give(records: Iterable[Record]) -> None:
            for record in records:
                if isinstance(record, Outcome) and record.kind == "train" and (summary := record.summary).rewards:
                    source = mix.sources.get(summary.taskset or "")
                    if source and source.learns and summary.row is not None and record.batch.startswith("train-"):
                        source.feedback(summary.row, summary.rewards)
                self._state.position = record.position

        async for records in self._history.replay(self._state.position):
            # A selector that was slow on the event loop would have the feeder replaced as frozen, at every start.
            await asyncio.to_thread(give, records)

    async def _submit(self, planned: Sequence[PlannedBatch], *, again: bool = False) -> None:
        """Submit planned batches. With `again`, they may be in Redis already, even from before a change of config."""
        for batch in list(planned):
            try:
                tasks = await self._load_tasks(batch, again)
                await submit_batch(self._store, batch.id, tasks, batch.kind, origin=batch.origin(self._state.rewound))
            except (InputError, LookupError) as error:
                if not again or isinstance(error, ChangedError):
                    raise
                # Training rows were checked on resume, so the cause is a changed setting or a changed eval set.
                if not await self._store.batches.get(batch.id):
                    if batch.kind == "train":
                        raise
                    self._state.open.remove(batch)
                log.info("batch %s stays as it was submitted, before the config changed", batch.id)
        if again or any(batch.kind == "eval" for batch in planned):
            await self._store.control.evaluated_version.set(self._state.evaluated)

    async def _load_tasks(self, batch: PlannedBatch, in_thread: bool) -> list[Task]:
        """Return a batch's tasks. `in_thread` is for rows that may not be cached yet, whose reading would block."""
        sets = {name: cache for (kind, name), cache in self._caches.items() if kind == batch.kind}
        return await asyncio.to_thread(planned_tasks, batch, sets) if in_thread else planned_tasks(batch, sets)

    async def _reconcile(self, ledger: Ledger) -> bool:
        """Forget the open batches that are finished and archived, and submit again those that Redis has lost.

        Returns whether it did either.
        """
        state, at_barrier = self._state, self._stage_submitted and not ledger.pending_train
        interval = _POLL_INTERVAL if at_barrier else _RECONCILE_INTERVAL
        if not state.open or time.monotonic() - self._last_reconciled < interval:
            return False
        self._last_reconciled = time.monotonic()
        if at_barrier and any(batch.kind == "train" for batch in state.open):
            await self._store.log.request_archive()
        known = list(zip(state.open, await self._store.batches.get_many([b.id for b in state.open]), strict=True))
        lost = [batch for batch, record in known if not record or record.lost]
        state.open = [
            batch
            for batch, record in known
            if not record or record.lost or record.pending or record.last_position > ledger.archived
        ]
        if lost:
            state.position = min(state.position, ledger.position)
            await self._submit(lost, again=True)
        return bool(lost) or len(state.open) < len(known)
