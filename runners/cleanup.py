"""Runs the config's clean-up hook after every attempt at a sample, also one whose runner died.

An attempt is put on record in Redis before its workflow starts, and taken off after its hook. Whatever is on record
with no live attempt behind it falls to the first runner that notices. No scheduler is involved.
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

LOOK_EVERY = 0.5


def load_hook(config: Config) -> Callable[[str], Any] | None:
    if not config.cleanup:
        return None
    hook: Callable[[str], Any] = load("cleanup", config.cleanup, {}, config.base)
    try:
        inspect.signature(hook).bind("")
    except TypeError:
        raise InputError(f"cleanup {config.cleanup!r} must be a function of (attempt_id)") from None
    return hook


class CleanupTracker:
    def __init__(self, hook: Callable[[str], Any], timeout: float, store: Store, runner: ActorId) -> None:
        self._hook, self._timeout, self._registry, self._records = hook, timeout, store.registry, Cleanups(store.client)
        # A runner's name comes back when the whole stack is started again.
        self._runner, self._me = runner, f"{runner}/{secrets.token_hex(4)}"
        self._busy: set[str] = set()

    @asynccontextmanager
    async def watching(self, attempt_id: str) -> AsyncIterator[None]:
        self._busy.add(attempt_id)
        try:
            await self._records.add(attempt_id, self._me)
            try:
                yield
            finally:
                if await self._clean(attempt_id, "will try once more"):
                    await self._records.remove(attempt_id)
        finally:
            self._busy.discard(attempt_id)

    async def run(self) -> None:
        suspects: set[tuple[str, str]] = set()
        adopted: set[asyncio.Task[None]] = set()
        try:
            while True:
                # Seen twice, since a runner loses its post a moment before it is killed.
                earlier, suspects = suspects, await self._orphans()
                for attempt_id in await self._records.adopt(dict(earlier & suspects), self._me):
                    self._busy.add(attempt_id)
                    adopted.add(task := asyncio.create_task(self._clean_orphan(attempt_id)))
                    task.add_done_callback(adopted.discard)
                await asyncio.sleep(LOOK_EVERY)
        finally:
            await cancel(*adopted)

    async def _orphans(self) -> set[tuple[str, str]]:
        owners = await self._records.owners()
        others = (await self._registry.current_actors() if owners else set()) - {self._runner}
        return {
            (attempt_id, owner)
            for attempt_id, owner in owners.items()
            if attempt_id not in self._busy and ActorId.parse(owner.partition("/")[0]) not in others
        }

    async def _clean_orphan(self, attempt_id: str) -> None:
        cleaning = asyncio.create_task(self._clean(attempt_id, "giving up"))
        try:
            if not (await asyncio.wait([cleaning], timeout=self._timeout))[0]:
                log.error("the cleanup of attempt %s took over %g s; giving up", attempt_id, self._timeout)
        finally:
            await cancel(cleaning)
        await self._records.remove(attempt_id)
        self._busy.discard(attempt_id)

    async def _clean(self, attempt_id: str, otherwise: str) -> bool:
        try:
            await user_code.call(partial(self._hook, attempt_id))
        except Exception as error:
            log.error("the cleanup of attempt %s failed: %s; %s", attempt_id, describe(error), otherwise)
            return False
        return True
