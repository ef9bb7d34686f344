"""Detects a deadlock: the trainer awaits a step that needs its own next publication."""

import time

from rollstream.errors import RollstreamError
from rollstream.store import Store
from rollstream.store.tasks.ledger import Ledger

GRACE = 2.0
"""The seconds for which a deadlock must last, since another thread of the trainer may be about to publish."""


class DeadlockDetector:
    """Watches one wait of the trainer's reader: for `step`, or for any group if that is None."""

    def __init__(self, store: Store, reader: str, what: str, step: int | None) -> None:
        self._store, self._reader, self._what, self._step = store, reader, what, step
        self._since: float | None = None

    async def check(self, ledger: Ledger) -> None:
        """Raise if only `publish_weights` could end the wait, and that has lasted `GRACE`. Call it at each poll."""
        if not (cause := await self._cause(ledger)):
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        elif time.monotonic() - self._since >= GRACE:
            raise RollstreamError(f"{self._what} cannot come until publish_weights is called: {cause}")

    async def _cause(self, ledger: Ledger) -> str | None:
        """Return why only new weights can end the wait, or None if something else may."""
        view = await self._store.weights.view()
        if view.loading or view.writing:
            return None
        # A rank that is not waiting may be the one that publishes.
        if min(await self._store.log.awaited(self._reader), default=0) < (self._step or ledger.sealed + 1):
            return None
        if view.serving.lost:
            return view.serving.lost
        if ledger.awaits_weights:
            return f"the run goes on after step {ledger.rewound_step}, and the engines lack the weights of that step"
        if ledger.held == "staleness" and not ledger.running + ledger.scoring and view.step == ledger.weights_step:
            return (
                f"the engines have the weights of step {ledger.weights_step}, "
                f"and `training.max_staleness` lets those generate no further than step {ledger.limit}"
            )
        return None
