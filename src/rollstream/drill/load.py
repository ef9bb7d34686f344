"""The drill's load: it submits tasks, starts the agents that some of them need, and tracks what has been read."""

import asyncio
from pathlib import Path

import aiohttp

from rollstream.client.run import AsyncRun
from rollstream.drill import event_log, workload
from rollstream.drill.agent import run_one_sample
from rollstream.util.aio import cancel
from rollstream.wire import Task


class Load:
    """The tasks submitted so far, and the time at which the reader first received each."""

    def __init__(self, run: AsyncRun, web: aiohttp.ClientSession, folder: Path, batch_size: int) -> None:
        self._run, self._web, self._folder, self.batch_size = run, web, folder, batch_size
        self._readings = event_log.readings(folder)
        self._agents: set[asyncio.Task[None]] = set()
        self.gateway = ""
        """The gateway's URL, which is known only once it listens."""
        self.submitted: list[Task] = []
        self.unread: set[str] = set()
        self.read_at: dict[str, float] = {}

    async def submit(self, firsts: range, gap: float, *, always_indirect: bool) -> None:
        """Submit one batch starting at each task number in `firsts`, `gap` seconds apart.

        Every fourth batch, or each with `always_indirect`, has a task for an agent and a task for a scorer.
        """
        for first in firsts:
            # A scorer's or an agent's task costs as much as many plain ones, so most batches have none.
            indirect = always_indirect or first // self.batch_size % 4 == 0
            tasks = workload.make_batch(range(first, first + self.batch_size), self._folder, indirect=indirect)
            self.submitted += tasks
            self.unread |= {task.id for task in tasks}
            await self._run.submit(tasks, f"drill-{first}")
            for _ in range(sum(task.n for task in tasks if task.workflow == "outside")):
                self._agents.add(asyncio.create_task(run_one_sample(self._web, self.gateway)))
            await asyncio.sleep(gap)

    async def is_read(self, tasks: set[str]) -> bool:
        """Return whether the reader has received all these tasks.

        Raises the error of any agent that has failed, since its task would never arrive.
        """
        for agent in [agent for agent in self._agents if agent.done()]:
            self._agents.remove(agent)
            agent.result()
        for entry in self._readings.read_new():
            if isinstance(entry, event_log.Taken):
                for task_id, _ in entry.groups:
                    self.read_at.setdefault(task_id, entry.time)
                    self.unread.discard(task_id)
        return tasks <= self.read_at.keys()

    async def stop(self) -> None:
        await cancel(*self._agents)
