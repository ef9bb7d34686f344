"""A client's side of the evals: waiting for them, and reading their scores."""

import asyncio
from collections.abc import Iterable

from rollstream.config import Config
from rollstream.monitoring import scores
from rollstream.monitoring.due_evals import outstanding
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.wire.journal import Record


async def _engines_halted(store: Store) -> bool:
    """Return whether the engines are asleep or have lost their weights."""
    serving = (await store.weights.view()).serving
    return serving.asleep or bool(serving.lost)


async def _wait_for_evals(config: Config | None, store: Store, timeout: float | None, *, unless_halted: bool) -> None:
    wait = Wait(store, "the evals that are due", timeout)
    async for _ in store.log.watch(lambda: min(0.1, wait.read_timeout)):
        if not await outstanding(config, store) or (unless_halted and await _engines_halted(store)):
            return
        await wait.check()


async def hold_weights(config: Config | None, store: Store, timeout: float | None) -> None:
    """Delay a publication until the evals that are due have finished, so that each eval is of one version.

    It does not wait for engines that sleep while the trainer has their GPU, or whose weights are gone, since those
    serve again only with new weights.
    """
    if config and config.eval and config.eval.hold_weights:
        await _wait_for_evals(config, store, timeout, unless_halted=True)


async def evaluations(
    config: Config | None, store: Store, history: History, *, wait: bool, timeout: float | None = None
) -> list[scores.Evaluation]:
    """Return the scores of every eval so far. With `wait`, first wait for the evals that are due."""
    if wait:
        await _wait_for_evals(config, store, timeout, unless_halted=False)
    return await scores.evaluations(history, scores.pass_reward_of(config))


class NewEvals:
    """Follows the journal for one connection, and hands out each eval once, when it has finished."""

    def __init__(self, config: Config | None, store: Store, history: History) -> None:
        self._config, self._store, self._history = config, store, history
        self._scores = scores.EvalScores(scores.pass_reward_of(config))
        self._last: Record | None = None
        self._handed_out: dict[tuple[str, int | None], scores.Evaluation] = {}
        self._lock = asyncio.Lock()

    async def metrics(self, *, wait: bool, timeout: float | None) -> list[dict[str, float]]:
        """Return the evals that have finished since the last call, as a flat dict for each step."""
        if wait:
            await _wait_for_evals(self._config, self._store, timeout, unless_halted=False)
        async with self._lock:
            # An eval has no pending task between two of its batches either. The feeder sets this after the last one.
            submitted = await self._store.control.evaluated_version.get()
            await self._catch_up()
            new = [
                one
                for one in self._scores.evaluations()
                if not (one.pending or one.abandoned or one == self._handed_out.get((one.name, one.version)))
                and (one.version is None or (submitted is not None and one.version <= submitted))
            ]
            self._handed_out |= {(one.name, one.version): one for one in new}
        return _by_step(new)

    async def _catch_up(self) -> None:
        """Add the journal's new records, or all of them again if Redis has lost the last one that was added."""
        if last := self._last:
            found = await self._history.records(last.position - 1)
            if not found or found[0].time != last.time:
                self._scores, self._last = scores.EvalScores(scores.pass_reward_of(self._config)), None
        async for records in self._history.replay(self._scores.position):
            for self._last in records:
                self._scores.add(self._last)


def _by_step(found: Iterable[scores.Evaluation]) -> list[dict[str, float]]:
    """Return the metrics of evals in the order of their steps. Those of different sets at one step share a dict."""
    rows: list[dict[str, float]] = []
    for evaluation in sorted(found, key=lambda evaluation: evaluation.step or 0):
        step, own = float(evaluation.step or 0), _flat(evaluation)
        if not rows or rows[-1]["eval/step"] != step or not rows[-1].keys().isdisjoint(own):
            rows.append({"eval/step": step})
        rows[-1] |= own
    return rows


def _flat(evaluation: scores.Evaluation) -> dict[str, float]:
    metrics: dict[str, float | None] = dict(evaluation.metrics)
    for name, score in evaluation.scores.items():
        metrics |= {name: score.mean, f"{name}_stderr": score.stderr}
    metrics |= {"scored": evaluation.scored, "failed": evaluation.tasks - evaluation.scored}
    metrics["last_step"] = evaluation.last_step
    return {f"eval/{evaluation.name}/{name}": float(value) for name, value in metrics.items() if value is not None}
