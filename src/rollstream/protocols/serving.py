"""Turns a request's body into its HTTP response, for any `Api` and under any server or transport."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from rollstream.errors import InputError
from rollstream.protocols.calls import Answerer, Api, Delta, Exchange, Json, ModelReply, Refusal, ReplyStart
from rollstream.util.aio import cancel, wait_for
from rollstream.wire.sharing.arrays import as_json

KEEP_ALIVE = 5.0
"""Seconds of silence after which a stream gets a comment, which keeps its connection open."""
_DIVERGED = Refusal(
    502,
    "stream_diverged",
    "the recorded reply does not start with what was streamed of it, as when Redis has lost its latest writes: discard"
    " this stream, and send the request again with the same Idempotency-Key",
)


@dataclass
class HttpResponse:
    """A response. It has a `body`, or else `events`, of which the server must take the first and then close them."""

    status: int
    headers: dict[str, str]
    body: bytes = b""
    events: AsyncGenerator[bytes, None] | None = None


def json_response(body: Json, status: int = 200) -> HttpResponse:
    # By default the official clients retry 409 and 502 too, and would get the same answer.
    headers = {"Retry-After": "1"} if status == 503 else {"X-Should-Retry": "false"}
    encoded = msgspec.json.encode(body, enc_hook=as_json)
    return HttpResponse(status, headers | {"Content-Type": "application/json"}, encoded)


def error_response(api: Api, refusal: Refusal) -> HttpResponse:
    return json_response(api.error(refusal), refusal.status)


async def respond(api: Api, body: bytes, answer: Answerer) -> HttpResponse:
    """Translate a request, have `answer` answer its call, and translate that back.

    A stream's headers wait for the reply's first tokens, up to `KEEP_ALIVE` seconds, so that most errors have their
    own status. What `answer` raises is raised here, or from the events.
    """
    try:
        # An image is decoded to be checked, which would block the event loop.
        exchange = await asyncio.to_thread(api.read, body) if b"base64" in body else api.read(body)
    except InputError as error:
        return error_response(api, Refusal(400, "invalid_request", str(error)))
    if not exchange.stream:
        reply = await answer(exchange.call, None)
        return error_response(api, reply) if isinstance(reply, Refusal) else json_response(exchange.body(reply))
    progress = _progress(exchange, answer)
    if isinstance(first := await anext(progress), Refusal):
        await progress.aclose()
        return error_response(api, first)
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    return HttpResponse(200, headers, events=_events(exchange, first, progress))


_Progress = ReplyStart | Delta | ModelReply | Refusal | None


async def _progress(exchange: Exchange, answer: Answerer) -> AsyncGenerator[_Progress, None]:
    """Yield the pieces of a reply, None after each silence, and the answer. A slow reader never holds `answer` up."""
    pieces, changed = list[ReplyStart | Delta](), asyncio.Event()

    async def add(piece: ReplyStart | Delta) -> None:
        pieces.append(piece)
        changed.set()

    answering = asyncio.ensure_future(answer(exchange.call, add))
    answering.add_done_callback(lambda _: changed.set())
    try:
        while pieces or not answering.done():
            await wait_for(changed, KEEP_ALIVE)
            taken, pieces[:] = pieces[:], []
            for piece in taken:
                yield piece
            if not taken and not answering.done():
                yield None
        yield answering.result()
    finally:
        await cancel(answering)


async def _events(
    exchange: Exchange, first: _Progress, rest: AsyncGenerator[_Progress, None]
) -> AsyncGenerator[bytes, None]:
    stream = _EventStream(exchange)
    async with aclosing(rest):
        yield b"".join(stream.events(first))
        async for progress in rest:
            yield b"".join(stream.events(progress))


class _EventStream:
    """Writes one response's events, and ends them as a success only if they add up to the recorded reply."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._start: ReplyStart | None = None
        self._sent: dict[str, list[str]] = {"reasoning": [], "content": []}

    def events(self, progress: _Progress) -> Iterator[bytes]:
        if progress is None:
            yield b": waiting\n\n"
        elif isinstance(progress, Refusal):
            yield from self._exchange.fail(progress)
        elif isinstance(progress, ModelReply):
            yield from self._end(progress)
        elif isinstance(progress, Delta):
            if progress.text:
                self._sent[progress.part].append(progress.text)
                yield from self._exchange.delta(progress)
        elif not self._start:
            self._start = progress
            yield from self._exchange.begin(progress.id, progress.prompt_tokens)

    def _end(self, reply: ModelReply) -> Iterator[bytes]:
        reasoning, content = map("".join, self._sent.values())
        # Once content has been sent, no more reasoning can be.
        fits = reply.reasoning == reasoning if content else reply.reasoning.startswith(reasoning)
        if not fits or not reply.content.startswith(content):
            yield from self._exchange.fail(_DIVERGED)
            return
        yield from self.events(ReplyStart(reply.id, reply.prompt_tokens))
        yield from self.events(Delta("reasoning", reply.reasoning[len(reasoning) :]))
        yield from self.events(Delta("content", reply.content[len(content) :]))
        yield from self._exchange.end(reply)
