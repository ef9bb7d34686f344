"""Lists of outcomes: filtered and sorted, the dead ones, and all those of one task."""

import sqlite3
from typing import Annotated, Any, Literal

import msgspec

from rollstream.ui.index.outcomes import OutcomeIndex
from rollstream.ui.index.search_terms import terms_of

Row = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

PAGE_SIZE = 50
_DEAD_LISTED = 100
_HISTORY_LISTED = 200
_COLUMNS = [
    "position",
    "task",
    "batch",
    "kind",
    "outcome",
    "reason",
    "taskset",
    "epoch",
    "step",
    "superseded",
    "reward",
    "reward_after",
    "length",
]
_MEASURE = "(SELECT json_extract(json, :measure) FROM measures WHERE measures.position = outcomes.position)"
_SORTS = {"reward_after": "coalesce(reward_after, reward)", "measure": _MEASURE}
_CONDITIONS = {
    "through": "position <= :through",
    "kind": "kind = :kind",
    "outcome": "outcome = :outcome",
    "taskset": "taskset = :taskset",
    "min_step": "step >= :min_step",
    "max_step": "step <= :max_step",
    "min_seconds": "seconds >= :min_seconds",
    "max_seconds": "seconds < :max_seconds",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "min_length": "length >= :min_length",
    "max_length": "length <= :max_length",
}


class GroupQuery(msgspec.Struct, forbid_unknown_fields=True):
    """Which outcomes to list, and in what order. A bound that is None does not apply."""

    search: str = ""
    superseded: bool = False
    """Whether to list what a rewind has superseded, instead of the rest."""
    through: Count | None = None
    """The last journal position to look at, which keeps the pages of a growing run from shifting."""
    kind: Literal["train", "eval"] | None = None
    outcome: str | None = None
    taskset: str | None = None
    min_step: Count | None = None
    max_step: Count | None = None
    min_seconds: float | None = None
    max_seconds: float | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    min_length: float | None = None
    max_length: float | None = None
    measure: str | None = None
    """The name of a measure to give for each row."""
    sort: Literal["position", "step", "reward", "reward_after", "length", "outcome", "taskset", "measure"] = "position"
    ascending: bool = False
    skip: Count = 0

    def where(self) -> tuple[str, dict[str, Any]]:
        """Return the SQL condition of all the filters but the search, and its values."""
        values = msgspec.structs.asdict(self)
        conditions = [condition for name, condition in _CONDITIONS.items() if values[name] is not None]
        return " AND ".join(["superseded = :superseded", *conditions]), values


def _row(found: sqlite3.Row) -> Row:
    return {name: found[name] for name in _COLUMNS} | {"superseded": bool(found["superseded"])}


def page(index: OutcomeIndex, query: GroupQuery) -> dict[str, Any]:
    """Return a page of the outcomes that match, with their number and their mean reward and length."""
    where, values = query.where()
    values["measure"] = f'$."{index.names.get(query.measure or "")}"[0]'
    order = f"{_SORTS.get(query.sort, query.sort)} {'ASC' if query.ascending else 'DESC'} NULLS LAST, position DESC"
    if terms := terms_of(query.search):
        values |= {f"term{number}": term.text for number, term in enumerate(terms)}
        in_label = " AND ".join("0" if term.scope else f"instr(label, :term{n})" for n, term in enumerate(terms))
        where += f" AND ({in_label} OR position IN (SELECT position FROM searched WHERE search = :search AND hit))"
        if query.sort == "position":
            # The words of `7 train-1` are also in task 17 of batch train-12, which must not hide the one that is meant.
            whole = (f"(instr(char(10) || label, char(10) || :term{n} || char(10)) > 0)" for n in range(len(terms)))
            order = f"{' + '.join(whole)} DESC, {order}"
    totals = f"SELECT count(*) total, avg(reward) reward, avg(length) length FROM outcomes WHERE {where}"
    chosen = f"SELECT position FROM outcomes WHERE {where} ORDER BY {order} LIMIT {PAGE_SIZE} OFFSET :skip"
    listed = f"SELECT *, {_MEASURE} measure FROM outcomes WHERE position IN ({chosen}) ORDER BY {order}"
    return dict(index.db.execute(totals, values).fetchone()) | {
        "rows": [_row(found) | {"measure": found["measure"]} for found in index.db.execute(listed, values)],
        "through": query.through or index.position,
    }


def page_before(index: OutcomeIndex, before: int, outcome: str, text: str) -> dict[str, Any]:
    """Return the latest outcomes before a journal position that have `text` in their task's or their batch's id.

    The result's `older` is the next page's `before`, or None.
    """
    found = index.db.execute(
        "SELECT * FROM outcomes WHERE position < ?1 AND NOT superseded AND ?2 IN ('', outcome)"
        f" AND (instr(task, ?3) OR instr(batch, ?3)) ORDER BY position DESC LIMIT {PAGE_SIZE + 1}",
        (before, outcome, text),
    ).fetchall()
    older = found[PAGE_SIZE - 1]["position"] if len(found) > PAGE_SIZE else None
    return {"rows": [_row(one) for one in found[:PAGE_SIZE]], "older": older}


def dead(index: OutcomeIndex) -> list[Row]:
    """Return the latest of the tasks that are dead now."""
    query = "SELECT * FROM outcomes INDEXED BY dead WHERE outcome = 'dead' AND NOT superseded ORDER BY position DESC"
    return [_row(found) for found in index.db.execute(f"{query} LIMIT {_DEAD_LISTED}")]


def with_history(index: OutcomeIndex, position: int) -> Row | None:
    """Return an outcome's row with `history`, which is the outcomes of the same task around it, oldest first.

    The same task is the same row of the same set. Where either has no row, it is the same id.
    """
    if not (found := index.db.execute("SELECT * FROM outcomes WHERE position = ?", (position,)).fetchone()):
        return None
    same = index.db.execute(
        "SELECT * FROM outcomes WHERE kind = :kind AND taskset = :taskset AND (NOT superseded OR position = :position)"
        " AND coalesce(row = :row, bare_id = :bare_id)"
        f" ORDER BY abs(position - :position) LIMIT {_HISTORY_LISTED}",
        dict(found),
    )
    return _row(found) | {"history": sorted(map(_row, same), key=lambda row: row["position"])}
