"""A published version of the weights, and the wait for the engines to load it."""

import time

from rollstream.errors import RollstreamError, UnavailableError
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.util.bridge import Bridge
from rollstream.weights.publisher import Sent


class AsyncPublication:
    """The asyncio twin of `Publication`. Await `wait`."""

    def __init__(self, store: Store, sent: Sent, step: int, began: float) -> None:
        self._store, self._began = store, began
        self.version: int = sent.version
        """The number of this version of the weights."""
        self.kind: str = sent.kind
        """What was sent. See `Publication.kind`."""
        self.bytes: int = sent.bytes
        """The size of what was sent."""
        self.step: int = step
        """The `step` that was given to `publish_weights`."""
        self.seconds: float = time.monotonic() - began
        """How long the publication took. See `Publication.seconds`."""
        self.loaded: bool = False
        """Whether `wait` has seen the weights loaded."""

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the engines have loaded the weights. See `Publication.wait`."""
        weights, wait = self._store.weights, Wait(self._store, f"the engines to load version {self.version}", timeout)
        while not self.loaded:
            last_event = (await weights.view()).cursor
            if not (version := (await weights.versions([self.version])).get(self.version)):
                raise UnavailableError(f"Redis has lost version {self.version} of the weights: publish them again")
            if version.state == "refused":
                raise RollstreamError(f"version {self.version} of the weights was refused by {version.error}")
            if version.state == "loaded":
                self.loaded, self.seconds = True, time.monotonic() - self._began
            else:
                await wait.check()
                await weights.changed(last_event, wait.read_timeout)


class Publication:
    """A version of the weights that `Run.publish_weights` has sent to the engines."""

    def __init__(self, inner: AsyncPublication, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge
        self.version: int = inner.version
        """The number of this version, from 1. Version 0 is the model that the config names."""
        self.kind: str = inner.kind
        """What was sent: `full`, `delta` or `adapter`. Under `training.weights: delta`, some versions are full."""
        self.bytes: int = inner.bytes
        """The size of what was sent."""
        self.step: int = inner.step
        """The `step` that was given to `publish_weights`."""

    @property
    def seconds(self) -> float:
        """The time from the call until the weights were sent or, once `wait` has returned, until it saw them loaded."""
        return self._inner.seconds

    @property
    def loaded(self) -> bool:
        """Whether `wait` has seen the weights loaded. Nothing else updates it."""
        return self._inner.loaded

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the engines serve these weights or later ones.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            RollstreamError: An engine could not load the weights, so all engines keep the version before.
            UnavailableError: Redis has lost this version. Publish it again.
            WaitTimeoutError: The time ran out. The load goes on.
        """
        self._bridge.run(self._inner.wait(timeout))
