"""Tells a trainer that it waits for something which only it can bring about."""

import time

from rollstream.errors import RollstreamError
from rollstream.store import Store
from rollstream.store.tasks.ledger import Ledger

GRACE = 2.0
"""Seconds for which a stall must last, since another thread of the trainer may be about to publish."""


class DeadlockDetector:
    def __init__(self, store: Store, reader: str, what: str, step: int | None) -> None:
        self._store, self._reader, self._what, self._step = store, reader, what, step
        self._since: float | None = None

    async def check(self, ledger: Ledger) -> None:
        """Call while waiting. Raises once nothing but `publish_weights` could end the wait."""
        if not (cause := await self._cause(ledger)):
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        elif time.monotonic() - self._since >= GRACE:
            raise RollstreamError(f"{self._what} cannot come until publish_weights is called: {cause}")

    async def _cause(self, ledger: Ledger) -> str | None:
        view = await self._store.weights.view()
        if view.loading or view.writing:
            return None
        # A rank that is not waiting may be the one that publishes.
        if min(await self._store.log.awaited(self._reader), default=0) < (self._step or ledger.sealed + 1):
            return None
        if view.serving.lost:
            return view.serving.lost
        if ledger.held == "staleness" and not ledger.running + ledger.scoring and view.step == ledger.weights_step:
            return (
                f"the engines have the weights of step {ledger.weights_step}, "
                f"and `training.max_staleness` lets those generate no further than step {ledger.limit}"
            )
        return None
