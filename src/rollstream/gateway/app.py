"""The gateway's HTTP routes, with their access check and their error responses."""

import asyncio
import hmac
import ipaddress
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from rollstream.config import Config
from rollstream.errors import InputError, RollstreamError
from rollstream.gateway.samples import HttpError, OpenRequest, Samples, parse_body
from rollstream.protocols import openai_chat
from rollstream.protocols.openai_chat import ChatRequest, HttpAnswer, error_response
from rollstream.store.episodes.agent_sessions import AgentVerdict, SampleGoneError
from rollstream.util.aio import cancel
from rollstream.wire.limits import MAX_TASK_BYTES
from rollstream.wire.sharing.arrays import as_json

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

KEEP_ALIVE = 5.0
"""Seconds between the comments that keep a streamed response open while it waits."""
MAX_BODY_BYTES = 2 * MAX_TASK_BYTES
"""The limit of a request. It has room for the largest task, whose images grow by a third in base 64."""
_SAMPLE_GONE_ERRORS = {
    "unknown": (404, "there is no such sample"),
    "finished": (409, "this sample has been finished"),
    "expired": (410, "this sample has expired: it was not rewarded within scheduler.timeout"),
    "cancelled": (410, "this sample's task has been cancelled or has died"),
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Routes:
    """The handlers of the gateway's routes."""

    def __init__(self, config: Config, samples: Samples, key: str | None) -> None:
        self._config, self._samples, self._key = config, samples, key
        self._model = config.engine.model or config.engine.kind

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        sample = "/samples/{id:[0-9a-f]+}"
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/v1/models", self._models),
                web.post("/v1/chat/completions", self._complete),
                web.post("/samples", self._open),
                web.get(f"{sample}/v1/models", self._models),
                web.post(f"{sample}/v1/chat/completions", self._complete),
                web.post(f"{sample}/reward", self._finish),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Authorize every request but `/health`, and turn errors into responses in OpenAI's format."""
        try:
            if request.path != "/health":
                self._authorize(request)
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            why = f"a request may take {MAX_BODY_BYTES:,} bytes, with all its images in base 64: send smaller ones"
            return _respond(error_response(413, "invalid_request", why))
        except web.HTTPClientError as error:
            return _respond(
                error_response(error.status, "invalid_request", f"{request.method} {request.path}: {error.text}")
            )
        except RollstreamError as error:
            return _respond(_refusal_of(error))

    def _authorize(self, request: web.Request) -> None:
        """Raise HttpError unless the request has the key or, if there is no key, is local and not from a web page."""
        if self._key:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
                raise HttpError(401, "invalid_api_key", "this gateway needs its key, as the bearer token")
        elif "Origin" in request.headers or not is_loopback(_host_of(request)):
            # Loopback alone does not keep out a web page in a browser on this machine.
            raise HttpError(403, "forbidden", "without a key, only programs on this machine may use this gateway")

    async def _health(self, request: web.Request) -> web.Response:
        try:
            counts = await asyncio.wait_for(self._samples.sessions.counts(), 5)
        except TimeoutError:
            raise HttpError(503, "unavailable", "Redis does not answer") from None
        return _respond(HttpAnswer(200, {"status": "ok", "samples": counts}))

    async def _models(self, request: web.Request) -> web.Response:
        return _respond(HttpAnswer(200, openai_chat.model_list(self._model)))

    async def _open(self, request: web.Request) -> web.Response:
        open_request = parse_body(await request.read(), OpenRequest)
        sample_id, opened = await self._samples.open(open_request, request.headers.get("Idempotency-Key"))
        root = (self._config.gateway and self._config.gateway.url) or f"http://{request.host}"
        url, task = f"{root.rstrip('/')}/samples/{sample_id}", opened.task
        body = {
            "id": sample_id,
            "base_url": f"{url}/v1",
            "reward_url": f"{url}/reward",
            "model": self._model,
            "batch_id": opened.batch,
            "sample": opened.sample,
            "task": {
                "id": task.id,
                "messages": openai_chat.with_image_urls(task.messages),
                "reference": task.reference,
                "data": task.data,
                "tools": task.tools,
            },
        }
        return _respond(HttpAnswer(200, body))

    async def _finish(self, request: web.Request) -> web.Response:
        repeated = await self._samples.finish(request.match_info["id"], parse_body(await request.read(), AgentVerdict))
        return _respond(HttpAnswer(200, {"repeated": repeated}))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        headers, body = request.headers, await request.read()
        sample_id = request.match_info.get("id") or headers.get("Rollstream-Sample", "")
        if not sample_id.isascii() or not sample_id.isalnum():
            raise InputError(
                "POST /samples first; then use its base_url, or send its id as the header Rollstream-Sample"
            )
        chat = await openai_chat.read_request(body)
        # The official clients count their retries here. A retry must get the recorded reply, not a second one.
        repeat = headers.get("X-Stainless-Retry-Count", "0") != "0"
        answering = asyncio.create_task(self._samples.call(sample_id, body, headers.get("Idempotency-Key"), repeat))
        try:
            return await _stream(request, chat, answering) if chat.stream else _respond(await answering)
        finally:
            await cancel(answering)


async def _stream(request: web.Request, chat: ChatRequest, answering: asyncio.Task[HttpAnswer]) -> web.StreamResponse:
    """Send an answer as server-sent events.

    The headers are delayed by up to `KEEP_ALIVE` seconds, so that most errors get their own status. After that,
    comments keep the connection open until the answer is ready.
    """
    if (await asyncio.wait([answering], timeout=KEEP_ALIVE))[0] and answering.result().status != 200:
        return _respond(answering.result())
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)
    while not answering.done():
        await response.write(b": waiting\n\n")
        await asyncio.wait([answering], timeout=KEEP_ALIVE)
    try:
        answer = answering.result()
    except RollstreamError as error:
        answer = _refusal_of(error)
    events = openai_chat.events(chat, answer.body) if answer.status == 200 else [openai_chat.event(answer.body)]
    await response.write_eof(b"".join(events))
    return response


def _host_of(request: web.Request) -> str:
    try:
        return request.url.host or ""
    except ValueError:
        return ""


def _refusal_of(error: RollstreamError) -> HttpAnswer:
    if isinstance(error, HttpError):
        return error_response(error.status, error.code, str(error))
    if isinstance(error, SampleGoneError):
        status, message = _SAMPLE_GONE_ERRORS[error.ending]
        return error_response(status, f"sample_{error.ending}", message)
    if isinstance(error, InputError):
        return error_response(400, "invalid_request", str(error))
    return error_response(503, "unavailable", str(error))


def _respond(answer: HttpAnswer) -> web.Response:
    # By default OpenAI's clients retry 409 and 502 too, and would get the same answer.
    headers = {"Retry-After": "1"} if answer.status == 503 else {"X-Should-Retry": "false"}
    body = msgspec.json.encode(answer.body, enc_hook=as_json)
    return web.Response(status=answer.status, body=body, content_type="application/json", headers=headers)
