"""Keeps waits from being silent: each can time out, logs what it is waiting for, and ends if the run fails."""

import logging
import time

from rollstream.errors import RollstreamError, WaitTimeoutError
from rollstream.monitoring.status import status
from rollstream.store import Store
from rollstream.util.logs import printable

log = logging.getLogger(__name__)

_LOG_INTERVAL = 30.0


class Wait:
    """One client's wait for `what`. With `batch`, its messages explain what that batch is waiting for.

    `for_training` says that the wait ends only if training tasks are admitted.
    """

    def __init__(
        self, store: Store, what: str, timeout: float | None, batch: str | None = None, *, for_training: bool = False
    ) -> None:
        self._store, self._what, self._timeout, self._batch = store, what, timeout, batch
        self._for_training = for_training
        self._began = self._last_logged = self._last_polled = time.monotonic()

    @property
    def read_timeout(self) -> float:
        """The seconds that the next blocking read may take, before `check` is due."""
        return 1 if self._timeout is None else max(0, min(1, self._began + self._timeout - time.monotonic()))

    async def check(self) -> None:
        """Raise if the wait cannot end without the user or its timeout has passed, and log its reason now and then.

        Call it after each read that found nothing.
        """
        now = time.monotonic()
        expired = self._timeout is not None and now - self._began >= self._timeout
        if expired or now - self._last_polled >= 1:
            self._last_polled = now
            if error := await self._store.control.fatal_error.get():
                raise RollstreamError(f"the run has stopped: {error}")
            if self._for_training and (breaker := (await self._store.ledger()).breaker) and not breaker.in_flight:
                raise RollstreamError(f"gave up on {self._what}, since the run is {breaker.explain()}")
        if expired or now - self._last_logged >= _LOG_INTERVAL:
            self._last_logged = now
            why = (await status(self._store, batch=self._batch))["waiting_for"]
            if expired:
                raise WaitTimeoutError(f"gave up on {self._what} after {self._timeout:g} s, and nothing is lost: {why}")
            log.warning("rollstream has waited %.0f s for %s: %s", now - self._began, self._what, printable(why))
