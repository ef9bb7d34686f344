"""Works out from the journal what the feeder has submitted, to submit it again or to resume it.

Every batch that is read from the task files is checked against the digest of its first submission. A run that was
rewound or forked is replayed from there, since its earlier batches may be of other files.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, suppress
from typing import Self

import msgspec

from rollstream.config import Config
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError
from rollstream.producers import evals
from rollstream.producers.checkpoint import FeederState, PlannedBatch
from rollstream.producers.curriculum.mixing import Mix, TaskSource
from rollstream.producers.curriculum.rewinding import SetProgress, UsedTasks
from rollstream.producers.sources.reader import TaskReader
from rollstream.producers.sources.task_cache import TaskCache
from rollstream.producers.submit import planned_tasks, submit_batch
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.reading import stored_reading
from rollstream.store.recovery.rewind import JournalLedger
from rollstream.store.tasks.batches import digest_of
from rollstream.wire import Task
from rollstream.wire.batch_ids import eval_batch_id, eval_key, training_batch_id
from rollstream.wire.journal import Sealed, Submitted


class FeederReplay:
    """The feeder's past batches. As a context manager, it closes the task files that it has opened."""

    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store, self._history = config, store, History(store.log, config.dir)
        self._exits = ExitStack()
        self._caches: dict[int, dict[str, TaskCache]] = {}
        self._state = FeederState()
        self._mix: Mix | None = None
        self._of_stage: set[str] = set()
        """The ids of the batches that the replay has picked in its current stage."""
        self._reading: int | None = None

    async def __aenter__(self) -> Self:
        self._reading = await stored_reading(self._config, self._store.client)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._exits.close()

    async def submit_again(self, batch_ids: Sequence[str]) -> None:
        """Submit these training batches again, which queues only their lost tasks."""
        without_rows = set()
        for batch_id in batch_ids:
            record = await self._store.batches.get(batch_id)
            submitted = record and (await self._history.records(record.position - 1))[0]
            if isinstance(submitted, Submitted) and submitted.rows:
                batch = PlannedBatch(batch_id, submitted.rows)
                await self._submit(batch, await asyncio.to_thread(self._in_any_stage, batch, submitted))
            else:
                without_rows.add(batch_id)
        if without_rows:
            async for batch, tasks in self._replay():
                if batch.id in without_rows:
                    await self._submit(batch, tasks)
                    without_rows.remove(batch.id)
                if not without_rows:
                    return

    async def rebuild_checkpoint(self) -> FeederState:
        """Save and return the checkpoint of a feeder that has submitted exactly the batches in the journal."""
        archived, unfinished = (await self._store.log.archived()).position, []
        async for batch, _ in self._replay():
            record = await self._store.batches.get(batch.id)
            if not record or record.pending or record.last_position > archived:
                unfinished.append(batch)
        state = self._state
        state.taskset_states = [source.checkpoint() for source in self._mix.sources.values()] if self._mix else []
        state.evaluated, last_eval = await self._last_eval()
        # The feeder opens only its current stage, so it could not submit an earlier stage's batch again.
        state.open = [batch for batch in unfinished if batch.id in self._of_stage] + last_eval
        await Checkpoint(self._store.client, self._config.dir, "explorer").save(msgspec.to_builtins(state))
        await self._store.batches.end_of_data(False)
        return state

    async def _submit(self, batch: PlannedBatch, tasks: list[Task]) -> None:
        await submit_batch(self._store, batch.id, tasks, "train", wait=False, origin=batch.origin())

    async def _replay(self) -> AsyncIterator[tuple[PlannedBatch, list[Task]]]:
        """Pick each training batch in the journal again, in order, which takes the state to where the feeder's was."""
        self._state, self._mix, self._of_stage, sealed = FeederState(), None, set(), 0
        if rewound := (await self._store.ledger()).rewound:
            await (ledger := JournalLedger()).catch_up(self._history, until=rewound)
            await self.start_at_rewind(ledger, self._history)
            sealed = len(ledger.lineage.steps)
        async for records in self._history.replay(rewound):
            for record in records:
                if isinstance(record, Sealed):
                    sealed = record.step
                elif isinstance(record, Submitted) and record.batch == self._next_id():
                    yield await asyncio.to_thread(self._pick, record, sealed)

    async def start_at_rewind(self, ledger: JournalLedger, history: History) -> tuple[int, list[SetProgress]]:
        """Take the state to the rewind that `ledger` ends with. Returns its stage, and where each task set stands."""
        config, rewound = self._config, ledger.lineage.rewinds[-1]
        evaluated = (eval_key(one.submitted.batch)[1] for one in ledger.kept_evals(rewound.step, is_fork=False))
        self._state = state = FeederState(position=rewound.position, rewound=rewound.position)
        state.evaluated = max((version for version in evaluated if version is not None), default=None)
        if not config.plan:
            return 0, []
        used = await asyncio.to_thread(UsedTasks, ledger, history)
        state.latest_iteration, state.stage = ledger.last_fed(), used.stage_in(config.plan)
        state.stage_first_batch = used.stage.first_batch
        # Without `stages`, `steps` counts from the run's first step.
        state.stage_start = used.steps_before_stage if config.stages else 0
        if not (config.training and config.training.groups_per_step):
            # A step is then one batch, and the numbers of the withdrawn batches are not used again.
            state.stage_start += state.latest_iteration - rewound.step
        self._mix = await asyncio.to_thread(self._new_mix, state.stage)
        return state.stage, await used.apply(self._mix, self._open)

    def _next_id(self) -> str:
        return training_batch_id(self._state.latest_iteration + 1)

    def _pick(self, submitted: Submitted, sealed: int) -> tuple[PlannedBatch, list[Task]]:
        """Pick one batch again, from the current stage or else a later one. `sealed` is the step that preceded it."""
        state, stages, training = self._state, self._config.plan, self._config.training
        steps = sealed if training and training.groups_per_step else state.latest_iteration
        candidates = list(range(state.stage, len(stages)))
        # Two stages may begin and go on with the same rows, so one that has had its steps is tried last.
        if candidates and (limit := stages[state.stage].steps) and steps - state.stage_start >= limit:
            candidates.append(candidates.pop(0))
        for stage in candidates:
            mix = self._mix if self._mix and stage == state.stage else self._new_mix(stage)
            batch = PlannedBatch.of(submitted.batch, mix.pick(submitted.size))
            # A selector that learns picks other rows now, but moves through its epochs at the same pace.
            if mix.learns and batch.sets and submitted.rows:
                batch.sets = submitted.rows
            batch.stage, batch.epochs = submitted.stage, submitted.epochs
            if tasks := self._matching_tasks(batch, stage, submitted):
                if stage != state.stage:
                    state.stage, state.stage_start, state.position = stage, steps, submitted.position
                    state.stage_first_batch, self._of_stage = state.latest_iteration + 1, set()
                self._mix, state.latest_iteration = mix, state.latest_iteration + 1
                self._of_stage.add(batch.id)
                return batch, tasks
        raise _mismatch(submitted)

    def _in_any_stage(self, batch: PlannedBatch, submitted: Submitted) -> list[Task]:
        """Return the tasks of a batch whose rows are in the journal."""
        for index, stage in enumerate(self._config.plan):
            has_sets = {name for name, _ in batch.sets} <= {taskset.name for taskset in stage.tasks}
            if has_sets and (tasks := self._matching_tasks(batch, index, submitted)):
                return tasks
        raise _mismatch(submitted)

    def _matching_tasks(self, batch: PlannedBatch, stage: int, submitted: Submitted) -> list[Task] | None:
        with suppress(LookupError):
            caches = self._stage_caches(stage)
            if digest_of(tasks := planned_tasks(batch, caches), "train") == submitted.digest:
                return tasks
        return None

    def _new_mix(self, index: int) -> Mix:
        stage, caches = self._config.plan[index], self._stage_caches(index)
        return Mix([TaskSource(s, caches[s.name], self._config, None, stage.steps is not None) for s in stage.tasks])

    def _stage_caches(self, index: int) -> dict[str, TaskCache]:
        if index not in self._caches:
            self._caches[index] = {source.name: self._open(source) for source in self._config.plan[index].tasks}
        return self._caches[index]

    def _open(self, source: SourceConfig) -> TaskCache:
        cache = TaskCache(TaskReader(source, self._config, reading=self._reading), self._config.dir)
        self._exits.callback(cache.close)
        return cache

    async def _last_eval(self) -> tuple[int | None, list[PlannedBatch]]:
        """Return the last version whose eval the feeder began, and its batches unless a rewind has kept that eval."""
        sources = self._config.eval.tasks if self._config.eval else []
        for version in range((await self._store.ledger()).version, -1, -1) if sources else ():
            first = await self._store.batches.get(eval_batch_id(sources[0].name, version, 1))
            if first and first.position > self._state.rewound:
                sizes = [await asyncio.to_thread(len, self._open(source)) for source in sources]
                plans = (evals.plan_batches(source, size, version) for source, size in zip(sources, sizes, strict=True))
                return version, [batch for plan in plans for batch in plan]
        return self._state.evaluated, []


def _mismatch(submitted: Submitted) -> InputError:
    return InputError(
        f"they no longer give the tasks of batch {submitted.batch!r}. Put back the task files and the settings with "
        "which it was submitted, and repair again"
    )
