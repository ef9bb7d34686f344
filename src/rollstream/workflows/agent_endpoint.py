"""The private HTTP endpoint at which one run of a command-line agent reaches its sample's model."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web

from rollstream.config.root import POLICY
from rollstream.engines.protocol import Completion, Request
from rollstream.episodes.completions import complete
from rollstream.episodes.recorder import OnTokens, PolicySampler, Recorder
from rollstream.errors import ContextFullError, describe
from rollstream.protocols.calls import Answerer, ModelCall, ModelReply, OnDelta, Refusal
from rollstream.protocols.server import api_routes, application, is_retry, require_key
from rollstream.rendering.conversation import Conversation, Prompt
from rollstream.rendering.renderer import Renderer
from rollstream.wire import Sampling


class AgentEndpoint:
    """Serves every API on loopback, and keeps what the agent may not report: refusals, and the engine's failure.

    It is its own recorder's `PolicySampler`, since `complete` would turn some errors of the engine into refusals.
    """

    def __init__(self, policy: PolicySampler, sampling: Sampling, template_kwargs: Mapping[str, Any]) -> None:
        self._policy, self._sampling = policy, sampling
        self.recorder = Recorder(self, template_kwargs)
        self.failure: Exception | None = None
        self.failed = asyncio.Event()
        self.refused_calls = 0
        self.last_refusal = ""
        self._replies: dict[bytes, ModelReply | Refusal] = {}
        """The answer to the latest call with each digest, for a client that gave up on it just as it was sent."""

    @property
    def renderer(self) -> Renderer:
        return self._policy.renderer

    def first_prompt(self, conversation: Conversation) -> Prompt:
        return self._policy.first_prompt(conversation)

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        try:
            return await self._policy.sample(request, on_tokens)
        except Exception as error:
            if not isinstance(error, ContextFullError):
                self._fail(error)
            raise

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
                reply = self._replies[digest] = (await complete(call, self.recorder, self._sampling, on_delta))[0]
            except Exception as error:
                self._fail(error)
                return Refusal(500, "unavailable", describe(error))
            return reply

        return answer

    async def _note_refusal(self, request: web.Request, response: web.StreamResponse) -> None:
        if request.method == "POST" and response.status >= 400 and isinstance(response, web.Response):
            self.refused_calls += 1
            body = response.body.decode(errors="replace") if isinstance(response.body, bytes) else ""
            self.last_refusal = f"{request.path:.100} with {response.status} {body:.600}"

    def _fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.failed.set()
