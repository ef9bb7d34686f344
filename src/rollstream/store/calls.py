"""Calls on every runner. They are answered one at a time, in the order that they were made."""

from collections.abc import Mapping

import msgspec

from rollstream.errors import InputError, RollstreamError
from rollstream.store.client import RedisClient, number_of
from rollstream.store.keys import Key
from rollstream.wire.calls import Answer, Call

_KEPT = 64


class Calls:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def make(self, call: Call) -> int:
        try:
            encoded = msgspec.json.encode(call)
        except (TypeError, UnicodeError) as error:
            raise InputError(f"the arguments of a call on the runners must be JSON values: {error}") from None
        return int(await self._client.run("call", {"token": call.token}, [encoded]))

    async def unanswered(self, wait: float) -> tuple[int, Call] | None:
        entries = await self._client.read(Key.CALLS, await self._client.counter("answered"), count=1, wait=wait)
        return (number_of(entries[0][0]), msgspec.json.decode(entries[0][1][b"call"], type=Call)) if entries else None

    async def answer(self, epoch: int, number: int, answers: Mapping[str, Answer]) -> None:
        args = {"epoch": epoch, "number": number, "kept": _KEPT}
        await self._client.run_as_leader("answer", args, [msgspec.json.encode(answers)])

    async def answers(self, number: int, wait: float) -> dict[str, Answer] | None:
        entries = await self._client.read(Key.ANSWERS, number - 1, count=1, wait=wait)
        if entries and number_of(entries[0][0]) != number:
            raise RollstreamError(f"only the answers to the last {_KEPT} calls on the runners are kept")
        return msgspec.json.decode(entries[0][1][b"answers"], type=dict[str, Answer]) if entries else None
