"""Samples the policy for one episode, within the settings and the deadline of its attempt."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollstream.config.root import POLICY
from rollstream.engines.client import Affinity, EngineClient
from rollstream.engines.models import fit_request
from rollstream.engines.protocol import Completion, Constraint
from rollstream.episodes.seeds import derive
from rollstream.rendering.conversation import Conversation, Prompt
from rollstream.rendering.renderer import Renderer
from rollstream.store.episodes.agent_sessions import AgentSessions
from rollstream.wire import Ids, Sampling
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
    task_tools: Sequence[dict[str, Any]] = ()
    """The schemas of the task's own tools."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The task's variables for the chat template."""
    affinity: Affinity = field(default_factory=Affinity)
    unopened: set[int] = field(default_factory=set)
    """The samples that are on offer to outside agents, and that none has opened."""
    first_prompt: tuple[Conversation, Prompt] | None = None
    """The cache of `Sampler.first_prompt`: its last argument and result."""


class Sampler:
    """The `PolicySampler` of one sample, which derives a seed for each call from the sample's own."""

    __slots__ = ("attempt", "calls", "renderer", "seed")

    def __init__(self, attempt: AttemptContext, seed: int) -> None:
        self.attempt, self.seed, self.calls = attempt, seed, 0
        self.renderer: Renderer = attempt.models[POLICY].renderer

    def first_prompt(self, conversation: Conversation) -> Prompt:
        """Render and encode a first prompt. The last one is cached, since a task's samples mostly share it."""
        attempt = self.attempt
        if not attempt.first_prompt or attempt.first_prompt[0] != conversation:
            attempt.first_prompt = conversation, self.renderer.prompt(conversation)
        return attempt.first_prompt[1]

    async def sample(
        self, prompt: Ids, sampling: Sampling, stop_ids: tuple[int, ...], constraint: Constraint | None
    ) -> Completion:
        client = self.attempt.models[POLICY]
        request = fit_request(client, prompt, sampling, derive(self.seed, self.calls) if self.calls else self.seed)
        request.stop_ids, request.constraint = stop_ids, constraint
        self.calls += 1
        return await client.generate(request, self.attempt.affinity)
