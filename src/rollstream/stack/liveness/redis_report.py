"""Tells `status` why the embedded Redis is silent, which is the one thing that it cannot learn from Redis."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from rollstream.cluster.address import read_address
from rollstream.config import Config
from rollstream.errors import UnavailableError
from rollstream.stack.liveness import probe

_POLL_INTERVAL = 0.2


class RedisSilentError(UnavailableError):
    """The embedded Redis does not answer, and the message is its supervisor's account of why."""


async def serve(socket: Path, sentence: Callable[[], str | None]) -> NoReturn:
    """Answer each probe with the sentence on Redis's silence, if there is one."""

    async def answer() -> bytes:
        return found.encode() if (found := sentence()) else probe.READY

    with probe.listen(socket) as server:
        await probe.answer_probes(server, answer)


async def until_silent(config: Config) -> NoReturn:
    """Raise RedisSilentError once the run's supervisor, if it has one on this machine, reports that Redis is silent."""
    while not (socket := read_address(config).supervisor):
        await asyncio.sleep(_POLL_INTERVAL)
    with closing(probe.Prober(Path(socket))) as prober:
        while (answer := prober.poll()) in (None, probe.READY):
            await asyncio.sleep(_POLL_INTERVAL)
    raise RedisSilentError(bytes(answer or b"").decode())
