"""Signal handling for the commands that run until they are interrupted."""

import asyncio
import signal
from collections.abc import Awaitable

from rollstream.stack.liveness.service import answering, probe_socket
from rollstream.util.aio import race


def until_interrupted(work: Awaitable[object]) -> None:
    """Run `work` until it ends. SIGINT or SIGTERM cancels it, so that it cleans up, and counts as success."""

    async def main() -> None:
        interrupted = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
        async with answering(probe_socket()):
            await race(work, interrupted.wait())

    asyncio.run(main())
