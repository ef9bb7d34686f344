from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Json, Overrides, read_config
from rollstream.errors import InputError
from rollstream.logs import printable, redact

if TYPE_CHECKING:
    from rollstream.config import Config
    from rollstream.store.batches import Batches
    from rollstream.wire.journal import Outcome

BatchOption = Annotated[str | None, typer.Option(help="Only tasks of this batch.")]


def list_(config: ConfigFile, overrides: Overrides = None, batch: BatchOption = None, as_json: Json = False) -> None:
    """List the dead tasks, each with its reason."""
    import msgspec

    async def act(_: "Batches", found: list["Outcome"]) -> None:
        for dead in found:
            row = {"batch_id": dead.batch, "task_id": dead.task_id, "reason": redact(dead.reason)}
            line = "  ".join(" ".join(text.split()) for text in row.values())
            print(msgspec.json.encode(row).decode() if as_json else printable(line))
        if not found and not as_json:
            print("No task is dead.")

    _with_dead(read_config(config, overrides), None, batch, act)


def show(
    config: ConfigFile,
    task: Annotated[str, typer.Argument(help="A dead task's id.")],
    overrides: Overrides = None,
    batch: BatchOption = None,
) -> None:
    """Show a dead task, why it died, and the traceback."""
    import msgspec

    async def act(batches: "Batches", found: list["Outcome"]) -> None:
        for dead in found:
            content = msgspec.json.encode(await batches.dead_task(dead.seq), enc_hook=repr).decode()
            head = f"task {dead.task_id!r} of batch {dead.batch!r}: {dead.reason}"
            print(printable(f"{redact(head)}\n{content}\n{redact(dead.traceback)}"))

    _with_dead(read_config(config, overrides), task, batch, act)


def retry(
    config: ConfigFile,
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(help="Only the task with this id.")] = None,
    batch: BatchOption = None,
) -> None:
    """Queue the dead tasks again. One that died after generation keeps its samples."""

    async def act(batches: "Batches", found: list["Outcome"]) -> None:
        print(f"Queued {await batches.retry([dead.seq for dead in found])} tasks again.")

    _with_dead(read_config(config, overrides), task, batch, act, write=True)


def _with_dead(
    config: "Config",
    task: str | None,
    batch: str | None,
    act: Callable[["Batches", list["Outcome"]], Awaitable[None]],
    write: bool = False,
) -> None:
    import asyncio

    from rollstream.stack.visit import visit

    async def main() -> None:
        async with visit(config, write=write) as run:
            batches = run.store.batches
            found = [
                dead for dead in await batches.dead() if task in (None, dead.task_id) and batch in (None, dead.batch)
            ]
            if task is not None and not found:
                raise InputError(f"no dead task has the id {task!r}; `rollstream dead list` shows those that are")
            await act(batches, found)

    asyncio.run(main())


def register(app: typer.Typer) -> None:
    dead = typer.Typer(help="See the tasks that were given up on, and retry them.", no_args_is_help=True)
    dead.command("list")(list_)
    dead.command()(show)
    dead.command()(retry)
    app.add_typer(dead, name="dead")
