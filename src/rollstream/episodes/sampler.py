"""Samples the policy for one episode, within the settings and the deadline of its attempt."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollstream.config.root import POLICY
from rollstream.engines.client import Affinity, EngineClient
from rollstream.engines.models import fitted
from rollstream.engines.protocol import Completion
from rollstream.episodes.seeds import derive
from rollstream.rendering import tool_calls
from rollstream.rendering.tokenizer import Tokenizer, Tools
from rollstream.store.episodes.agent_sessions import AgentSessions
from rollstream.wire import Ids, Message, Sampling
from rollstream.wire.leases import Lease


class Deadline:
    """This one never comes. A runner's samples have real ones."""

    def time_left(self) -> float:
        return math.inf

    def suspend(self) -> None:
        """Let no time run out until `restart`."""

    def restart(self) -> None:
        """Allow the whole time again, from now."""


@dataclass
class AttemptContext:
    """What the samples of one attempt share."""

    models: Mapping[str, EngineClient]
    sampling: Sampling
    tools: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    lease: Lease | None = None
    sessions: AgentSessions | None = None
    """Like `lease`, only on a runner."""
    affinity: Affinity = field(default_factory=Affinity)
    opening: tuple[object, Ids] | None = None


class Sampler:
    """The model that is being trained, as one sample sees it."""

    __slots__ = ("attempt", "calls", "seed", "tokenizer")

    def __init__(self, attempt: AttemptContext, seed: int) -> None:
        self.attempt, self.seed, self.calls = attempt, seed, 0
        self.tokenizer: Tokenizer = attempt.models[POLICY].tokenizer

    def first_prompt_ids(self, messages: list[Message], tools: Tools, prefill: str) -> Ids:
        """The samples of a task mostly open with the same messages, which are then tokenized once."""
        attempt = self.attempt
        if not attempt.opening or attempt.opening[0] != (messages, tools, prefill):
            ids = self.tokenizer.encode(tool_calls.render(self.tokenizer, messages, tools) + prefill)
            attempt.opening = (list(messages), tools, prefill), ids
        return attempt.opening[1]

    async def sample(self, prompt: Ids, sampling: Sampling) -> Completion:
        pool = self.attempt.models[POLICY]
        request = fitted(pool, prompt, sampling, derive(self.seed, self.calls) if self.calls else self.seed)
        self.calls += 1
        return await pool.generate(request, self.attempt.affinity)
