"""Starts the embedded server of a stopped run for one command, on as much of its files as can be loaded."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from rollstream.errors import RollstreamError
from rollstream.stack.embedded import server_command
from rollstream.stack.liveness import limits
from rollstream.stack.supervision.supervisor import Service, Supervisor, until_failure
from rollstream.stack.verify import aof
from rollstream.stack.verify.aside import Aside
from rollstream.store import Store
from rollstream.util.aio import race

_RETRY_TIMEOUT = 300.0  # The server may have a long log to replay.
_MAX_MENDS = 3
"""Mending the manifest may reveal damage to the later writes, and the server may still refuse the result."""


async def start_server(
    name: str, data: Path, socket: Path, new_supervisor: Callable[[], Supervisor], aside: Aside, exits: AsyncExitStack
) -> tuple[Store, list[str]]:
    """Mend the files in `data` and serve them until `exits` closes. Returns a store to open, and the damage found."""
    found: list[str] = []
    while True:
        async with AsyncExitStack() as attempt:
            # Entering the supervisor ends any server that a killed stack has left on these files.
            supervisor = attempt.enter_context(new_supervisor())
            if not (damage := await asyncio.to_thread(aof.find_damage, data)):
                command, liveness = server_command(data, socket), limits.of_process(limits.DEFAULT_HEARTBEAT, socket)
                supervisor.add(Service("redis", command, os.environ, max_crashes=1, liveness=liveness))
                store = Store(f"unix://{socket}", name, retry_timeout=_RETRY_TIMEOUT)
                attempt.push_async_callback(store.close)
                try:
                    await race(store.client.call("DBSIZE"), until_failure(supervisor))
                except RollstreamError:
                    if not aof.is_load_failure(supervisor):
                        raise
                    damage = aof.unusable(data, aof.refusal(supervisor))
                else:
                    exits.push_async_exit(attempt.pop_all())
                    return store, found
        if len(found) == _MAX_MENDS:
            raise RollstreamError(f"cannot mend the embedded Redis's files: {damage.message}")
        found.append(damage.message)
        await asyncio.to_thread(damage.mend, aside)
