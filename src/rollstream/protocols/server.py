"""The aiohttp application that serves `ROUTES`, with its key check and its errors in each API's own form."""

import hmac
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from aiohttp import web

from rollstream.errors import InputError, RollstreamError
from rollstream.protocols.calls import Answerer, Api, HttpError, ModelCall, ModelReply, OnDelta, Refusal
from rollstream.protocols.routes import MODELS, ROUTES, api_of, model_list
from rollstream.protocols.serving import HttpResponse, error_response, json_response, respond
from rollstream.wire.limits import MAX_TASK_BYTES

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
AnswererFor = Callable[[web.Request, bytes], Answerer]
"""Returns the function that answers a request's call, given the request and its body. It may raise `HttpError`."""

MAX_BODY_BYTES = 2 * MAX_TASK_BYTES
"""The limit of a request. It has room for the largest task, whose images grow by a third in base 64."""


def application(authorize: Callable[[web.Request], None]) -> web.Application:
    """Return an application with no routes yet. `authorize` raises `HttpError` for a request that is not served."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            authorize(request)
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            why = f"a request may take {MAX_BODY_BYTES:,} bytes, with all its images in base 64: send smaller ones"
            refusal = Refusal(413, "invalid_request", why)
        except web.HTTPClientError as error:
            refusal = Refusal(error.status, "invalid_request", f"{request.method} {request.path}: {error.text}")
        except RollstreamError as error:
            refusal = _refusal_of(error)
        api = api_of(request.path, "anthropic-version" in request.headers)
        return await send(request, error_response(api, refusal))

    return web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)


def api_routes(prefix: str, model: str, answerer_for: AnswererFor) -> list[web.RouteDef]:
    """Return the routes of every API and of the list of models, under a prefix such as `""` or `/samples/{id}`."""

    def handler_of(api: Api) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            body = await request.read()
            return await send(request, await respond(api, body, _refusing(answerer_for(request, body))))

        return handle

    async def models(request: web.Request) -> web.StreamResponse:
        return await send(request, json_response(model_list(model)))

    posts = [web.post(prefix + path, handler_of(api)) for path, api in ROUTES.items()]
    return [web.get(prefix + MODELS, models), *posts]


def require_key(request: web.Request, key: str) -> None:
    """Raise HttpError unless the request has the key, in OpenAI's header or in Anthropic's."""
    for header, expected in ("Authorization", f"Bearer {key}"), ("x-api-key", key):
        if hmac.compare_digest(request.headers.get(header, "").encode(errors="replace"), expected.encode()):
            return
    raise HttpError(401, "invalid_api_key", "this server needs its key, as the bearer token or in `x-api-key`")


def is_retry(request: web.Request) -> bool:
    """Return whether an official client is sending a request again. It must get the recorded reply, not a second."""
    return request.headers.get("X-Stainless-Retry-Count", "0") != "0"


async def send(request: web.Request, response: HttpResponse) -> web.StreamResponse:
    if not response.events:
        return web.Response(status=response.status, body=response.body, headers=response.headers)
    stream = web.StreamResponse(headers=response.headers)
    async with aclosing(response.events) as events:
        first = await anext(events)
        await stream.prepare(request)
        await stream.write(first)
        async for data in events:
            await stream.write(data)
    await stream.write_eof()
    return stream


def _refusing(answer: Answerer) -> Answerer:
    """Return an answerer that gives its errors as refusals, which a stream can still send after its headers."""

    async def refusing(call: ModelCall, on_delta: OnDelta | None) -> ModelReply | Refusal:
        try:
            return await answer(call, on_delta)
        except RollstreamError as error:
            return _refusal_of(error)

    return refusing


def _refusal_of(error: RollstreamError) -> Refusal:
    if isinstance(error, HttpError):
        return Refusal(error.status, error.code, str(error))
    if isinstance(error, InputError):
        return Refusal(400, "invalid_request", str(error))
    return Refusal(503, "unavailable", str(error))
