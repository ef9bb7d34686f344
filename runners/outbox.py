"""Holds a runner's commits until Redis has confirmed them, and sends them in batches."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from rollstream.store.blobs.reference import SCRIPT_BYTES
from rollstream.util.aio import cancel
from rollstream.wire.codec import Payload
from rollstream.wire.leases import Change, Commit

Send = Callable[[Sequence[tuple[Commit, Payload]], Sequence[Change]], Awaitable[list[bool]]]
"""A function that sends commits and reports of progress, and returns which commits were accepted."""


class _Unconfirmed(NamedTuple):
    commit: Commit
    payload: Payload
    on_reply: Callable[[bool], None] | None


class Outbox:
    """A runner's unconfirmed commits. It may have only one for each lease, since they can overtake each other."""

    def __init__(self, send: Send, take_progress: Callable[[], list[Change]]) -> None:
        self._send, self._take_progress = send, take_progress
        self._queue: deque[_Unconfirmed] = deque()
        self._uploads: dict[str, asyncio.Task[None]] = {}
        """By token, the commits that are too large for a batch. Each is sent on its own, and so delays no other."""
        self._due = asyncio.Event()

    def tokens(self) -> list[str]:
        return [*(each.commit.token for each in self._queue), *self._uploads]

    def put(self, commit: Commit, payload: Payload, on_reply: Callable[[bool], None] | None = None) -> None:
        """Send a commit. `on_reply` is told whether it was accepted."""
        unconfirmed = _Unconfirmed(commit, payload, on_reply)
        if len(payload) > SCRIPT_BYTES:
            self._uploads[commit.token] = asyncio.create_task(self._upload(unconfirmed))
        else:
            self._queue.append(unconfirmed)
        self._due.set()

    def report_progress(self) -> None:
        """Send the runner's progress now, and not only with its next commit."""
        self._due.set()

    def check(self) -> None:
        """Raise the error of an upload that has failed."""
        for task in self._uploads.values():
            if task.done():
                task.result()

    async def run(self) -> None:
        try:
            while await self._due.wait():
                self._due.clear()
                await self._send_batch()
        finally:
            await cancel(*self._uploads.values())

    async def _send_batch(self) -> None:
        batch, size = [], 0
        for unconfirmed in self._queue:
            if size >= SCRIPT_BYTES:
                self._due.set()
                break
            batch.append(unconfirmed[:2])
            size += len(unconfirmed.payload)
        if (progress := self._take_progress()) or batch:
            for accepted in await self._send(batch, progress):
                if on_reply := self._queue.popleft().on_reply:
                    on_reply(accepted)

    async def _upload(self, unconfirmed: _Unconfirmed) -> None:
        (accepted,) = await self._send([unconfirmed[:2]], ())
        del self._uploads[unconfirmed.commit.token]
        if unconfirmed.on_reply:
            unconfirmed.on_reply(accepted)
