"""Samples the policy for one episode, within the settings and the deadline of its attempt."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollstream.config.root import POLICY
from rollstream.engines.client import Affinity, EngineClient
from rollstream.engines.models import fit_request
from rollstream.engines.protocol import Completion
from rollstream.episodes.seeds import derive
from rollstream.rendering import tool_calls
from rollstream.rendering.tokenizer import Tokenizer, Tools
from rollstream.store.episodes.agent_sessions import AgentSessions
from rollstream.wire import Ids, Message, Sampling
from rollstream.wire.leases import Lease


class Deadline:
    """A deadline that never expires, for `rollstream debug`. A runner's `Sample` subclasses it with a real one."""

    def time_left(self) -> float:
        return math.inf

    def suspend(self) -> None:
        """Stop the clock until `restart`."""

    def restart(self) -> None:
        """Start the full timeout again from now."""


@dataclass
class AttemptContext:
    """The state that the samples of one attempt share."""

    models: Mapping[str, EngineClient]
    sampling: Sampling
    tools: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    lease: Lease | None = None
    sessions: AgentSessions | None = None
    """The store's agent sessions. Like `lease`, this is set only on a runner."""
    affinity: Affinity = field(default_factory=Affinity)
    first_prompt: tuple[object, Ids] | None = None
    """The cache of `Sampler.first_prompt_ids`: its last arguments and their ids."""


class Sampler:
    """The `PolicySampler` of one sample, which derives a seed for each call from the sample's own."""

    __slots__ = ("attempt", "calls", "seed", "tokenizer")

    def __init__(self, attempt: AttemptContext, seed: int) -> None:
        self.attempt, self.seed, self.calls = attempt, seed, 0
        self.tokenizer: Tokenizer = attempt.models[POLICY].tokenizer

    def first_prompt_ids(self, messages: list[Message], tools: Tools, prefill: str) -> Ids:
        """Render and encode a first prompt. The last one is cached, since a task's samples mostly share it."""
        attempt = self.attempt
        if not attempt.first_prompt or attempt.first_prompt[0] != (messages, tools, prefill):
            ids = self.tokenizer.encode(tool_calls.render(self.tokenizer, messages, tools) + prefill)
            attempt.first_prompt = (list(messages), tools, prefill), ids
        return attempt.first_prompt[1]

    async def sample(self, prompt: Ids, sampling: Sampling) -> Completion:
        client = self.attempt.models[POLICY]
        request = fit_request(client, prompt, sampling, derive(self.seed, self.calls) if self.calls else self.seed)
        self.calls += 1
        return await client.generate(request, self.attempt.affinity)
