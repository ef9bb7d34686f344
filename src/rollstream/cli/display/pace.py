"""How fast a run goes, and how long it has left."""

import time

from rollstream.monitoring.status import RunStatus
from rollstream.store.tasks.ledger import Ledger

_ESTIMATE_AFTER = 5


class Pace:
    """Tokens a second since this command's first task began to run, so neither loading nor earlier runs count."""

    def __init__(self, ledger: Ledger) -> None:
        self._tokens_before, self._tasks_before = sum(ledger.tokens.values()), ledger.submitted - ledger.pending
        self._began: float | None = None
        self._looked = time.monotonic()
        self.tokens, self.seconds = 0, 0.0

    def update(self, account: RunStatus) -> None:
        now, tokens = time.monotonic(), sum(account["tokens"].values()) - self._tokens_before
        if self._began is None and (tokens or account["state"] == "running"):
            self._began = self._looked
        if self._began is not None and tokens > self.tokens:
            self.tokens, self.seconds = tokens, now - self._began
        self._looked = now

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0

    def seconds_left(self, account: RunStatus) -> float | None:
        """Known only once every task has been submitted and a few have finished."""
        done = account["submitted"] - account["pending"] - self._tasks_before
        if self._began is None or done < _ESTIMATE_AFTER or not (account["ended"] and account["pending"]):
            return None
        return float((self._looked - self._began) * account["pending"] / done)
