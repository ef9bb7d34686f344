"""Repairs the archive's groups: each damaged one is taken from Redis again, or else journalled as lost."""

from collections.abc import Iterable, Sequence
from functools import partial

from rollstream.config import Config
from rollstream.pipeline.archiver import Archiver
from rollstream.stack.verify import archive_files
from rollstream.stack.verify.aside import Aside
from rollstream.store import Store
from rollstream.store.log.archive import Archive, Segment
from rollstream.store.log.history import History
from rollstream.store.log.lineage import Lineage
from rollstream.store.log.streams import Mark
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.losses import record_lost
from rollstream.util.formatting import counted
from rollstream.wire.codec import Payload
from rollstream.wire.journal import Lost, Outcome


async def repair_groups(config: Config, store: Store, starts: Sequence[Mark], aside: Aside) -> list[str]:
    """Write the files that start at these marks again, and return sentences on what became of their groups."""
    archive, history = Archive(config.dir), History(store.log, config.dir)
    known, lineage = await _read_journal(history)
    in_redis: set[int] = set()
    lost: list[Outcome] = []
    for segment in filter(None, map(archive.at, starts)):
        for outcome in segment.kept:
            if outcome.position not in known and not archive_files.is_whole(segment, outcome):
                if not outcome.removed and await store.log.payloads([outcome]):
                    in_redis.add(outcome.position)
                else:
                    lost.append(outcome)

    last_step, last_offsets = await _trained(store)
    delivered = [outcome for outcome in lost if outcome.offset and not lineage.is_superseded(outcome)]
    again = {
        outcome.position
        for outcome in delivered
        if outcome.offset > last_offsets[(outcome.offset - 1) % len(last_offsets)]
        and not lineage.is_within(outcome, last_step)
    }
    await record_lost(store, [(outcome, outcome.position in again) for outcome in lost])
    # The losses are archived before any file is replaced, so that no restore counts a removed group as delivered.
    archiver = Archiver(config, store)
    while await store.log.archived() < await store.log.head():
        await archiver.write_one()

    removed = known | {outcome.position for outcome in lost}
    for segment in filter(None, map(archive.at, starts)):
        await archive_files.rewrite(segment, removed, partial(_chunks, history, segment, in_redis), aside)

    actions = [f"Wrote {counted(len(starts), 'archive file')} again."]
    if in_redis:
        actions.append(f"Took {counted(len(in_redis), 'damaged group')} from Redis, unchanged.")
    if trained := [outcome for outcome in delivered if outcome.position not in again]:
        actions.append(f"Lost, and not generated again, since the trainer has trained on them: {_names(trained)}.")
    if undelivered := [outcome for outcome in lost if not outcome.offset or lineage.is_superseded(outcome)]:
        actions.append(f"Lost the samples, but not the scores, of groups that no trainer reads: {_names(undelivered)}.")
    if steps := sorted({step for outcome in delivered if (step := lineage.step_of(outcome))}):
        span = (
            f"Step {steps[0]} lacks"
            if len(steps) == 1
            else f"{len(steps):,} steps, from {steps[0]} to {steps[-1]}, lack"
        )
        actions.append(f"{span} groups from now on. A reader is warned, and `step.lost` names their tasks.")
    return actions


async def _read_journal(history: History) -> tuple[set[int], Lineage]:
    """Return the positions of the groups that are journalled as lost already, and the run's lineage."""
    known, lineage = set[int](), Lineage()
    async for records in history.replay():
        for record in records:
            lineage.add(record)
            if isinstance(record, Lost):
                known.add(record.outcome_position)
    return known, lineage


async def _trained(store: Store) -> tuple[int, list[int]]:
    """Return the step, and each rank's offset, that a restarted trainer goes on from: its saved state or its cursor."""
    if saved := await Checkpoint(store.client, None, "trainer").read_hash():
        return saved["latest_iteration"], [saved["sample_strategy_state"].get("offset", 0)]
    cursors = await store.log.cursors((await store.weights.pacing()).trainer or "trainer") or [(0, 0)]
    return min(step for step, _ in cursors), [offset for _, offset in cursors]


async def _chunks(history: History, segment: Segment, in_redis: set[int], outcome: Outcome) -> Iterable[Payload]:
    if outcome.position in in_redis:
        return await history.payloads([outcome])
    return segment.chunks(outcome)


def _names(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(f"task {outcome.task_id!r} of batch {outcome.batch!r}" for outcome in outcomes)
