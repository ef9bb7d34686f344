"""Loads new weights into an engine, and puts it to sleep, either between its requests or while they run.

A gate is closed whenever the engine must not start a request. Requests wait at the gate, and none fails.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import msgspec

from rollstream.config.engine import EngineConfig
from rollstream.errors import FencedError, InputError, RollstreamError, describe
from rollstream.weights.fetching import Fetched, fetch
from rollstream.weights.layout import model_layout
from rollstream.weights.transports.registry import Transports
from rollstream.wire.journal import Published
from rollstream.wire.weights import Layout

log = logging.getLogger(__name__)


class Reloadable(Protocol):
    """The methods of `rollstream.engines.protocol.Engine` that a weight update needs."""

    async def load(self, folder: Path, version: int) -> None: ...

    async def wake_and_load(self, folder: Path, version: int) -> None: ...

    async def load_adapter(self, folder: Path, version: int, in_flight: bool) -> None: ...

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


class LoadedWeights(msgspec.Struct):
    """The weights on an engine, and whether it serves them."""

    version: int = 0
    name: str = ""
    """The publication's name, which tells weights apart if Redis has rolled back and reused a version number."""
    step: int = 0
    asleep: bool = False
    out_of_sync: bool = False
    """Whether the engine lacks the weights that it should have."""


class Gate:
    """An async context that every request runs in. While the gate is closed, new requests wait to enter."""

    def __init__(self, on_change: Callable[[bool], None]) -> None:
        """`on_change` is called with whether the gate is closed, each time that is set."""
        self._on_change = on_change
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._running = 0

    async def __aenter__(self) -> None:
        while not self._open.is_set():
            await self._open.wait()
        self._running += 1

    async def __aexit__(self, *_: object) -> None:
        self._running -= 1
        if not self._running:
            self._empty.set()

    def set_closed(self, closed: bool) -> None:
        self._open.clear() if closed else self._open.set()
        self._on_change(closed)

    async def drain(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the running requests to end, and return whether they did."""
        self._empty.clear()
        if self._running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), timeout)
        return not self._running


class WeightLoader:
    """Applies the scheduler's weight updates and sleep commands to one engine, one at a time."""

    def __init__(self, config: EngineConfig, engine: Callable[[], Reloadable], gate: Gate, weights: str) -> None:
        """`weights` is the run's `training.weights`."""
        self._config, self._engine, self._gate, self._weights = config, engine, gate, weights
        self.loaded = LoadedWeights()
        self._lock, self._epoch = asyncio.Lock(), 0
        self._layout: asyncio.Task[Layout | None] | None = None
        self._prepared: Fetched | None = None
        self._kept: Fetched | None = None
        """The files of the loaded weights, if the next delta or an engine that wakes will need them."""

    async def layout(self, dtype: str | None) -> Layout | None:
        """Return the tensors that the engine takes, given its dtype. They are worked out once, on a thread."""
        self._layout = self._layout or asyncio.create_task(asyncio.to_thread(model_layout, self._config, dtype))
        return await asyncio.shield(self._layout)

    @asynccontextmanager
    async def _fenced(self, epoch: int) -> AsyncIterator[None]:
        """Run one change at a time, and raise FencedError for a leader that has been replaced.

        Afterwards the gate is open, unless the engine is asleep or out of sync.
        """
        self._epoch = max(self._epoch, epoch)
        async with self._lock:
            if epoch < self._epoch:
                raise FencedError("another scheduler leads this run now")
            try:
                yield
            finally:
                self._gate.set_closed(self.loaded.asleep or self.loaded.out_of_sync)

    async def adopt(self, epoch: int) -> LoadedWeights:
        """Return the loaded weights, once any change that an earlier leader began is over."""
        async with self._fenced(epoch):
            return self.loaded

    async def prepare(self, epoch: int, chain: Sequence[Published], transports: Transports, dtype: str | None) -> None:
        """Fetch and check a publication while the engine goes on serving. An error leaves the engine unchanged."""
        publication = chain[-1]
        async with self._fenced(epoch):
            # An adapter applies to the initial weights, so an engine that took both kinds would differ from a new one.
            if publication.transport and (publication.kind == "adapter") != (self._weights == "adapter"):
                raise InputError(f"its kind is `{publication.kind}`, and `training.weights` is `{self._weights}`")
            if not self._prepared or self._prepared.name != publication.name:
                stale, self._prepared = self._prepared, None
                await _discard(stale)
                layout = await self.layout(dtype)
                self._prepared = await asyncio.to_thread(fetch, chain, self._kept, transports, self._config, layout)

    async def load(self, epoch: int, publication: Published, timeout: float) -> LoadedWeights:
        """Swap in the prepared weights. Requests that still run after `timeout` seconds are updated in flight."""
        async with self._fenced(epoch):
            unused, self._prepared = self._prepared, None
            assert unused and unused.name == publication.name
            was_asleep = self.loaded.asleep
            try:
                await self._swap(unused.folder, publication, timeout)
                if self._weights == "delta" or self._config.colocate:
                    unused, self._kept = self._kept, unused
            except InputError:
                # An engine raises InputError only if it has changed nothing, and the scheduler relies on that.
                if was_asleep:
                    await self._sleep()
                raise
            except Exception as error:
                # Part of the weights may have been replaced.
                self.loaded = LoadedWeights(-1, "unknown", out_of_sync=True)
                raise RollstreamError(describe(error)) from error
            else:
                self.loaded = LoadedWeights(publication.version, publication.name, publication.step)
                self._gate.set_closed(False)
            finally:
                await _discard(unused)
            return self.loaded

    async def _swap(self, folder: Path, publication: Published, timeout: float) -> None:
        engine, version = self._engine(), publication.version
        if publication.kind == "adapter":
            await self._wake()
            return await engine.load_adapter(folder, version, publication.in_flight)
        self._gate.set_closed(True)
        if not publication.in_flight and not await self._gate.drain(timeout):
            log.warning("requests still run after %g s, so version %d is loaded in flight", timeout, version)
        await (engine.wake_and_load if self.loaded.asleep else engine.load)(folder, version)

    async def set_mode(self, epoch: int, asleep: bool, out_of_sync: bool, timeout: float) -> LoadedWeights:
        """Put the engine to sleep or wake it, and record whether it is out of sync and so must start no request."""
        async with self._fenced(epoch):
            self.loaded = msgspec.structs.replace(self.loaded, out_of_sync=out_of_sync)
            if not asleep:
                await self._wake()
            elif not self.loaded.asleep:
                self._gate.set_closed(True)
                if not await self._gate.drain(timeout):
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

    def close(self) -> None:
        for fetched in filter(None, (self._prepared, self._kept)):
            fetched.files.close()


async def _discard(fetched: Fetched | None) -> None:
    if fetched:
        await asyncio.to_thread(fetched.files.close)
