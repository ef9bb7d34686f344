"""No wait is silent: each can time out, says now and then what it waits for, and ends if the run has failed."""

import logging
import time

from rollstream.errors import RollstreamError, WaitTimeoutError
from rollstream.monitoring.status import status
from rollstream.store import Store
from rollstream.util.logs import printable

log = logging.getLogger(__name__)

_SAY_EVERY = 30.0


class Wait:
    def __init__(self, store: Store, what: str, timeout: float | None, batch: str | None = None) -> None:
        self._store, self._what, self._timeout, self._batch = store, what, timeout, batch
        self._began = self._said = self._looked = time.monotonic()

    @property
    def slice(self) -> float:
        """How long the next blocking read may take."""
        return 1 if self._timeout is None else max(0, min(1, self._began + self._timeout - time.monotonic()))

    async def check(self) -> None:
        """Call between reads that found nothing."""
        now = time.monotonic()
        expired = self._timeout is not None and now - self._began >= self._timeout
        if expired or now - self._looked >= 1:
            self._looked = now
            if error := await self._store.control.fatal_error.get():
                raise RollstreamError(f"the run has stopped: {error}")
        if expired or now - self._said >= _SAY_EVERY:
            self._said = now
            why = (await status(self._store, batch=self._batch))["waiting_for"]
            if expired:
                raise WaitTimeoutError(f"gave up on {self._what} after {self._timeout:g} s, and nothing is lost: {why}")
            log.warning("rollstream has waited %.0f s for %s: %s", now - self._began, self._what, printable(why))
