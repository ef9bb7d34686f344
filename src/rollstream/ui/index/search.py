"""Searches prompts and replies by reading the stored groups, a part with each request.

The index keeps only which groups have been read for a search, and which of them matched. A copy of the text would be
as large as the run, and an index of words could not find punctuation, or a language without spaces.
"""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollstream.errors import FormatError, UnavailableError
from rollstream.stack.open_run import OpenRun
from rollstream.ui.index.lists import GroupQuery
from rollstream.ui.index.outcomes import OutcomeIndex
from rollstream.ui.index.search_terms import share_matching, terms_of
from rollstream.wire import decode_group
from rollstream.wire.codec import Payload
from rollstream.wire.journal import Outcome

_SECONDS_PER_REQUEST = 1.5
_SECONDS_FOR_FIRST_REQUEST = 0.25
"""The first request is short, so that the page answers at once while a search is being typed."""
_SEARCHES_KEPT = 8
_CHUNK_GROUPS = 512
_CHUNK_BYTES = 8 << 20
_LARGEST_GROUP = 256 << 20
_UNREAD = "size > 0 AND NOT EXISTS (SELECT 1 FROM searched s WHERE search = :search AND s.position = outcomes.position)"


async def advance(index: OutcomeIndex, run: OpenRun, query: GroupQuery) -> dict[str, int]:
    """Read more groups for the query's search, newest first, beginning with those that pass its filters.

    Returns how many groups are left: `unsearched` of those that pass, and `unsearched_in_run` of all. `unreadable`
    counts those that pass and could not be read.
    """
    whole_run = GroupQuery(search=query.search, superseded=query.superseded, through=query.through)
    is_new = await index.call(_register, query.search)
    deadline = time.monotonic() + (_SECONDS_FOR_FIRST_REQUEST if is_new else _SECONDS_PER_REQUEST)
    for scope in (query, whole_run):
        before = 2**62
        while rows := await index.call(_next_chunk, scope, before):
            await index.call(_test, query.search, rows, await _read(run, rows))
            before = rows[-1]["position"]
            if time.monotonic() > deadline:
                return await index.call(_progress, query, whole_run)
    return await index.call(_progress, query, whole_run)


def _register(index: OutcomeIndex, search: str) -> bool:
    """Make a search the latest, forget the oldest if there are too many, and return whether it is new."""
    is_new = search not in index.searches
    index.searches.pop(search, None)
    index.searches[search] = None
    if len(index.searches) > _SEARCHES_KEPT:
        del index.searches[oldest := next(iter(index.searches))]
        index.db.execute("DELETE FROM searched WHERE search = ?", (oldest,))
    return is_new


def _next_chunk(index: OutcomeIndex, query: GroupQuery, before: int) -> list[sqlite3.Row]:
    where, values = query.where()
    unread = f"SELECT * FROM outcomes WHERE position < :before AND {where} AND {_UNREAD} ORDER BY position DESC"
    rows, size = [], 0
    for row in index.db.execute(f"{unread} LIMIT {_CHUNK_GROUPS}", values | {"before": before}).fetchall():
        rows.append(row)
        if (size := size + row["size"]) >= _CHUNK_BYTES:
            break
    return rows


async def _read(run: OpenRun, rows: Sequence[sqlite3.Row]) -> dict[int, Payload]:
    """Return the groups by position, without any that is damaged, out of reach or too large."""
    outcomes = [_outcome(row) for row in reversed(rows) if row["size"] <= _LARGEST_GROUP]
    with suppress(FormatError, UnavailableError):
        return dict(zip((one.position for one in outcomes), await run.history.payloads(outcomes), strict=True))
    found = {}
    for outcome in outcomes:
        try:
            (found[outcome.position],) = await run.history.payloads([outcome])
        except (FormatError, UnavailableError):
            await run.store.log.head()  # This raises if Redis is down, which says nothing about the group.
    return found


def _outcome(row: sqlite3.Row) -> Outcome:
    """Return as much of an outcome's record as is needed to find its group."""
    fields: dict[str, Any] = {name: row[name] for name in ("position", "seq", "batch", "kind", "offset", "size")}
    return Outcome(time=0, task_id=row["task"], outcome="delivered" if row["offset"] else "evaluated", **fields)


def _test(index: OutcomeIndex, search: str, rows: Sequence[sqlite3.Row], payloads: dict[int, Payload]) -> None:
    terms, results = terms_of(search), []
    for row in rows:
        hit = None
        with suppress(FormatError):
            if payload := payloads.get(row["position"]):
                hit = share_matching(terms, row["label"], decode_group(payload))
        results.append((search, row["position"], hit))
    if search in index.searches:
        index.db.execute("BEGIN")
        index.db.executemany("REPLACE INTO searched VALUES (?, ?, ?)", results)
        index.db.execute("COMMIT")


def _progress(index: OutcomeIndex, query: GroupQuery, whole_run: GroupQuery) -> dict[str, int]:
    def count(scope: GroupQuery, condition: str) -> int:
        where, values = scope.where()
        return int(
            index.db.execute(f"SELECT count(*) FROM outcomes WHERE {where} AND {condition}", values).fetchone()[0]
        )

    failed = "position IN (SELECT position FROM searched WHERE search = :search AND hit IS NULL)"
    left = count(whole_run, _UNREAD)
    is_filtered = query.where()[0] != whole_run.where()[0]
    return {
        "unsearched": count(query, _UNREAD) if left and is_filtered else left,
        "unsearched_in_run": left,
        "unreadable": count(query, failed),
    }
