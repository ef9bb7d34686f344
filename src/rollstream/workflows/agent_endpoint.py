"""The private HTTP endpoint at which one run of a command-line agent reaches its sample's model."""

import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from rollstream.config.root import POLICY
from rollstream.errors import describe
from rollstream.protocols.calls import Answerer, ModelCall, ModelReply, OnDelta, Refusal
from rollstream.protocols.server import api_routes, application, is_retry, require_key
from rollstream.workflows.agent_model import AgentModel


class AgentEndpoint:
    """Serves every API on loopback, and keeps the refusals, which the agent may not report."""

    def __init__(self, model: AgentModel) -> None:
        self._model = model
        self.refused_calls = 0
        self.last_refusal = ""
        self._replies: dict[bytes, ModelReply | Refusal] = {}
        """The answer to the latest call with each digest, for a client that gave up on it just as it was sent."""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[dict[str, str]]:
        """Listen on a free port, and yield the environment variables that point the official clients at it."""
        key = f"sk-{secrets.token_hex(24)}"
        app = application(partial(require_key, key=key))
        app.add_routes(api_routes("", POLICY, self._answerer_for))
        app.on_response_prepare.append(self._note_refusal)
        # A call whose agent hangs up is cancelled, so that no turn is trained on that the agent never had.
        server = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await server.setup()
        try:
            await web.TCPSite(server, "127.0.0.1", 0).start()
            origin = f"http://127.0.0.1:{server.addresses[0][1]}"
            yield {
                "OPENAI_BASE_URL": f"{origin}/v1",
                "OPENAI_API_BASE": f"{origin}/v1",
                "OPENAI_API_KEY": key,
                "ANTHROPIC_BASE_URL": origin,
                "ANTHROPIC_API_KEY": key,
            }
        finally:
            await server.cleanup()

    def _answerer_for(self, request: web.Request, body: bytes) -> Answerer:
        digest = hashlib.blake2b(request.raw_path.encode(errors="replace") + body, digest_size=16).digest()

        async def answer(call: ModelCall, on_delta: OnDelta | None) -> ModelReply | Refusal:
            if not is_retry(request):
                self._replies.pop(digest, None)
            elif digest in self._replies:
                return self._replies[digest]
            try:
                reply = self._replies[digest] = await self._model.answer(call, on_delta)
            except Exception as error:
                return Refusal(500, "unavailable", describe(error))
            return reply

        return answer

    async def _note_refusal(self, request: web.Request, response: web.StreamResponse) -> None:
        if request.method == "POST" and response.status >= 400 and isinstance(response, web.Response):
            self.refused_calls += 1
            body = response.body.decode(errors="replace") if isinstance(response.body, bytes) else ""
            self.last_refusal = f"{request.path:.100} with {response.status} {body:.600}"
