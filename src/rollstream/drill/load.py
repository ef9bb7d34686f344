"""The drill's load: it submits tasks, runs the agents that some of them need, and tracks what has been read."""

import asyncio
import random
from pathlib import Path

import aiohttp

from rollstream.client.run import AsyncRun
from rollstream.drill import event_log, workload
from rollstream.drill.agent import play_samples
from rollstream.drill.faults import Fault
from rollstream.util.aio import cancel
from rollstream.wire import Task

# These are enough for all the samples that pacing admits at once.
_AGENTS = workload.SAMPLES * (workload.MAX_STALENESS + 1)


class Load:
    """The tasks submitted so far, and the time at which the reader first received each."""

    def __init__(self, run: AsyncRun, web: aiohttp.ClientSession, folder: Path, batch_size: int) -> None:
        self._run, self._web, self._folder, self.batch_size = run, web, folder, batch_size
        self._readings = event_log.readings(folder)
        self._agents: list[asyncio.Task[None]] = []
        self.submitted: list[Task] = []
        self.unread: set[str] = set()
        self.read_at: dict[str, float] = {}

    def start_agents(self, gateway: str) -> None:
        self._agents = [asyncio.create_task(play_samples(self._web, gateway)) for _ in range(_AGENTS)]

    async def submit(self, fault: Fault, firsts: range, gap: float) -> None:
        """Submit one batch of a fault's tasks starting at each number in `firsts`, `gap` seconds apart.

        The tasks are of the sort that the fault is likeliest to harm.
        """
        role = fault.kind.role.name
        for first in firsts:
            # A scorer's or an agent's task costs as much as many plain ones, so most batches have none.
            tasks = workload.make_batch(
                range(first, first + self.batch_size),
                self._folder,
                indirect=role in ("scorer", "gateway") or first // self.batch_size % 4 == 0,
                stragglers=role == "reader",
                megabytes=self._megabytes(fault, first),
            )
            self.submitted += tasks
            self.unread |= {task.id for task in tasks}
            await self._run.submit(tasks, f"drill-{first}")
            await asyncio.sleep(gap)

    def _megabytes(self, fault: Fault, first: int) -> int:
        """Return the size of a batch's large group, or 0. Each fault has one, in one of the last batches before it."""
        draw, batches = random.Random(fault.choice), fault.tasks[:: self.batch_size]
        chosen = draw.choice(batches[: len(batches) // 2][-3:])
        return draw.choice(workload.LARGE_MEGABYTES) if first == chosen else 0

    async def is_read(self, tasks: set[str]) -> bool:
        """Return whether the reader has received all these tasks.

        Raises the error of any agent that has failed, since its task would never arrive.
        """
        for agent in self._agents:
            if agent.done():
                agent.result()
        for entry in self._readings.read_new():
            if isinstance(entry, event_log.Taken):
                for task_id, _ in entry.groups:
                    self.read_at.setdefault(task_id, entry.time)
                    self.unread.discard(task_id)
        return tasks <= self.read_at.keys()

    async def stop(self) -> None:
        await cancel(*self._agents)
