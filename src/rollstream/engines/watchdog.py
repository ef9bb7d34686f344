"""The watchdog finds an engine that hangs while its actor still answers.

Progress is a reply, a chunk of one, or the answer to a probe, which is sent whenever there has been no other progress
for a moment. So a long queue is never a hang. An engine without progress is first *stalled*, which only stops its
callers' deadlines. It is *hung*, and so dead, once one of these limits has passed:

- `scheduler.heartbeat`, if its core is known to have used no CPU for that long.
- `engine.step_timeout` otherwise, since a long step on a GPU looks the same as a GPU that is stuck.

An engine is not watched while it starts, loads weights or sleeps.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import numpy as np

from rollstream.config import Config
from rollstream.engines.protocol import Engine, Request
from rollstream.errors import RollstreamError
from rollstream.util.aio import cancel
from rollstream.wire import Sampling

log = logging.getLogger(__name__)

_IDLE_CPU_SHARE = 0.01
"""The share of one CPU below which a core counts as using none, since its I/O threads may still wake now and then."""
_MIN_DEFAULT_STEP_LIMIT = 600.0
"""A short `scheduler.timeout` says nothing of an engine's longest step, such as a first one that compiles kernels."""


class EngineCore(ABC):
    """The loop that runs an engine's steps, for an engine that can reach it past its queue of requests."""

    @abstractmethod
    async def ping(self) -> None:
        """Return once the loop is between two steps."""

    @abstractmethod
    def cpu_seconds(self) -> float | None:
        """Return the CPU time that the core has used, or None if it may be working without using any. It may block."""


def probe_request() -> Request:
    """Return the smallest request, which every engine must be able to answer."""
    return Request(np.ones(1, np.int32), Sampling(max_tokens=1, temperature=0), seed=0)


class Watchdog:
    """Watches one started engine. Its weights are loaded and it is put to sleep through this, as a `Reloadable`."""

    def __init__(
        self, engine: Engine, config: Config, model: str, has_work: Callable[[], bool], on_change: Callable[[], None]
    ) -> None:
        """`has_work` says whether a request is in the engine, and `on_change` is called when `stalled` changes."""
        self._engine, self._has_work, self._on_change = engine, has_work, on_change
        self._core = engine if isinstance(engine, EngineCore) else None
        settings, scheduler = config.engines[model], config.scheduler
        self._server = settings.url if settings.kind == "openai" else None
        """The server that does the work, if it is not ours to replace."""
        self._idle_limit = scheduler.heartbeat
        self._step_limit = settings.step_timeout or max(_MIN_DEFAULT_STEP_LIMIT, scheduler.timeout)
        self._interval = max(0.01, min(2.0, min(scheduler.heartbeat, scheduler.timeout, self._step_limit) / 8))
        self._progressed = self._suspended = False
        self._probe: asyncio.Task[None] | None = None
        self._waited = 0.0
        """The seconds for which the current probe has gone unanswered."""
        self._hung = ""
        self.stalled = False
        self._watching = asyncio.create_task(self._watch())

    def progress(self) -> None:
        """Record that the engine has answered something."""
        self._progressed, self._waited = True, 0
        if self.stalled and not self._hung:
            self._set_stalled(False)

    def check(self) -> None:
        """Raise if the engine has hung or died."""
        if self._hung:
            raise RollstreamError(self._hung)
        self._engine.check()

    def report(self) -> dict[str, str | bool]:
        """Describe a stall for `status`, if there is one."""
        if not self.stalled:
            return {}
        return {"stalled": self._describe(), "needs_restart": bool(self._server) and self._waited >= self._step_limit}

    def _describe(self) -> str:
        if self._server:
            return (
                f"the server at {self._server} has answered no request for {self._waited:.0f} s: "
                "it is overloaded or hung, and only you can restart it"
            )
        return f"it has made no progress for {self._waited:.0f} s, and will be replaced if it has hung"

    async def load(self, folder: Path, version: int) -> None:
        async with self._unwatched():
            await self._engine.load(folder, version)

    async def load_adapter(self, folder: Path, version: int, in_flight: bool) -> None:
        async with self._unwatched():
            await self._engine.load_adapter(folder, version, in_flight)

    async def sleep(self) -> None:
        async with self._unwatched():
            await self._engine.sleep()
        self._suspended = True

    async def wake(self) -> None:
        await self._engine.wake()
        self._suspended = False

    async def wake_and_load(self, folder: Path, version: int) -> None:
        try:
            await self._engine.wake_and_load(folder, version)
        finally:
            self._suspended = False

    async def close(self) -> None:
        await cancel(self._watching)
        await self._end_probe()

    @asynccontextmanager
    async def _unwatched(self) -> AsyncIterator[None]:
        if self._core:
            # A core that has already hung must be found now, or the hang would be blamed on the new weights.
            await self._core.ping()
        self._suspended = True
        try:
            # A load is no progress for a request, or frequent updates in flight would hide a hang for ever.
            if self._core or not self._has_work():
                self.progress()
            await self._end_probe()
            yield
        finally:
            self._suspended = False

    async def _watch(self) -> None:
        while not self._hung:
            await asyncio.sleep(self._interval)
            progressed, self._progressed = self._progressed, False
            # An idle engine is probed only where that costs nothing.
            if not progressed and not self._suspended and (self._core or self._has_work()):
                self._hung = await self._await_progress()
                await self._end_probe()
        log.error("%s", self._hung)

    async def _send_probe(self) -> None:
        with suppress(Exception):  # A refusal is an answer too, and `check` reports a death.
            await (self._core.ping() if self._core else self._engine.generate(probe_request()))
        self.progress()

    async def _end_probe(self) -> None:
        if self._probe:
            probe, self._probe = self._probe, None
            await cancel(probe)

    async def _await_progress(self) -> str:
        """Probe the engine. Returns "" once it makes progress, or else the reason why it counts as hung."""
        idle, cpu = 0.0, None
        while True:
            if not self._probe and not self._suspended:
                self._probe = asyncio.create_task(self._send_probe())
            # The time is counted in short sleeps, so that a pause of the whole machine is not blamed on the engine.
            await asyncio.sleep(self._interval)
            used = await asyncio.to_thread(self._core.cpu_seconds) if self._core and not self._progressed else None
            if self._progressed:
                return ""
            if self._suspended:
                continue
            self._waited, idle = self._waited + self._interval, idle + self._interval
            if used is None or cpu is None or used - cpu > _IDLE_CPU_SHARE * self._idle_limit:
                idle, cpu = 0, used
            if not self.stalled:
                self._set_stalled(True)
            if self._server:
                if self._waited - self._interval < self._idle_limit <= self._waited:
                    log.warning("%s", self._describe())
            elif idle >= self._idle_limit:
                return f"its core hung: it answered no probe and used no CPU for {self._idle_limit:g} s"
            elif self._waited >= self._step_limit:
                return f"it hung: it answered no request or probe for {self._step_limit:g} s (engine.step_timeout)"

    def _set_stalled(self, stalled: bool) -> None:
        self.stalled = stalled
        self._on_change()
