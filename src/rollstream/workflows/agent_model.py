"""The sample's model as an agent calls it, through `Context.openai` or `Context.run_agent`."""

import asyncio
from collections.abc import Mapping
from typing import Any

from rollstream.engines.protocol import Completion, Request
from rollstream.episodes.completions import complete
from rollstream.episodes.recorder import OnTokens, PolicySampler, Recorder
from rollstream.errors import ContextFullError
from rollstream.protocols.calls import ModelCall, ModelReply, OnDelta, Refusal
from rollstream.rendering.conversation import Conversation, Prompt
from rollstream.rendering.renderer import Renderer
from rollstream.wire import Sampling


class AgentModel:
    """Answers and records an agent's calls, and keeps the first failure, which the agent may well not report.

    It is its own recorder's `PolicySampler`, since `complete` turns some errors of the engine into refusals.
    """

    def __init__(self, policy: PolicySampler, sampling: Sampling, template_kwargs: Mapping[str, Any]) -> None:
        self._policy, self._sampling = policy, sampling
        self.recorder = Recorder(self, template_kwargs)
        self.failure: Exception | None = None
        self.failed = asyncio.Event()

    async def answer(self, call: ModelCall, on_delta: OnDelta | None) -> ModelReply | Refusal:
        try:
            return (await complete(call, self.recorder, self._sampling, on_delta))[0]
        except Exception as error:
            self._fail(error)
            raise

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

    def _fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.failed.set()
