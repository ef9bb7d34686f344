"""Takes a live run back to the trainer's checkpoint, for `load_state_dict(state, replay=False)`."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from rollstream.errors import InputError
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.recovery.checkpoints import Checkpoint, as_fields
from rollstream.store.recovery.rewind import JournalLedger, tasks_of
from rollstream.util.formatting import counted
from rollstream.wire import Task, encode_task
from rollstream.wire.journal import Outcome, Rewound

log = logging.getLogger(__name__)

_PAUSE = 60
"""The seconds for which each attempt pauses admission."""
_ARCHIVE_TIMEOUT = 300


class Rewind:
    """One rewind to `step`. `checkpoint` is the run's `trainer` checkpoint for that step."""

    def __init__(self, store: Store, history: History, step: int, checkpoint: Mapping[str, Any]) -> None:
        self._store, self._history, self._step, self._checkpoint = store, history, step, checkpoint
        self._ledger = JournalLedger()
        self._tasks: dict[int, Task] = {}
        """The tasks that are to be queued again, by their outcome's position."""

    async def attempt(self, rewound: int) -> None:
        """Rewind the run, unless it changes meanwhile. `rewound` is the position of its latest rewind."""
        client = self._store.client
        # The slow reading, and any refusal, come before the run is paused.
        await self._plan()
        await client.run("recovery/rewind_begin", {"seconds": _PAUSE, "rewound": rewound})
        await self._history.flush(_ARCHIVE_TIMEOUT)
        record, requeued = await self._plan()
        tasks = [self._tasks[outcome.position] for outcome in requeued]
        heads = [
            {
                "batch": outcome.batch,
                "id": outcome.task_id,
                "kind": "train",
                "n": task.n,
                "workflow": task.workflow or "",
            }
            for outcome, task in zip(requeued, tasks, strict=True)
        ]
        args = {"after": self._ledger.lineage.position, "rewound": rewound, "record": record, "requeued": heads}
        args["checkpoint"] = as_fields(self._checkpoint)
        if await client.run("recovery/rewind_end", args, [encode_task(task) for task in tasks]):
            if any(change.withdrawn for change in record.batches):
                await self._store.notes.feeding.set(True)  # If the feeder has exited, the status now says so.
            await self._history.flush(_ARCHIVE_TIMEOUT)
            self._report(record)

    async def _plan(self) -> tuple[Rewound, list[Outcome]]:
        """Return the record of the rewind as of now, and the outcomes whose tasks it queues again."""
        ledger, pacing = self._ledger, await self._store.weights.pacing()
        await ledger.catch_up(self._history)
        feeder = await Checkpoint(self._store.client, None, "explorer").read_hash()
        record = await asyncio.to_thread(ledger.plan, self._step, feeder or {})
        if pacing.groups_per_step:
            record.order = []
        elif record.order and feeder and feeder.get("latest_iteration"):
            raise InputError(
                "replay=False cannot keep the order of this run's steps, each of which is one batch, since some come "
                "from the config's tasks and others from `submit`: use `rollstream fork`"
            )
        requeued = [ledger.batches[one.batch].outcomes[task] for one in record.batches for task in one.requeued]
        unread = [outcome for outcome in requeued if outcome.position not in self._tasks]
        self._tasks |= {outcome.position: task async for outcome, task in tasks_of(self._history, unread)}
        return record, requeued

    def _report(self, record: Rewound) -> None:
        lineage, step = self._ledger.lineage, self._step
        log.warning(
            "run %r goes back from step %d to step %d, and generates the later steps anew once it has that step's "
            "weights. The old ones stay in its archive, as superseded",
            self._store.name,
            len(lineage.steps),
            step,
        )
        withdrawn = {one.batch for one in record.batches if one.withdrawn}
        dropped = sum(
            outcome.outcome != "dead" and not outcome.size and not lineage.is_within(outcome, step)
            for name, batch in self._ledger.batches.items()
            if name not in withdrawn
            for outcome in batch.outcomes.values()
        )
        if dropped:
            log.warning(
                "%s that came through `submit` and were filtered or cancelled after step %d will not run again, since "
                "the archive does not have them. To have them, submit them in a new batch, or use `rollstream fork`",
                counted(dropped, "task"),
                step,
            )
