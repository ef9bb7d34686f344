"""For commands that go on until they are told to stop."""

import asyncio
import signal
from collections.abc import Awaitable

from rollstream.util.aio import race


def until_interrupted(work: Awaitable[object]) -> None:
    """SIGINT and SIGTERM cancel the work, so that it tidies up, and count as success."""

    async def main() -> None:
        interrupted = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
        await race(work, interrupted.wait())

    asyncio.run(main())
