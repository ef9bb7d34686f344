"""The gateway's HTTP routes, and its access check."""

import asyncio
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.gateway.samples import CallIdentity, OpenRequest, Samples, parse_body
from rollstream.protocols.calls import Answerer, HttpError, ModelCall, ModelReply, OnDelta, Refusal
from rollstream.protocols.openai_chat import with_image_urls
from rollstream.protocols.server import api_routes, application, is_retry, require_key, send
from rollstream.protocols.serving import json_response
from rollstream.store.episodes.agent_sessions import AgentVerdict, SampleGoneError

_SAMPLE_GONE_ERRORS = {
    "unknown": (404, "there is no such sample"),
    "finished": (409, "this sample has been finished"),
    "expired": (410, "this sample has expired: it was not rewarded within scheduler.timeout, or its attempt failed"),
    "cancelled": (410, "this sample's task has been cancelled, has become too stale, or has died"),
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
        app, sample = application(self._authorize), "/samples/{id:[0-9a-f]+}"
        app.add_routes(
            [
                web.get("/health", self._health),
                web.post("/samples", self._open),
                web.post(f"{sample}/reward", self._finish),
                *api_routes("", self._model, self._answerer),
                *api_routes(sample, self._model, self._answerer),
            ]
        )
        return app

    def _authorize(self, request: web.Request) -> None:
        """Raise HttpError unless the request has the key or, if there is no key, is local and not from a web page."""
        if request.path == "/health":
            return
        if self._key:
            require_key(request, self._key)
        elif "Origin" in request.headers or not is_loopback(_host_of(request)):
            # Loopback alone does not keep out a web page in a browser on this machine.
            raise HttpError(403, "forbidden", "without a key, only programs on this machine may use this gateway")

    async def _health(self, request: web.Request) -> web.StreamResponse:
        try:
            counts = await asyncio.wait_for(self._samples.sessions.counts(), 5)
        except TimeoutError:
            raise HttpError(503, "unavailable", "Redis does not answer") from None
        return await send(request, json_response({"status": "ok", "samples": counts}))

    async def _open(self, request: web.Request) -> web.StreamResponse:
        open_request = parse_body(await request.read(), OpenRequest)
        with _gone_as_http_error():
            sample_id, opened = await self._samples.open(open_request, request.headers.get("Idempotency-Key"))
        root = (self._config.gateway and self._config.gateway.url) or f"http://{request.host}"
        url, task = f"{root.rstrip('/')}/samples/{sample_id}", opened.task
        body = {
            "id": sample_id,
            "base_url": f"{url}/v1",
            "anthropic_base_url": url,
            "reward_url": f"{url}/reward",
            "model": self._model,
            "batch_id": opened.batch,
            "sample": opened.sample,
            "task": {
                "id": task.id,
                "messages": with_image_urls(task.messages),
                "reference": task.reference,
                "data": task.data,
                "tools": task.tools,
            },
        }
        return await send(request, json_response(body))

    async def _finish(self, request: web.Request) -> web.StreamResponse:
        verdict = parse_body(await request.read(), AgentVerdict)
        with _gone_as_http_error():
            repeated = await self._samples.finish(request.match_info["id"], verdict)
        return await send(request, json_response({"repeated": repeated}))

    def _answerer(self, request: web.Request, body: bytes) -> Answerer:
        sample_id = request.match_info.get("id") or request.headers.get("Rollstream-Sample", "")
        if not sample_id.isascii() or not sample_id.isalnum():
            raise InputError(
                "POST /samples first; then use its base_url, or send its id as the header Rollstream-Sample"
            )
        identity = CallIdentity(request.headers.get("Idempotency-Key"), body, is_retry(request))

        async def answer(call: ModelCall, on_delta: OnDelta | None) -> ModelReply | Refusal:
            with _gone_as_http_error():
                return await self._samples.call(sample_id, call, on_delta, identity)

        return answer


@contextmanager
def _gone_as_http_error() -> Iterator[None]:
    try:
        yield
    except SampleGoneError as error:
        status, message = _SAMPLE_GONE_ERRORS[error.ending]
        raise HttpError(status, f"sample_{error.ending}", message) from None


def _host_of(request: web.Request) -> str:
    try:
        return request.url.host or ""
    except ValueError:
        return ""
