from typing import Any

import typer

from rollstream.cli.arguments import ConfigFile, Json, Overrides, read_config
from rollstream.logs import printable


def status(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Show a run's ledger and processes, and what it is waiting for. Works on a stopped run too."""
    import asyncio
    import json

    from rollstream.metrics.status import status as account
    from rollstream.stack.visit import visit

    async def read() -> dict[str, Any]:
        async with visit(read_config(config, overrides)) as run:
            return await account(run.store, stopped=run.stopped)

    found = asyncio.run(read())
    print(json.dumps(found) if as_json else printable(_text(found)))


def _text(found: dict[str, Any]) -> str:
    outcomes = "".join(f", {count} {name}" for name, count in found["outcomes"].items() if count)
    return "\n".join(
        [
            f"{found['name']}: {found['waiting_for']}",
            f"{found['submitted']} submitted: {found['pending']} pending{outcomes}",
            *(f"  {p['role']:<11}{p['host']} pid {p['pid']}" for p in found["processes"]),
        ]
    )


def register(app: typer.Typer) -> None:
    app.command()(status)
