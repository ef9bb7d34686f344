"""The official OpenAI clients, answered by the recorder in this process. No request leaves it."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import cached_property
from typing import Any

from rollstream.config.root import POLICY
from rollstream.errors import PermanentError
from rollstream.protocols.calls import Refusal
from rollstream.protocols.routes import MODELS, ROUTES, api_of, model_list
from rollstream.protocols.serving import error_response, json_response, respond
from rollstream.util.bridge import Bridge, running_loop
from rollstream.workflows.agent_model import AgentModel
from rollstream.workflows.agent_turns import AgentTurns

try:
    import openai
except ImportError:
    raise PermanentError("ctx.openai() needs the openai package: pip install 'rollstream[openai]'") from None

# Releases of the openai package are built on different HTTP libraries, so find the one that it uses.
_http: Any = sys.modules[openai.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0]]
# The sample's deadline is the only time limit, and a retry would sample a turn twice.
_OPTIONS: dict[str, Any] = {
    "base_url": "http://rollstream.invalid/v1",
    "api_key": "-",
    "max_retries": 0,
    "timeout": None,
}


class _EventBytes(_http.SyncByteStream, _http.AsyncByteStream):  # type: ignore[misc]
    """The body of a streamed response, which a client on any thread takes from the runner's event loop."""

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None], bridge: Bridge) -> None:
        self._first, self._rest, self._bridge = first, rest, bridge

    def __iter__(self) -> Iterator[bytes]:
        yield self._first
        yield from self._bridge.iterate(self._rest)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        data: bytes | None = self._first
        while data is not None:
            yield data
            data = await self._bridge.call(self._next())

    def close(self) -> None:
        # The garbage collector may close a blocking client's response on the event loop, which must not wait.
        if not running_loop() and not self._bridge.closed:
            self._bridge.run(self._close())

    async def aclose(self) -> None:
        if not self._bridge.closed:
            await self._bridge.call(self._close())

    async def _next(self) -> bytes | None:
        return await anext(self._rest, None)

    async def _close(self) -> None:
        if not self._rest.ag_running:  # type: ignore[attr-defined]
            await self._rest.aclose()


class Recording(AgentTurns):
    """The official OpenAI clients, answered inside the runner by the model that is being trained.

    `Context.openai` returns one. The clients serve chat completions and Responses, have no timeout and never retry.
    """

    def __init__(self, model: AgentModel, bridge: Bridge) -> None:
        self._model, self._bridge, self._metrics = model, bridge, {}

    @cached_property
    def client(self) -> openai.OpenAI:
        """The client for blocking code. It cannot be used on an event loop."""

        def handle(request: Any) -> Any:
            if running_loop():
                raise PermanentError("this client would block the event loop: use async_client")
            return self._bridge.call(self._respond(request))

        return openai.OpenAI(http_client=_http.Client(transport=_http.MockTransport(handle)), **_OPTIONS)

    @cached_property
    def async_client(self) -> openai.AsyncOpenAI:
        """The client for async code."""
        transport = _http.MockTransport(lambda request: self._bridge.call(self._respond(request)))
        return openai.AsyncOpenAI(http_client=_http.AsyncClient(transport=transport), **_OPTIONS)

    async def _respond(self, http: Any) -> Any:
        await asyncio.sleep(0)  # Yield, so that the deadline can cancel an agent that retries a refusal for ever.
        path = http.url.path
        if path == MODELS:
            response = json_response(model_list(POLICY))
        elif http.method == "POST" and path in ROUTES:
            response = await respond(ROUTES[path], http.content, self._model.answer)
        else:
            why = f"{http.method} {path} is not served, only POST to {', '.join(ROUTES)}"
            response = error_response(api_of(path), Refusal(404, "not_found", why))
        if not response.events:
            return _http.Response(response.status, headers=response.headers, content=response.body)
        stream = _EventBytes(await anext(response.events), response.events, self._bridge)
        return _http.Response(response.status, headers=response.headers, stream=stream)
