"""What a run has lost: groups that a repair could not mend, and tasks that wait to be submitted again."""

from collections.abc import Sequence

import msgspec

from rollstream.config import Config
from rollstream.errors import DamagedError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.store.recovery.checkpoints import FILES, Checkpoint
from rollstream.store.store import Store
from rollstream.util.formatting import counted
from rollstream.wire.batch_ids import training_batch_id
from rollstream.wire.journal import Lost, Outcome, Summary

_RECORDS_PER_SCRIPT = 500
_BATCHES_NAMED = 5


class MissingTasks(msgspec.Struct):
    """The tasks of one batch that are out of the ledger until it is submitted again."""

    batch: str
    count: int
    tasks: list[str]
    """The ids of those whose groups were lost. The others never had an outcome, so the archive lacks their ids."""


async def record_lost(store: Store, groups: Sequence[tuple[Outcome, bool]]) -> None:
    """Journal that these groups are lost. Each comes with whether its task is to run again."""
    for first in range(0, len(groups), _RECORDS_PER_SCRIPT):
        records = []
        for outcome, again in groups[first : first + _RECORDS_PER_SCRIPT]:
            totals = Summary(outcome.summary.rewards, samples=outcome.summary.samples, tokens=outcome.summary.tokens)
            names = outcome.position, outcome.batch, outcome.task_id, outcome.offset
            # The script sets the position and the time.
            records.append(Lost(*names, again, totals, position=0, time=0))
        await store.client.run("recovery/lose", {"after": (await store.log.head()).position, "records": records})


async def lost_groups(client: RedisClient, offsets: Sequence[int]) -> dict[int, Lost]:
    """Return the records of those of these delivered groups that are lost, by offset."""
    found = await client.call("HMGET", client.key(Key.LOST_GROUPS), *offsets) if offsets else []
    return {record.offset: record for record in (msgspec.msgpack.decode(one, type=Lost) for one in found if one)}


async def missing_tasks(store: Store) -> list[MissingTasks]:
    """List the batches that have lost tasks, in the order of their submission."""
    client = store.client
    named = await client.call("HGETALL", client.key(Key.MISSING))
    ids = [name.decode() for name in {*named, *await client.call("HKEYS", client.key(Key.FINISHED))}]
    records = zip(ids, await store.batches.get_many(ids) if ids else [], strict=True)
    return [
        MissingTasks(name, count, msgspec.msgpack.decode(named[name.encode()]) if name.encode() in named else [])
        for _, name, count in sorted((record.position, name, record.lost) for name, record in records if record)
    ]


async def describe_missing(store: Store) -> str | None:
    """Return sentences that name the batches with lost tasks and the remedies, or None if there are none."""
    if not (batches := await missing_tasks(store)):
        return None
    names = ", ".join(repr(one.batch) for one in batches[:_BATCHES_NAMED])
    more = f" and {len(batches) - _BATCHES_NAMED:,} more" if len(batches) > _BATCHES_NAMED else ""
    return (
        f"the run has lost {counted(sum(one.count for one in batches), 'task')}, of {names}{more}. "
        "`rollstream verify CONFIG --repair` queues those of the config's files again, and lists the rest: "
        "submit their batches again, or give them up with `run.batch(ID).cancel()`"
    )


async def check_feeder(store: Store, config: Config) -> None:
    """Raise DamagedError unless the feeder's checkpoint agrees with the batches that the run has.

    Batches are submitted in order, so the last one that the checkpoint counts as archived stands for all.
    """
    # The feeder saves its checkpoint before it submits, so these reads are safe in this order while it runs.
    has_fed = await store.batches.get(training_batch_id(1))
    if not (state := await Checkpoint(store.client, None, "explorer").read_hash()):
        if has_fed and config.plan:
            raise DamagedError(f"the feeder's checkpoint, {FILES['explorer']}, is lost, and Redis has no copy of it")
        return
    number, still_open = state.get("latest_iteration", 0), {batch["id"] for batch in state.get("open", ())}
    while training_batch_id(number) in still_open:
        number -= 1
    if number > 0 and not await store.batches.get(name := training_batch_id(number)):
        raise DamagedError(f"the archive has lost its last files: it ends before batch {name!r}, which had finished")
