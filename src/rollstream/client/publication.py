"""Weights that have been announced: wait for the engines to load them."""

import time

from rollstream.errors import RollstreamError, UnavailableError
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.util.bridge import Bridge


class AsyncPublication:
    def __init__(self, store: Store, version: int, step: int, began: float) -> None:
        self._store, self._began = store, began
        self.version, self.step = version, step
        self.seconds = time.monotonic() - began
        """From the call until the weights were sent or, once `wait` has returned, until they were loaded."""
        self.loaded = False

    async def wait(self, timeout: float | None = None) -> None:
        """Return once the engines serve these weights or later ones. Raises if an engine refused them."""
        weights, wait = self._store.weights, Wait(self._store, f"the engines to load version {self.version}", timeout)
        while not self.loaded:
            news = (await weights.view()).news
            if not (version := (await weights.versions([self.version])).get(self.version)):
                raise UnavailableError(f"Redis has lost version {self.version} of the weights: publish them again")
            if version.state == "refused":
                raise RollstreamError(f"version {self.version} of the weights was refused by {version.error}")
            if version.state == "loaded":
                self.loaded, self.seconds = True, time.monotonic() - self._began
            else:
                await wait.check()
                await weights.changed(news, wait.slice)


class Publication:
    """The blocking form of `AsyncPublication`."""

    def __init__(self, inner: AsyncPublication, bridge: Bridge) -> None:
        self._inner, self._bridge, self.version, self.step = inner, bridge, inner.version, inner.step

    @property
    def seconds(self) -> float:
        return self._inner.seconds

    @property
    def loaded(self) -> bool:
        return self._inner.loaded

    def wait(self, timeout: float | None = None) -> None:
        self._bridge.run(self._inner.wait(timeout))
