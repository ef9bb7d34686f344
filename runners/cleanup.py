"""Runs the config's clean-up hook after every attempt at a sample, even one whose runner died.

An attempt is recorded in Redis before its workflow starts, and removed after its hook has run. A record with no live
attempt behind it is an orphan, which the first runner to notice cleans up. No scheduler is involved.
"""

import asyncio
import inspect
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.errors import InputError, describe
from rollstream.store import Store
from rollstream.store.tasks.cleanups import Cleanups
from rollstream.util import user_code
from rollstream.util.aio import cancel
from rollstream.util.loading import load

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5


def load_hook(config: Config) -> Callable[[str], Any] | None:
    """Import the config's clean-up hook, if it has one, and check its signature."""
    if not config.cleanup:
        return None
    hook: Callable[[str], Any] = load("cleanup", config.cleanup, {}, config.base)
    try:
        inspect.signature(hook).bind("")
    except TypeError:
        raise InputError(f"cleanup {config.cleanup!r} must be a function of (attempt_id)") from None
    return hook


class CleanupTracker:
    """One runner's clean-ups: those of its own attempts, and the orphans that it adopts."""

    def __init__(self, hook: Callable[[str], Any], timeout: float, store: Store, runner: ActorId) -> None:
        self._hook, self._timeout, self._registry, self._records = hook, timeout, store.registry, Cleanups(store.client)
        # The random suffix is needed because an actor id is used again when the whole stack restarts.
        self._runner, self._owner = runner, f"{runner}/{secrets.token_hex(4)}"
        self._active: set[str] = set()

    @asynccontextmanager
    async def track(self, attempt_id: str) -> AsyncIterator[None]:
        """Record an attempt, and run its hook when the block ends. If the hook fails, the record becomes an orphan."""
        self._active.add(attempt_id)
        try:
            await self._records.add(attempt_id, self._owner)
            try:
                yield
            finally:
                if await self._clean(attempt_id, "will try once more"):
                    await self._records.remove(attempt_id)
        finally:
            self._active.discard(attempt_id)

    async def run(self) -> None:
        """Adopt orphans and run their hooks, for ever."""
        orphans: set[tuple[str, str]] = set()
        adopted: set[asyncio.Task[None]] = set()
        try:
            while True:
                # An orphan must be seen in two polls, since a runner leaves the registry a moment before it is killed.
                earlier, orphans = orphans, await self._orphans()
                for attempt_id in await self._records.adopt(dict(earlier & orphans), self._owner):
                    self._active.add(attempt_id)
                    adopted.add(task := asyncio.create_task(self._clean_orphan(attempt_id)))
                    task.add_done_callback(adopted.discard)
                await asyncio.sleep(POLL_INTERVAL)
        finally:
            await cancel(*adopted)

    async def _orphans(self) -> set[tuple[str, str]]:
        """Return the (attempt id, owner) of the records that are neither active here nor another live runner's."""
        owners = await self._records.owners()
        others = (await self._registry.current_actors() if owners else set()) - {self._runner}
        return {
            (attempt_id, owner)
            for attempt_id, owner in owners.items()
            if attempt_id not in self._active and ActorId.parse(owner.partition("/")[0]) not in others
        }

    async def _clean_orphan(self, attempt_id: str) -> None:
        cleaning = asyncio.create_task(self._clean(attempt_id, "giving up"))
        try:
            if not (await asyncio.wait([cleaning], timeout=self._timeout))[0]:
                log.error("the cleanup of attempt %s took over %g s; giving up", attempt_id, self._timeout)
        finally:
            await cancel(cleaning)
        await self._records.remove(attempt_id)
        self._active.discard(attempt_id)

    async def _clean(self, attempt_id: str, next_step: str) -> bool:
        """Run the hook, and return whether it succeeded. `next_step` ends the log line if it did not."""
        try:
            await user_code.call(partial(self._hook, attempt_id))
        except (Exception, SystemExit) as error:
            log.error("the cleanup of attempt %s failed: %s; %s", attempt_id, describe(error), next_step)
            return False
        return True
