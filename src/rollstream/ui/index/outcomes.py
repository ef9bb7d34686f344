"""Builds the index from the journal's records.

The index is on disk, so the dashboard's memory does not grow with the number of groups. For the same reason it applies
the rules of `Lineage` in SQL, rather than keep one. It also keeps the step that a superseded group once had.
"""

import asyncio
import math
import sqlite3
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from statistics import fmean
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from rollstream.errors import UnavailableError
from rollstream.monitoring.scores import EvalScores
from rollstream.ui.index.measures import TOKENS, Measure, MeasureTotals, combine, measures_of, reward_after_operators
from rollstream.ui.index.timeline import Timeline
from rollstream.util.logs import redact
from rollstream.wire.batch_ids import eval_key
from rollstream.wire.journal import Lost, Outcome, Published, Record, Retried, Rewound, Sealed, Submitted

P = ParamSpec("P")
T = TypeVar("T")

MAX_NAMES = 256
"""The most measures that are indexed. A workflow could name a new metric for every task."""
MAX_TASK_SETS = 64
"""The most task sets that have curves of their own."""
_LONGEST_GAP = 600.0
"""The most seconds that a gap between records counts for, so that an overnight stop does not fill the charts."""

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16384;
CREATE TABLE outcomes (
    position INTEGER PRIMARY KEY, seq INTEGER, offset INTEGER, size INTEGER, seconds REAL,
    task TEXT, batch TEXT, kind TEXT, outcome TEXT, reason TEXT,
    taskset TEXT, row INTEGER, epoch INTEGER,
    bare_id TEXT,  -- The task's id without the name of its set.
    label TEXT,  -- The ids, set and reason, case-folded for searching.
    reward REAL, reward_after REAL, length REAL, oldest_version INTEGER,
    step INTEGER, superseded INTEGER DEFAULT 0
);
CREATE INDEX by_step ON outcomes (step, superseded);
CREATE INDEX by_offset ON outcomes (offset) WHERE offset > 0;
CREATE INDEX evals ON outcomes (taskset, step, seconds) WHERE kind = 'eval' AND NOT superseded;
CREATE INDEX dead ON outcomes (seq) WHERE outcome = 'dead';
CREATE INDEX dropped ON outcomes (position) WHERE step IS NULL AND NOT superseded AND offset = 0 AND kind = 'train';
CREATE TABLE measures (position INTEGER PRIMARY KEY, json TEXT);
CREATE TABLE batches (batch TEXT, taskset TEXT, epoch INTEGER, PRIMARY KEY (batch, taskset)) WITHOUT ROWID;
CREATE TABLE versions (version INTEGER PRIMARY KEY, step INTEGER);
CREATE TABLE steps (step INTEGER PRIMARY KEY, batch TEXT, seconds REAL);
CREATE INDEX by_batch ON steps (batch);
CREATE TABLE step_measures (
    name INTEGER, taskset INTEGER, step INTEGER, value REAL, weight REAL, PRIMARY KEY (name, taskset, step)
) WITHOUT ROWID;
CREATE TABLE searched (
    search TEXT, position INTEGER,
    hit REAL,  -- The share of the group's samples that match, or null if the group could not be read.
    PRIMARY KEY (search, position)
) WITHOUT ROWID;
"""

ALL_SETS = -1
"""The `taskset` in `step_measures` of the figures over all of a step's groups."""
_decode_measures = msgspec.json.Decoder(dict[int, tuple[float, float]]).decode


def _rounded(mean: float) -> float:
    """Drop a mean's rounding error, or else a filter for 0.7 would miss three rewards of 0.7."""
    return float(f"{mean:.14g}")


class IndexFailedError(UnavailableError):
    """The index's file could not be written or read, so the index must be built again."""


class OutcomeIndex:
    """A run's outcomes, their measures by step and by time, and its evals. Only `call` may touch any of them."""

    def __init__(self, pass_reward: float = 1.0) -> None:
        # A database with no name is a temporary file, which is gone with its process however that ends.
        self.db = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self.db.row_factory = sqlite3.Row
        self.db.executescript(_SCHEMA)
        weakref.finalize(self, self.db.close)
        self._thread = ThreadPoolExecutor(1, "index")
        self.failed = False
        self.position = 0
        self.last_step = 0
        self.names: dict[str, int] = {"throughput": 0, "step_seconds": 1}
        """The number by which each measure is stored."""
        self.tasksets: dict[str, int] = {}
        """The number by which each task set is stored."""
        self.rewinds: list[tuple[Rewound, float]] = []
        """Each rewind, and when it was on the charts' axis."""
        self.evals = EvalScores(pass_reward)
        self.searches: dict[str, None] = {}
        """The searches that have rows in `searched`, with the latest last."""
        self._timeline: Timeline | None = Timeline()
        self._seconds, self._last_time = 0.0, math.inf
        self._batch: tuple[str, dict[str, int | None]] = "", {}

    async def call(self, work: Callable[Concatenate["OutcomeIndex", P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work` with this index on the index's own thread, so that a long query stalls no other request."""
        try:
            return await asyncio.wrap_future(self._thread.submit(work, self, *args, **kwargs))
        except sqlite3.OperationalError as error:
            self.failed = True
            raise IndexFailedError(f"the dashboard's index failed: {error}. Set TMPDIR to a folder with room") from None

    def add(self, records: Sequence[Record]) -> None:
        """Take in the journal's next records. Any that the index has already are skipped."""
        self.db.execute("BEGIN")
        for record in records:
            if record.position > self.position:
                self._seconds, self._last_time = self.seconds_at(record.time), record.time
                self.position = record.position
                self.evals.add(record)
                self._add(record)
        self.db.execute("COMMIT")

    def seconds_at(self, time: float | None = None) -> float:
        """Return where a time after the last record, or else that record, is on the charts' axis."""
        return self._seconds + (0 if time is None else min(max(time - self._last_time, 0), _LONGEST_GAP))

    @property
    def timeline(self) -> Timeline:
        """The measures by time. They are added up again after a record that took some back."""
        if not self._timeline:
            self._timeline = Timeline()
            for row, measures in self._measures("NOT superseded"):
                self._timeline.add(row["seconds"], self._charted_set(row["taskset"]), measures)
        return self._timeline

    def _add(self, record: Record) -> None:
        match record:
            case Outcome():
                self._add_outcome(record)
            case Submitted() if record.kind == "train":
                epochs = dict.fromkeys(name for name, _ in record.rows) | {one.name: one.epoch for one in record.epochs}
                self.db.execute("DELETE FROM batches WHERE batch = ?", (record.batch,))
                self.db.executemany(
                    "INSERT INTO batches VALUES (?, ?, ?)", [(record.batch, *e) for e in epochs.items()]
                )
                self._batch = "", {}
            case Sealed():
                self._seal(record)
            case Published():
                self.db.execute("REPLACE INTO versions VALUES (?, ?)", (record.version, record.step))
                # The evals of later steps are of weights that a restored trainer has abandoned.
                self.db.execute("UPDATE outcomes SET superseded = 1 WHERE step > ? AND kind = 'eval'", (record.step,))
            case Retried():
                self._undo("outcome = 'dead' AND seq = ?", record.seq, "retried")
            case Lost() if record.again:
                self._undo("position = ?", record.outcome_position, "lost")
            case Rewound():
                self._rewind(record)

    def _add_outcome(self, outcome: Outcome) -> None:
        summary, task, step, epoch = outcome.summary, outcome.task_id, None, None
        if outcome.kind == "eval":
            taskset, version = eval_key(outcome.batch)
            versions = (summary.oldest_version, summary.newest_version) if summary.samples else ()
            steps = {self._step_of_version(one) for one in (versions if version is None else [version])}
            step = steps.pop() if len(steps) == 1 else None
        else:
            taskset, epoch = self._set_and_epoch(outcome)
        reason = redact(outcome.reason)
        self.db.execute(
            f"INSERT INTO outcomes VALUES ({'?, ' * 20} 0)",
            (
                *(outcome.position, outcome.seq, outcome.offset, outcome.size, self._seconds),
                *(task, outcome.batch, outcome.kind, outcome.outcome, reason),
                *(taskset, summary.row, epoch, task.removeprefix(f"{taskset}/")),
                f"{task}\n{outcome.batch}\n{taskset}\n{reason}".casefold(),
                _rounded(fmean(summary.rewards)) if summary.rewards else None,
                reward_after_operators(outcome),
                summary.tokens / summary.samples if summary.samples else None,
                *(summary.oldest_version, step),
            ),
        )
        measures = self._store_measures(outcome.position, measures_of(outcome))
        if self._timeline:
            self._timeline.add(self._seconds, self._charted_set(taskset), measures)

    def _set_and_epoch(self, outcome: Outcome) -> tuple[str, int | None]:
        if self._batch[0] != outcome.batch:
            rows = self.db.execute("SELECT taskset, epoch FROM batches WHERE batch = ?", (outcome.batch,))
            self._batch = outcome.batch, dict(rows.fetchall())
        epochs, taskset = self._batch[1], outcome.summary.taskset
        if not taskset:
            # A task that was never sampled has no summary, but the feeder puts the set in the id where it mixes sets.
            named = [name for name in epochs if len(epochs) == 1 or outcome.task_id.startswith(f"{name}/")]
            taskset = max(named, key=len, default="")
        return taskset, epochs.get(taskset)

    def _charted_set(self, taskset: str) -> str:
        """Return the set that a task counts under in the charts, where all sets beyond the limit count as none."""
        if taskset not in self.tasksets and len(self.tasksets) >= MAX_TASK_SETS:
            taskset = ""
        self.tasksets.setdefault(taskset, len(self.tasksets))
        return taskset

    def _store_measures(self, position: int, measures: Mapping[str, Measure]) -> Mapping[str, Measure]:
        """Store an outcome's measures, and return those that there was room for."""
        names = self.names
        if not measures.keys() <= names.keys():
            for name in measures:
                if len(names) < MAX_NAMES or "/" not in name:
                    names.setdefault(name, len(names))
            measures = {name: measure for name, measure in measures.items() if name in names}
        encoded = msgspec.json.encode({names[name]: measure for name, measure in measures.items()})
        self.db.execute("REPLACE INTO measures VALUES (?, ?)", (position, encoded.decode()))
        return measures

    def _measures(self, where: str, *values: Any) -> Iterator[tuple[sqlite3.Row, dict[str, Measure]]]:
        names = list(self.names)
        columns = "position, offset, seconds, taskset, oldest_version, json"
        query = f"SELECT {columns} FROM outcomes JOIN measures USING (position) WHERE {where} ORDER BY position"
        for row in self.db.execute(query, values):
            yield row, {names[number]: measure for number, measure in _decode_measures(row["json"]).items()}

    def _step_of_version(self, version: int) -> int:
        found = self.db.execute("SELECT step FROM versions WHERE version = ?", (version,)).fetchone()
        return int(found[0]) if found else 0

    def _seal(self, sealed: Sealed) -> None:
        self.last_step = step = sealed.step
        self.db.execute("REPLACE INTO steps VALUES (?, ?, ?)", (step, sealed.batch, self._seconds))
        self.db.executemany(
            "UPDATE outcomes INDEXED BY by_offset SET step = ? WHERE offset > 0 AND offset = ? AND NOT superseded",
            [(step, offset) for offset in sealed.offsets],
        )
        self.db.execute(
            "UPDATE outcomes INDEXED BY dropped SET step = ?"
            " WHERE step IS NULL AND NOT superseded AND offset = 0 AND kind = 'train'"
            " AND (? OR EXISTS (SELECT 1 FROM steps WHERE steps.batch = outcomes.batch))",
            (step, not sealed.batch),
        )
        members, layouts = self._members(step), dict(zip_longest(sealed.offsets, sealed.layouts))
        for row, measures in members:
            if not row["offset"]:
                continue
            layout = layout if (layout := layouts[row["offset"]]) and layout.lengths else None
            # After a trainer's restore the lowest version may not be the oldest, but an old record has nothing else.
            versions = layout.versions if layout and layout.versions else [row["oldest_version"]]
            measures["staleness"] = max(0, step - 1 - min(map(self._step_of_version, versions))), 1
            if layout and layout.action_tokens and "logprob" in measures:
                measures["logprob"] = measures["logprob"][0], layout.action_tokens
            self._store_measures(row["position"], measures)
            if self._timeline:
                staleness = {"staleness": measures["staleness"]}
                self._timeline.add(row["seconds"], self._charted_set(row["taskset"]), staleness)
        self._total_step(step, members)

    def _members(self, step: int) -> list[tuple[sqlite3.Row, dict[str, Measure]]]:
        return list(self._measures("step = ? AND superseded = 0 AND kind = 'train'", step))

    def _total_step(self, step: int, members: Sequence[tuple[sqlite3.Row, Mapping[str, Measure]]]) -> None:
        totals, parts = MeasureTotals(), dict[str, list[Measure]]()
        for row, measures in members:
            totals.add(self._charted_set(row["taskset"]), measures)
        for measures in totals.by_set.values():
            for name, measure in measures.items():
                parts.setdefault(name, []).append(measure)
        by_set = {self.tasksets[taskset]: measures for taskset, measures in totals.by_set.items()}
        by_set[ALL_SETS] = {name: combine(name, measures) for name, measures in parts.items()}
        times = self.db.execute(
            "SELECT seconds FROM steps WHERE step IN (?1 - 1, ?1) ORDER BY step", (step,)
        ).fetchall()
        # A step that follows a rewind began then, and not when the step before it was sealed.
        begun = [seconds for rewound, seconds in self.rewinds if rewound.step == step - 1]
        seconds = times[-1][0] - max([times[0][0] if len(times) > 1 else 0, *begun])
        by_set[ALL_SETS]["step_seconds"] = seconds, 1
        for measures in by_set.values():
            if seconds > 0 and TOKENS in measures:
                measures["throughput"] = measures[TOKENS][0] / seconds, seconds
        self.db.executemany(
            "REPLACE INTO step_measures VALUES (?, ?, ?, ?, ?)",
            [(self.names[name], number, step, *one) for number, found in by_set.items() for name, one in found.items()],
        )

    def _undo(self, where: str, value: int, outcome: str) -> None:
        """Rename an outcome whose task runs again, and take it out of the charts."""
        for row in self.db.execute(f"SELECT * FROM outcomes WHERE {where}", (value,)).fetchall():
            self.db.execute("UPDATE outcomes SET outcome = ? WHERE position = ?", (outcome, row["position"]))
            self._store_measures(row["position"], {})
            self._timeline = None
            if (step := row["step"]) and row["kind"] == "train" and not row["superseded"]:
                self.db.executemany(
                    "DELETE FROM step_measures WHERE name = ? AND taskset IN (?, ?) AND step = ?",
                    [
                        (n, self.tasksets[self._charted_set(row["taskset"])], ALL_SETS, step)
                        for n in self.names.values()
                    ],
                )
                self._total_step(step, self._members(step))

    def _rewind(self, rewound: Rewound) -> None:
        self.last_step = step = rewound.step
        self.db.execute("UPDATE outcomes SET superseded = 1 WHERE step > ? OR step IS NULL AND kind = 'train'", (step,))
        withdrawn = msgspec.json.encode([one.batch for one in rewound.batches if one.withdrawn]).decode()
        self.db.execute(
            "UPDATE outcomes SET superseded = 1 WHERE kind = 'eval' AND batch IN (SELECT value FROM json_each(?))",
            (withdrawn,),
        )
        # A withdrawn batch's dead tasks are picked again. The steps that are kept keep their figures all the same.
        self.db.executemany(
            "UPDATE outcomes SET outcome = 'retried' WHERE outcome = 'dead' AND seq = ? AND NOT superseded",
            [(seq,) for one in rewound.batches for seq in one.dead],
        )
        self.db.execute("DELETE FROM steps WHERE step > ?", (step,))
        self.db.execute("DELETE FROM step_measures WHERE step > ?", (step,))
        self.rewinds.append((msgspec.structs.replace(rewound, batches=[]), self._seconds))
        self._timeline = None
