"""A reader: a named cursor on the log."""

import secrets
from collections.abc import AsyncIterator, Iterator
from functools import partial

from rollstream.client.portal import Portal
from rollstream.client.step import Step
from rollstream.client.waiting import Wait
from rollstream.errors import InputError
from rollstream.store import Store
from rollstream.store.history import History
from rollstream.store.log import Seat
from rollstream.wire import Group, decode_group

_PAGE = 64


class AsyncReader:
    def __init__(self, store: Store, history: History, name: str, rank: int, world_size: int) -> None:
        if not 0 <= rank < world_size:
            raise InputError(f"rank {rank} is not within a world_size of {world_size}")
        self._store, self._history = store, history
        self._seat = Seat(name, rank, world_size, secrets.token_hex(8))
        self._claimed = False
        self._step = self._offset = 0

    async def _claim(self) -> None:
        if not self._claimed:
            self._step, self._offset = await self._store.log.move(self._seat, claim=True)
            self._claimed = True

    async def steps(self, timeout: float | None = None) -> AsyncIterator[Step]:
        """The steps after the last one acknowledged, to the end of the data. `timeout` is for each."""
        await self._claim()
        while True:
            number, wait = self._step + 1, Wait(self._store, f"step {self._step + 1}", timeout)
            await self._store.log.move(self._seat, awaited=number)
            sealed = await self._history.step(number)
            while not sealed:
                ledger = await self._store.ledger()
                if ledger.ended and not ledger.pending_train and ledger.sealed < number:
                    return
                await wait.check()
                sealed = await self._history.step(number, wait.slice)
            payloads = await self._history.groups_at(sealed.offsets[self._seat.rank :: self._seat.world_size])
            self._step = number
            yield Step(number, [decode_group(payload) for payload in payloads], partial(self._ack, number))

    async def _ack(self, number: int) -> None:
        await self._store.log.move(self._seat, step=number)

    async def groups(self, timeout: float | None = None) -> AsyncIterator[Group]:
        """Delivered groups in the order that they finished, to the end of the data. `timeout` is for each."""
        await self._claim()
        while True:
            wait = Wait(self._store, "the next group", timeout)
            payloads = await self._history.groups(self._offset, _PAGE)
            while not payloads:
                ledger = await self._store.ledger()
                if ledger.ended and not ledger.pending_train and ledger.offset <= self._offset:
                    return
                await wait.check()
                payloads = await self._history.groups(self._offset, _PAGE, wait.slice)
            for payload in payloads:
                self._offset += 1
                if (self._offset - 1) % self._seat.world_size == self._seat.rank:
                    yield decode_group(payload)
            await self._store.log.move(self._seat, offset=self._offset)


class Reader:
    """The blocking form of `AsyncReader`."""

    def __init__(self, inner: AsyncReader, portal: Portal) -> None:
        self._inner, self._portal = inner, portal

    def steps(self, timeout: float | None = None) -> Iterator[Step]:
        for step in self._portal.iterate(self._inner.steps(timeout)):
            step.ack = partial(lambda ack: self._portal.call(ack()), step.ack)
            yield step

    def groups(self, timeout: float | None = None) -> Iterator[Group]:
        return self._portal.iterate(self._inner.groups(timeout))
