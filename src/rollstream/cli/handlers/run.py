"""Implements `rollstream run` and `up`: a stack in the foreground, with live progress, until done or interrupted."""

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
from rollstream.errors import InputError, RollstreamError
from rollstream.monitoring.due_evals import outstanding
from rollstream.stack.preflight import warn_if_no_gpu_is_left
from rollstream.stack.stack import Stack, running
from rollstream.store.log.archive import Archive
from rollstream.store.log.history import History
from rollstream.store.recovery.checkpoints import peek_config
from rollstream.store.recovery.losses import describe_missing
from rollstream.util.aio import race
from rollstream.util.formatting import counted
from rollstream.util.logs import printable

_NOTHING_TO_RUN = "nothing to run: the config has no `tasks` (`rollstream up` waits for producers)"


def in_foreground(
    config: Config, arguments: Sequence[str], *, stay_up: bool, listen: str | None = None, fresh: bool = False
) -> int:
    """Run the stack, and return the exit status. With `stay_up`, it keeps running after the tasks are done.

    `arguments` are the user's config path and overrides, for the suggested commands.
    """
    if fresh and not (stay_up or config.sources):
        raise InputError(_NOTHING_TO_RUN)
    return asyncio.run(_run(config, arguments, stay_up, listen, fresh))


async def _run(config: Config, arguments: Sequence[str], stay_up: bool, listen: str | None, fresh: bool) -> int:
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
            how = "" if stay_up else f" The same command{' without --fresh' * fresh} resumes."
            print(f"\nStopping.{how}", file=sys.stderr)
            interrupted.set_result(exits.DONE if stay_up else 128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP must stay ignored.
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
            loop.add_signal_handler(number, on_signal, number)
    return await race(_work(config, arguments, stay_up, listen, fresh, stacks), interrupted)


async def _work(
    config: Config, arguments: Sequence[str], stay_up: bool, listen: str | None, fresh: bool, stacks: list[Stack]
) -> int:
    is_new_fork = "is_new_fork" in peek_config(config.dir)
    async with running(config, listen, fresh=fresh) as stack:
        stacks.append(stack)
        engine = config.engine.model or config.engine.kind
        print(printable(f"Starting {config.name!r} on {engine}. Logs are in {config.dir / 'logs'}"), file=sys.stderr)
        if listen:
            print(f"Serving on {listen}. To add a node: rollstream join {arguments[0]}", file=sys.stderr)
        else:
            await asyncio.to_thread(warn_if_no_gpu_is_left, config)
        ledger = await stack.store.ledger()
        if ledger.submitted and not is_new_fork:
            ended = f"{ledger.submitted - ledger.pending:,} of its {counted(ledger.submitted, 'task')} have ended"
            print(f"It resumes: {ended}. To start over instead, add --fresh.", file=sys.stderr)
        if not stay_up and not config.plan:
            if not ledger.submitted and not config.eval:
                raise InputError(_NOTHING_TO_RUN)
            await stack.store.batches.end_of_data()
        pace = Pace(ledger)
        outstanding_evals = None if stay_up else partial(outstanding, stack.config, stack.store, final=True)
        await race(stack.failed(), track(stack.store, pace, outstanding_evals))
        ledger = await stack.store.ledger()
        # Files may have been lost since the start, and the run is not done without them.
        await asyncio.to_thread(Archive(config.dir).check_all_files)
        print(printable(await summary(stack.store, History(stack.store.log, config.dir), pace, config, arguments)))
        if missing := await describe_missing(stack.store):
            raise RollstreamError(missing)
    return exits.SOME_DEAD if ledger.outcomes["dead"] else exits.DONE
