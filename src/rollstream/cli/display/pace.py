"""Measures a run's throughput, and estimates how long it has left."""

import time

from rollstream.monitoring.status import RunStatus
from rollstream.store.tasks.ledger import Ledger

_MIN_TASKS_FOR_ESTIMATE = 5


class Pace:
    """The throughput since this command's first task began to run, so that neither loading nor earlier runs count."""

    def __init__(self, ledger: Ledger) -> None:
        self._tokens_before, self._tasks_before = sum(ledger.tokens.values()), ledger.submitted - ledger.pending
        self._began: float | None = None
        self._last_update = time.monotonic()
        self.tokens, self.seconds = 0, 0.0

    def update(self, status: RunStatus) -> None:
        now, tokens = time.monotonic(), sum(status["tokens"].values()) - self._tokens_before
        if self._began is None and (tokens or status["state"] == "running"):
            self._began = self._last_update
        if self._began is not None and tokens > self.tokens:
            self.tokens, self.seconds = tokens, now - self._began
        self._last_update = now

    @property
    def rate(self) -> float:
        """Tokens per second."""
        return self.tokens / self.seconds if self.seconds else 0

    def seconds_left(self, status: RunStatus) -> float | None:
        """Estimate the time left, or return None until every task has been submitted and a few have finished."""
        done = status["submitted"] - status["pending"] - self._tasks_before
        if self._began is None or done < _MIN_TASKS_FOR_ESTIMATE or not (status["ended"] and status["pending"]):
            return None
        return float((self._last_update - self._began) * status["pending"] / done)
