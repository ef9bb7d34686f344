"""Tells a reader of the groups and tasks that the run has lost, so that it passes over none in silence."""

import logging
from collections.abc import Collection

import msgspec

from rollstream.errors import RollstreamError
from rollstream.store import Store
from rollstream.store.recovery.losses import describe_missing, lost_groups
from rollstream.store.tasks.ledger import Ledger
from rollstream.util.formatting import counted
from rollstream.util.logs import printable
from rollstream.wire.journal import Lost, Sealed

log = logging.getLogger(__name__)

_TASKS_NAMED = 10


async def without_lost(store: Store, sealed: Sealed) -> tuple[Sealed, list[tuple[str, str]]]:
    """Return a step's record without its lost groups, and the batch and task of each of those."""
    if not (lost := await lost_groups(store.client, sealed.offsets)):
        return sealed, []
    _warn(f"step {sealed.step}", lost.values())
    kept = [index for index, offset in enumerate(sealed.offsets) if offset not in lost]
    offsets, layouts = ([each[index] for index in kept] if each else [] for each in (sealed.offsets, sealed.layouts))
    rest = msgspec.structs.replace(sealed, offsets=offsets, layouts=layouts)
    return rest, [(record.batch, record.task_id) for record in lost.values()]


async def past_lost(store: Store, after: int, count: int) -> tuple[int, int]:
    """Move an offset past the lost groups that follow it. Returns it, and how many of `count` precede the next."""
    while lost := await lost_groups(store.client, range(after + 1, after + count + 1)):
        if after + 1 not in lost:
            return after, min(lost) - after - 1
        passed = []
        while record := lost.get(after + 1):
            passed.append(record)
            after += 1
        _warn("the data", passed)
    return after, count


async def at_end(store: Store, ledger: Ledger) -> bool:
    """Return whether the training data has ended. Raises if it has ended with tasks missing."""
    if not ledger.ended or ledger.pending_train:
        return False
    if ledger.lost and (missing := await describe_missing(store)):
        raise RollstreamError(f"the data has ended, but {missing}")
    return True


def _warn(what: str, lost: Collection[Lost]) -> None:
    names = [
        f"task {record.task_id!r} of batch {record.batch!r} ({'' if record.again else 'not '}to be generated again)"
        for record in list(lost)[:_TASKS_NAMED]
    ]
    more = ", and more" if len(lost) > _TASKS_NAMED else ""
    groups = counted(len(lost), "group")
    log.warning("%s lacks %s that the archive has lost: %s%s", what, groups, printable(", ".join(names)), more)
