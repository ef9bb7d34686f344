"""Changes an engine's weights, and puts it to sleep, between or under its requests.

The gate is shut whenever the engine must not start a request. Requests that meet it wait there, and none fails.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import msgspec

from rollstream.config.engine import EngineConfig
from rollstream.errors import FencedError, InputError, RollstreamError, describe
from rollstream.weights.checks import check_fit, model_layout, shapes_in
from rollstream.weights.transports.registry import Transports
from rollstream.wire.journal import Published
from rollstream.wire.weights import Layout

log = logging.getLogger(__name__)


class Reloadable(Protocol):
    """The methods of `rollstream.engines.protocol.Engine` that a weight update needs."""

    async def load(self, folder: Path, version: int) -> None: ...

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


class LoadedWeights(msgspec.Struct):
    """The weights on an engine. The name tells them apart where Redis has rolled back and numbered others the same."""

    version: int = 0
    name: str = ""
    step: int = 0
    asleep: bool = False
    out_of_sync: bool = False
    """It lacks the weights that it should have."""


class Gate:
    def __init__(self, on_change: Callable[[bool], None]) -> None:
        self._on_change = on_change
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._inside = 0

    async def __aenter__(self) -> None:
        while not self._open.is_set():
            await self._open.wait()
        self._inside += 1

    async def __aexit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    def set_shut(self, shut: bool) -> None:
        self._open.clear() if shut else self._open.set()
        self._on_change(shut)

    async def drained(self, timeout: float) -> bool:
        """Whether the requests that were let in have ended within `patience` seconds."""
        self._empty.clear()
        if self._inside:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), timeout)
        return not self._inside


class WeightLoader:
    def __init__(self, config: EngineConfig, engine: Callable[[], Reloadable], gate: Gate) -> None:
        self._config, self._engine, self._gate = config, engine, gate
        self.loaded = LoadedWeights()
        self._turn, self._epoch = asyncio.Lock(), 0
        self._layout: asyncio.Task[Layout | None] | None = None
        self._files = ExitStack()
        self._ready: tuple[str, Path] | None = None

    async def layout(self) -> Layout | None:
        self._layout = self._layout or asyncio.create_task(asyncio.to_thread(model_layout, self._config))
        return await asyncio.shield(self._layout)

    @asynccontextmanager
    async def _leading(self, epoch: int) -> AsyncIterator[None]:
        """One change at a time, and none from a leader that has been replaced."""
        self._epoch = max(self._epoch, epoch)
        async with self._turn:
            if epoch < self._epoch:
                raise FencedError("another scheduler leads this run now")
            try:
                yield
            finally:
                self._gate.set_shut(self.loaded.asleep or self.loaded.out_of_sync)

    async def adopt(self, epoch: int) -> LoadedWeights:
        """What it holds, once any change that an earlier leader began is over."""
        async with self._leading(epoch):
            return self.loaded

    async def prepare(self, epoch: int, publication: Published, transports: Transports) -> None:
        """Fetch and check, while the engine goes on serving. Whatever this raises, the engine is as it was."""
        async with self._leading(epoch):
            if not self._ready or self._ready[0] != publication.name:
                await self._discard()
                folder = Path()
                if publication.transport:
                    layout = await self.layout()
                    folder = await asyncio.to_thread(self._fetch, publication, transports, layout)
                self._ready = publication.name, folder

    def _fetch(self, publication: Published, transports: Transports, layout: Layout | None) -> Path:
        assert publication.transport
        with ExitStack() as files:
            folder = files.enter_context(transports.get(publication.transport).fetching(publication.name))
            check_fit(shapes_in(folder), layout)
            self._files = files.pop_all()
        return folder

    async def load(self, epoch: int, publication: Published, timeout: float) -> LoadedWeights:
        """Swap in what was prepared. Requests that have not ended after `patience` seconds go on in flight."""
        async with self._leading(epoch):
            assert self._ready and self._ready[0] == publication.name
            self._gate.set_shut(True)
            if not publication.in_flight and not await self._gate.drained(timeout):
                log.warning(
                    "requests still run after %g s, so version %d loads under them", timeout, publication.version
                )
            slept = self.loaded.asleep
            await self._wake()
            try:
                await self._engine().load(self._ready[1], publication.version)
            except InputError:
                # The engine's way to say that it has changed nothing. The scheduler takes it to be as it was.
                if slept:
                    await self._sleep()
                raise
            except Exception as error:
                # Part of the weights may have been replaced.
                self.loaded = LoadedWeights(-1, "unknown", out_of_sync=True)
                raise RollstreamError(describe(error)) from error
            finally:
                await self._discard()
            self.loaded = LoadedWeights(publication.version, publication.name, publication.step)
            return self.loaded

    async def set_mode(self, epoch: int, asleep: bool, out_of_sync: bool, timeout: float) -> LoadedWeights:
        """Sleep or wake, and stop serving or go on."""
        async with self._leading(epoch):
            self.loaded = msgspec.structs.replace(self.loaded, out_of_sync=out_of_sync)
            if not asleep:
                await self._wake()
            elif not self.loaded.asleep:
                self._gate.set_shut(True)
                if not await self._gate.drained(timeout):
                    raise RollstreamError(f"it cannot sleep, since requests still run after {timeout:g} s")
                await self._sleep()
            return self.loaded

    async def _sleep(self) -> None:
        await self._engine().sleep()
        self.loaded = msgspec.structs.replace(self.loaded, asleep=True)

    async def _wake(self) -> None:
        if self.loaded.asleep:
            await self._engine().wake()
            self.loaded = msgspec.structs.replace(self.loaded, asleep=False)

    async def _discard(self) -> None:
        if self._ready:
            self._ready = None
            await asyncio.to_thread(self._files.close)

    def close(self) -> None:
        self._files.close()
