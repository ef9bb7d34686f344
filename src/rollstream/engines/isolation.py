"""Isolation of the requests that are suspected of killing engines, so that a death can be pinned on them.

A caller sends such requests under a second name, `isolated_name`, and only while it has reserved the engine. Meanwhile
the engine holds the requests of all other callers. No further engine is needed, and so no further GPU.
"""

import asyncio
import math
from collections.abc import Callable

from rollstream.weights.loader import Gate

_SUFFIX = "/isolated"


def isolated_name(caller: str) -> str:
    return caller + _SUFFIX


def is_isolated(caller: str) -> bool:
    return caller.endswith(_SUFFIX)


class Reservation:
    """An engine's record of the one caller whose requests it runs alone, if there is one."""

    def __init__(self, lapse_after: float, on_change: Callable[[], None]) -> None:
        """A reservation lapses `lapse_after` seconds after its last renewal, since its owner may have died."""
        self._lapse_after = lapse_after
        self.owner: str | None = None
        self.gate = Gate(lambda _: on_change())
        """The gate of the requests that are not isolated."""
        self._released = asyncio.Event()
        self._lapse: asyncio.TimerHandle | None = None

    async def acquire(self, caller: str) -> None:
        """Wait for any other owner, and then for the running requests of other callers to end."""
        while self.owner not in (None, caller):
            self._released.clear()
            await self._released.wait()
        self.owner = caller
        self.renew(caller)
        self.gate.set_closed(True)
        await self.gate.drain(math.inf)

    def renew(self, caller: str) -> None:
        if caller == self.owner:
            if self._lapse:
                self._lapse.cancel()
            self._lapse = asyncio.get_running_loop().call_later(self._lapse_after, self.release, caller)

    def release(self, caller: str) -> None:
        if caller == self.owner:
            self.owner = None
            self.gate.set_closed(False)
            self._released.set()
