"""Implements `rollstream dead`: lists, shows and retries the tasks that were given up on."""

import msgspec

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.stack.open_run import open_run
from rollstream.store import Store
from rollstream.util.formatting import one_line
from rollstream.util.logs import printable, redact
from rollstream.wire.journal import Outcome


def describe_briefly(dead: Outcome) -> str:
    return f"task {dead.task_id!r}: {one_line(redact(dead.reason))}"


async def list_(config: Config, batch: str | None, as_json: bool) -> None:
    async with open_run(config) as run:
        found = await _find(run.store, None, batch)
    for dead in found:
        row = {"batch_id": dead.batch, "task_id": dead.task_id, "reason": redact(dead.reason)}
        line = "  ".join(" ".join(text.split()) for text in row.values())
        print(msgspec.json.encode(row).decode() if as_json else printable(line))
    if not found and not as_json:
        print("No task is dead.")


async def show(config: Config, task: str, batch: str | None) -> None:
    async with open_run(config) as run:
        for dead in await _find(run.store, task, batch):
            content = msgspec.json.encode(await run.store.batches.dead_task(dead.seq), enc_hook=repr).decode()
            head = f"task {dead.task_id!r} of batch {dead.batch!r}: {dead.reason}"
            print(printable(f"{redact(head)}\n{content}\n{redact(dead.traceback)}"))


async def retry(config: Config, task: str | None, batch: str | None) -> None:
    async with open_run(config, write=True) as run:
        found = await _find(run.store, task, batch)
        print(f"Queued {await run.store.batches.retry([dead.seq for dead in found])} tasks again.")


async def _find(store: Store, task: str | None, batch: str | None) -> list[Outcome]:
    """Return the dead tasks that match the filters. A task id that matches none is an error."""
    found = [
        dead for dead in await store.batches.dead() if task in (None, dead.task_id) and batch in (None, dead.batch)
    ]
    if task is not None and not found:
        raise InputError(f"no dead task has the id {task!r}; `rollstream dead list` shows those that are")
    return found
