"""The queue of calls on every runner (`run.call_runners`), and their answers."""

from collections.abc import Mapping

import msgspec

from rollstream.errors import InputError, RollstreamError
from rollstream.store.client import RedisClient, number_of
from rollstream.store.keys import Key
from rollstream.wire.calls import Answer, Call

_KEPT_CALLS = 64


class Calls:
    """A run's calls on its runners. They are answered one at a time, in the order that they were made."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def make(self, call: Call) -> int:
        """Queue a call, and return its number."""
        try:
            encoded = msgspec.json.encode(call)
        except (TypeError, UnicodeError) as error:
            raise InputError(f"the arguments of a call on the runners must be JSON values: {error}") from None
        return int(await self._client.run("call", {"token": call.token}, [encoded]))

    async def unanswered(self, wait: float) -> tuple[int, Call] | None:
        """Return the oldest unanswered call and its number, waiting up to `wait` seconds for one."""
        entries = await self._client.read(Key.CALLS, await self._client.counter("answered"), count=1, wait=wait)
        return (number_of(entries[0][0]), msgspec.json.decode(entries[0][1][b"call"], type=Call)) if entries else None

    async def answer(self, epoch: int, number: int, answers: Mapping[str, Answer]) -> None:
        """Store every runner's answer to a call. Only the leader may."""
        args = {"epoch": epoch, "number": number, "kept": _KEPT_CALLS}
        await self._client.run_as_leader("answer", args, [msgspec.json.encode(answers)])

    async def answers(self, number: int, wait: float) -> dict[str, Answer] | None:
        """Return the answers to a call by runner, or None if they do not come within `wait` seconds."""
        entries = await self._client.read(Key.ANSWERS, number - 1, count=1, wait=wait)
        if entries and number_of(entries[0][0]) != number:
            raise RollstreamError(f"only the answers to the last {_KEPT_CALLS} calls on the runners are kept")
        return msgspec.json.decode(entries[0][1][b"answers"], type=dict[str, Answer]) if entries else None
