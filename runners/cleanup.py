"""Runs the config's clean-up hooks: after every attempt at a sample and after every episode, whichever runner dies.

An attempt is recorded in Redis before its workflow starts, and removed after its hook has run. An episode's record is
made by the script that ends it, so that a sandbox is never destroyed while a rerun could still need it. A record with
no live sample behind it is an orphan, which the first runner to notice cleans up. No scheduler is involved.
"""

import asyncio
import inspect
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.errors import InputError, describe
from rollstream.store import Store
from rollstream.store.tasks.cleanups import EPISODE_PREFIX, Cleanups, runner_of
from rollstream.util import user_code
from rollstream.util.aio import cancel
from rollstream.util.loading import load
from rollstream.workflows.context import Context

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5

Hook = Callable[[str], Any]


class Hooks(NamedTuple):
    """The config's `cleanup` and `episode_cleanup`."""

    attempt: Hook | None
    episode: Hook | None


def load_hooks(config: Config) -> Hooks:
    """Import the config's clean-up hooks, and check their signatures."""
    return Hooks(_load_hook(config, "cleanup", "attempt_id"), _load_hook(config, "episode_cleanup", "episode_id"))


def _load_hook(config: Config, setting: str, parameter: str) -> Hook | None:
    if not (spec := getattr(config, setting)):
        return None
    hook: Hook = load(setting, spec, {}, config.base)
    try:
        inspect.signature(hook).bind("")
    except TypeError:
        raise InputError(f"{setting} {spec!r} must be a function of ({parameter})") from None
    return hook


class CleanupTracker:
    """One runner's clean-ups: those of its own samples, and the orphans that it adopts."""

    def __init__(self, hooks: Hooks, timeout: float, store: Store, runner: ActorId) -> None:
        self._hooks, self._timeout, self._registry = hooks, timeout, store.registry
        self._records = Cleanups(store.client)
        # The random suffix is needed because an actor id is used again when the whole stack restarts.
        self._runner, self._owner = runner, f"{runner}/{secrets.token_hex(4)}"
        self._active: set[str] = set()

    @asynccontextmanager
    async def track(self, ctx: Context) -> AsyncIterator[None]:
        """Record a sample's clean-ups, and run that of its attempt when the block ends."""
        async with (
            self._track_episode(ctx) if self._hooks.episode else nullcontext(),
            self._track_attempt(ctx.attempt_id) if self._hooks.attempt else nullcontext(),
        ):
            yield

    @asynccontextmanager
    async def _track_episode(self, ctx: Context) -> AsyncIterator[None]:
        """Name the episode's clean-up in its journal, and hold it back for as long as the workflow runs."""
        name = ctx._journal.cleanup = EPISODE_PREFIX + ctx.episode_id
        self._active.add(name)
        try:
            await ctx._journal.flush()
            yield
        finally:
            self._active.discard(name)

    @asynccontextmanager
    async def _track_attempt(self, attempt_id: str) -> AsyncIterator[None]:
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
                for name in await self._records.adopt(dict(earlier & orphans), self._owner):
                    self._active.add(name)
                    adopted.add(task := asyncio.create_task(self._clean_orphan(name)))
                    task.add_done_callback(adopted.discard)
                await asyncio.sleep(POLL_INTERVAL)
        finally:
            await cancel(*adopted)

    async def _orphans(self) -> set[tuple[str, str]]:
        """Return the (name, owner) of the records that are neither active here nor another live runner's."""
        owners = await self._records.owners()
        others = (await self._registry.current_actors() if owners else set()) - {self._runner}
        return {
            (name, owner)
            for name, owner in owners.items()
            if name not in self._active and runner_of(owner) not in others and self._hook_of(name)
        }

    async def _clean_orphan(self, name: str) -> None:
        async def clean() -> None:
            # An attempt's hook has had its first try, if its runner lived, and an episode's has not.
            if not (name.startswith(EPISODE_PREFIX) and await self._clean(name, "will try once more")):
                await self._clean(name, "giving up")

        cleaning = asyncio.create_task(clean())
        try:
            if not (await asyncio.wait([cleaning], timeout=self._timeout))[0]:
                log.error("the cleanup of %s took over %g s; giving up", _describe(name), self._timeout)
        finally:
            await cancel(cleaning)
        await self._records.remove(name)
        self._active.discard(name)

    def _hook_of(self, name: str) -> Hook | None:
        return self._hooks.episode if name.startswith(EPISODE_PREFIX) else self._hooks.attempt

    async def _clean(self, name: str, next_step: str) -> bool:
        """Run a hook, and return whether it succeeded. `next_step` ends the log line if it did not."""
        hook = self._hook_of(name)
        assert hook is not None
        try:
            await user_code.call(partial(hook, name.removeprefix(EPISODE_PREFIX)))
        except (Exception, SystemExit) as error:
            log.error("the cleanup of %s failed: %s; %s", _describe(name), describe(error), next_step)
            return False
        return True


def _describe(name: str) -> str:
    return f"episode {name.removeprefix(EPISODE_PREFIX)}" if name.startswith(EPISODE_PREFIX) else f"attempt {name}"
