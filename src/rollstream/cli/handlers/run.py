"""`run` and `up`: a stack in the foreground, with live progress, until it is done or interrupted."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from functools import partial

from rollstream.cli import exits
from rollstream.cli.display.pace import Pace
from rollstream.cli.display.summary import summary
from rollstream.cli.display.tracking import track
from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.producers.evals import outstanding
from rollstream.stack.stack import Stack, running
from rollstream.store.log.history import History
from rollstream.util.aio import race
from rollstream.util.logs import printable


def in_foreground(config: Config, arguments: Sequence[str], *, stay: bool, listen: str | None = None) -> int:
    """Returns the exit status. `arguments` are how the user named the config, for the hints."""
    return asyncio.run(_run(config, arguments, stay, listen))


async def _run(config: Config, arguments: Sequence[str], stay: bool, listen: str | None) -> int:
    loop = asyncio.get_running_loop()
    interrupted: asyncio.Future[int] = loop.create_future()
    stacks: list[Stack] = []
    draining: list[asyncio.Task[None]] = []

    def on_signal(number: int) -> None:
        if number == signal.SIGTERM and stacks and not draining:
            print("\nFinishing the running work first. Signal again to stop at once.", file=sys.stderr)
            draining.append(asyncio.create_task(stacks[0].drain()))
            draining[0].add_done_callback(lambda _: on_signal(number))
        elif not interrupted.done():
            print(f"\nStopping. {'The same command resumes.' if not stay else ''}".rstrip(), file=sys.stderr)
            interrupted.set_result(exits.DONE if stay else 128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # Under nohup, stay deaf.
            loop.add_signal_handler(number, on_signal, number)
    return await race(_work(config, arguments, stay, listen, stacks), interrupted)


async def _work(config: Config, arguments: Sequence[str], stay: bool, listen: str | None, stacks: list[Stack]) -> int:
    async with running(config, listen) as stack:
        stacks.append(stack)
        engine = config.engine.model or config.engine.kind
        print(printable(f"Starting {config.name!r} on {engine}. Logs are in {config.dir / 'logs'}"), file=sys.stderr)
        if listen:
            print(f"Serving on {listen}. To add a node: rollstream join {arguments[0]}", file=sys.stderr)
        ledger = await stack.store.ledger()
        if not stay and not config.plan:
            if not ledger.submitted and not config.eval:
                raise InputError("nothing to run: the config has no `tasks` (`rollstream up` waits for producers)")
            await stack.store.batches.end_of_data()
        pace = Pace(ledger)
        left = None if stay else partial(outstanding, stack.config, stack.store, final=True)
        await race(stack.failed(), track(stack.store, pace, left))
        ledger = await stack.store.ledger()
        print(printable(await summary(stack.store, History(stack.store.log, config.dir), pace, config, arguments)))
    return exits.SOME_DEAD if ledger.outcomes["dead"] else exits.DONE
