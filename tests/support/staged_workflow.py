"""A workflow that does what its task's data says, and writes down each start and end in the folder `data["at"]`."""

import asyncio
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from rollstream.errors import PermanentError

SEEN = Counter()


async def act(task, ctx):
    folder = Path(task.data["at"])
    plan = task.data.get("do", "")
    plan = plan[ctx.sample] if isinstance(plan, list) else plan
    log = folder / f"{task.id}.{ctx.sample}"
    tries = log.read_text().count("start") if log.exists() else 0

    def note(event):
        with log.open("a") as file:
            file.write(f"{event} {os.getpid()}\n")

    note("start")
    ctx.published["doing"] = plan
    try:
        if plan == "raise" or (plan == "raise once" and not tries):
            raise ValueError("planned failure")
        if plan == "refuse":
            raise PermanentError("no retry can mend this")
        if plan == "sys.exit":
            raise SystemExit(1)
        if plan == "exit":
            os._exit(1)
        while plan == "spin":
            pass
        while plan == "deaf" and not (folder / "open").exists():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.02)
        if plan == "deaf":
            return []
        while plan == "wait" and not (folder / "open").exists():
            await asyncio.sleep(0.02)
        experiences = []
        for turn in range(task.data.get("turns", 1)):
            chat = ctx.chat(task.messages)
            await chat.generate()
            experiences.append(chat.experience(1.0, metrics={"sample": ctx.sample, "turn": turn, "count:sum": 1}))
        SEEN[task.id] += 1
        return experiences
    finally:
        note("end")


class Resettable:
    resets = 0

    async def reset(self):
        self.resets += 1

    async def run(self, task, ctx):
        chat = ctx.chat(task.messages)
        await chat.generate()
        return chat.experience(1.0, metrics={"resets": self.resets})


def gather():
    return dict(SEEN)


async def share(merged):
    SEEN.clear()
    SEEN.update(merged)
