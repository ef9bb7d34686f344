"""Rewinds a run, so that it goes on after an earlier step: in place for `replay=False`, or as the start of a fork.

Nothing is deleted. One `Rewound` record supersedes what came after the step, and says what that does to each batch:

- A task is used if its group is in a step that is kept, or if it was dropped on the way to one. A dead task is not.
- The feeder's batches are withdrawn. The feeder then picks the unused tasks again, under the config as it is now.
- Other batches have their unused tasks queued again, as the archive has them. In a fork they are withdrawn too, since
  its producer may want other settings.
- An eval is kept if it had finished, and was of weights that are kept.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollstream.errors import InputError
from rollstream.store.log.history import History
from rollstream.store.log.lineage import Lineage
from rollstream.wire import Task, decode_group
from rollstream.wire.batch_ids import eval_key, training_batch_id, training_batch_number
from rollstream.wire.journal import (
    BatchRewind,
    Lost,
    Outcome,
    OutcomeName,
    Parent,
    Record,
    Refused,
    Retried,
    Rewound,
    Submitted,
    Summary,
)

_BYTES_PER_READ = 32 << 20
_GROUPS_PER_READ = 256


@dataclass
class BatchOutcomes:
    """A batch, and those of its outcomes that the ledger counts, by task id."""

    submitted: Submitted
    size: int
    """The number of its tasks that no rewind has withdrawn."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    withdrawn: bool = False
    dead: int = 0
    """How many of the withdrawn tasks were dead."""


def is_submitted(batch: BatchOutcomes, feeder: Mapping[str, Any]) -> bool:
    """Return whether a batch is of training tasks that a user submitted. `feeder` is the feeder's checkpoint."""
    is_fed = feeder.get("latest_iteration") and training_batch_number(batch.submitted.batch)
    return batch.submitted.kind == "train" and not is_fed


class JournalLedger:
    """The ledger's batches as the journal has them. Give `add` every record, in order."""

    def __init__(self) -> None:
        self.lineage = Lineage()
        self.batches: dict[str, BatchOutcomes] = {}
        """The batches by id, in the order of their latest submission."""
        self.refused: set[int] = set()
        """The versions that the engines could not load."""
        self.last_loss = 0
        """The position of the latest `Lost` record."""

    async def catch_up(self, history: History, until: int | None = None) -> None:
        """Add the journal's new records, up to the position `until` if that is given."""
        async for records in history.replay(self.lineage.position):
            for record in records:
                if until is not None and record.position > until:
                    return
                self.add(record)

    def add(self, record: Record) -> None:
        if isinstance(record, Submitted):
            kept = earlier.outcomes if (earlier := self.batches.pop(record.batch, None)) else {}
            self.batches[record.batch] = BatchOutcomes(record, record.size + len(kept), kept)
        elif isinstance(record, Outcome):
            self.batches[record.batch].outcomes[record.task_id] = _without_details(record)
        elif isinstance(record, Retried):
            del self.batches[record.batch].outcomes[record.task_id]
        elif isinstance(record, Lost):
            self.last_loss, outcomes = record.position, self.batches[record.batch].outcomes
            if (outcome := outcomes.get(record.task_id)) and outcome.position == record.outcome_position:
                outcome.size = 0
                if record.again:
                    del outcomes[record.task_id]
        elif isinstance(record, Refused):
            self.refused.add(record.version)
        elif isinstance(record, Rewound):
            for change in record.batches:
                self._apply(change, record.step)
        self.lineage.add(record)

    def _apply(self, change: BatchRewind, step: int) -> None:
        batch = self.batches[change.batch]
        for task_id in change.requeued:
            del batch.outcomes[task_id]
        if change.withdrawn:
            batch.outcomes = {name: end for name, end in batch.outcomes.items() if self._is_used(end, step)}
            batch.size, batch.withdrawn = len(batch.outcomes), True
            batch.dead += len(change.dead)

    def _is_used(self, outcome: Outcome, step: int) -> bool:
        return outcome.outcome != "dead" and self.lineage.is_within(outcome, step)

    def last_fed(self) -> int:
        """Return the number of the last training batch that the feeder has submitted."""
        return max((training_batch_number(name) or 0 for name in self.batches), default=0)

    def kept_evals(self, step: int, *, is_fork: bool) -> list[BatchOutcomes]:
        """Return the eval batches that a rewind to `step` keeps."""
        evals: dict[object, list[BatchOutcomes]] = {}
        for name, batch in self.batches.items():
            if batch.submitted.kind == "eval" and not batch.withdrawn:
                version = eval_key(name)[1]
                evals.setdefault(eval_key(name)[0] if version is None else version, []).append(batch)
        later = (
            one for one in self.lineage.publications.values() if one.step > step and not self.lineage.is_superseded(one)
        )
        first_later = next((one.position for one in later), self.lineage.position + 1)

        def is_kept(key: object, batches: list[BatchOutcomes]) -> bool:
            finished = all(len(batch.outcomes) == batch.size for batch in batches)
            if isinstance(key, int):
                # A fork at step 0 may have another model, whose first eval must not be taken for done.
                return finished and self.lineage.step_of_version(key) <= step and bool(step or not is_fork)
            return not is_fork or (finished and batches[-1].submitted.position < first_later)

        return [batch for key, batches in evals.items() if is_kept(key, batches) for batch in batches]

    def plan(self, step: int, feeder: Mapping[str, Any], parent: Parent | None = None) -> Rewound:
        """Return the record that rewinds the run to `step`. `feeder` is the feeder's checkpoint, or empty.

        The caller sets the record's position and time.
        """
        rewound = Rewound(step, parent=parent, position=0, time=0)
        first = self.batches.get(training_batch_id(1))
        if step and feeder.get("stage") and first and not first.submitted.stage:
            raise InputError(
                "this run was begun by an earlier release, which did not record the stage of each batch, and is past "
                "its first stage: it can go back only to step 0"
            )
        undone: list[Outcome] = []
        kept_evals = {batch.submitted.batch for batch in self.kept_evals(step, is_fork=bool(parent))}
        sealed_at = {record.batch: record.position for record in self.lineage.steps[:step]}
        for name, batch in self.batches.items():
            if name in kept_evals:
                continue
            unused = [outcome for outcome in batch.outcomes.values() if not self._is_used(outcome, step)]
            is_users = is_submitted(batch, feeder)
            if is_users and not parent:
                self._check_not_before_fork(step)
                if not batch.withdrawn and sealed_at.get(name, 0) < batch.submitted.position:
                    rewound.order.append(name)
                # A dead task waits for its retry. Nothing is left of a filtered one to run again.
                unused = sorted((outcome for outcome in unused if outcome.size), key=lambda outcome: outcome.seq)
                if unused:
                    rewound.batches.append(BatchRewind(name, _fewer(unused), requeued=[end.task_id for end in unused]))
            elif unused or len(batch.outcomes) < batch.size or (is_users and not batch.withdrawn):
                dead = [outcome.seq for outcome in unused if outcome.outcome == "dead"]
                kept = [task for task, end in batch.outcomes.items() if is_users and self._is_used(end, step)]
                rewound.batches.append(BatchRewind(name, _fewer(unused), dead, withdrawn=True, kept=kept))
            undone += unused
        rewound.totals = _totals_without(undone)
        return rewound

    def _check_not_before_fork(self, step: int) -> None:
        for rewound in self.lineage.rewinds:
            if rewound.parent and step < rewound.step:
                raise InputError(
                    f"this run was forked from {rewound.parent.name!r} at step {rewound.step}, so the tasks of its "
                    f"earlier steps have that run's settings. Load a checkpoint of step {rewound.step} or later, "
                    f"or fork again with `--step {step}`"
                )


def _without_details(outcome: Outcome) -> Outcome:
    """Return a copy of an outcome that has only what a rewind needs, since a long run has millions."""
    summary = outcome.summary
    brief = Summary(
        summary.rewards, samples=summary.samples, tokens=summary.tokens, taskset=summary.taskset, row=summary.row
    )
    return msgspec.structs.replace(outcome, summary=brief, reason="", traceback="", payload=b"")


def _fewer(undone: Iterable[Outcome]) -> dict[OutcomeName, int]:
    return {name: -count for name, count in Counter(outcome.outcome for outcome in undone).items()}


def _totals_without(undone: Iterable[Outcome]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for outcome in undone:
        summary = outcome.summary
        added: dict[str, float] = {
            f"samples:{outcome.outcome}": summary.samples,
            f"tokens:{outcome.outcome}": summary.tokens,
        }
        if outcome.kind == "train":
            added |= {"reward_sum": sum(summary.rewards), "reward_count": len(summary.rewards)}
        totals |= {name: totals.get(name, 0) - value for name, value in added.items()}
    return totals


async def tasks_of(history: History, outcomes: Sequence[Outcome]) -> AsyncIterator[tuple[Outcome, Task]]:
    """Yield each of these outcomes, whose groups were kept, with the task that its group has."""
    page, size = list[Outcome](), 0
    for count, outcome in enumerate(sorted(outcomes, key=lambda outcome: outcome.position), 1):
        page.append(outcome)
        if (size := size + outcome.size) >= _BYTES_PER_READ or len(page) == _GROUPS_PER_READ or count == len(outcomes):
            for one, payload in zip(page, await history.payloads(page), strict=True):
                yield one, decode_group(payload).task
            page, size = [], 0
