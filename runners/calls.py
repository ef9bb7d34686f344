"""Runs the functions that the config lists under `runners.calls`, in the process that the workflows run in."""

import asyncio
from functools import partial

import msgspec

from rollstream.config import Config
from rollstream.errors import describe, storable
from rollstream.util import user_code
from rollstream.util.loading import load, suggest
from rollstream.wire.calls import Answer, Call


class CallHandler:
    """A runner's handler of `run.call_runners`."""

    def __init__(self, config: Config) -> None:
        self._functions = {name: load("call", spec, {}, config.base) for name, spec in config.runners.calls.items()}
        self._last: tuple[str, asyncio.Task[Answer]] | None = None

    async def answer(self, call: Call) -> Answer:
        """Run a call and return its answer. A new leader may send the last call again, which does not rerun it."""
        if not self._last or self._last[0] != call.token:
            self._last = call.token, asyncio.create_task(self._run(call))
        return await asyncio.shield(self._last[1])

    async def _run(self, call: Call) -> Answer:
        if call.name not in self._functions:
            return Answer(error=f"`runners.calls` lists no {call.name!r}: {suggest(call.name, self._functions)}")
        try:
            # The function runs on the event loop, so that it sees async workflows' state between two of their steps,
            # never within one.
            value = await user_code.call(partial(self._functions[call.name], *call.args), on_event_loop=True)
            return Answer(msgspec.json.decode(msgspec.json.encode(value)))
        except (Exception, SystemExit) as error:
            return Answer(error=storable(describe(error)))
