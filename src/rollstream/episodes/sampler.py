"""Makes one sample's model calls, through its journal and within the settings and the deadline of its attempt."""

import asyncio
import hashlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rollstream.config.root import POLICY
from rollstream.engines.chunks import CHUNK_SECONDS, STREAM_SECONDS, PartialReply
from rollstream.engines.client import Affinity, EngineClient
from rollstream.engines.codec import decode_scores, encode
from rollstream.engines.models import ModelCaller, fit_request
from rollstream.engines.protocol import Completion, Request
from rollstream.episodes.journal.entries import Cancelled, Chunk, Returned
from rollstream.episodes.journal.journal import CURRENT_SCOPE, Journal, Scope
from rollstream.episodes.recorder import OnTokens
from rollstream.errors import PermanentError
from rollstream.rendering.conversation import Conversation, Prompt
from rollstream.rendering.renderer import Renderer
from rollstream.store.episodes.agent_sessions import AgentSessions
from rollstream.util.aio import cancel
from rollstream.util.seeds import derive
from rollstream.wire import Floats, Ids, Sampling
from rollstream.wire.leases import Lease
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens

_CHUNK_TOKENS = 8
"""The fewest tokens in a chunk. vLLM's outputs have as many, and each costs its front end some CPU time."""
_STREAM_TOKENS = 2
"""The same for a reply that is streamed."""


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
    last_digest: tuple[Ids, tuple[Media, ...], tuple[object, ...], bytes] | None = None
    """The prompt, media, settings and digest of the latest turn, which a task's samples share for their first."""


class _PromptHash:
    """Digests a sample's prompts. One that extends the last takes hashing only for its new tokens."""

    def __init__(self) -> None:
        self._prompt, self._hash = b"", hashlib.blake2b()

    def digest(self, tokens: Ids) -> bytes:
        prompt = tokens.astype("<i4", copy=False).tobytes()
        if not prompt.startswith(self._prompt):
            self._prompt, self._hash = b"", hashlib.blake2b()
        self._hash.update(prompt[len(self._prompt) :])
        self._prompt = prompt
        return self._hash.digest()


class Sampler(ModelCaller):
    """One sample's `PolicySampler`, and the caller behind its `ctx.models`.

    A call's seed follows from the sample's seed and the call's key, so it does not depend on the order of chats that
    run at once. The sample's first turn has the sample's own seed.
    """

    __slots__ = ("_first_key", "_prompts", "attempt", "journal", "renderer", "root", "seed", "started")

    def __init__(self, attempt: AttemptContext, seed: int, journal: Journal) -> None:
        self.attempt, self.seed, self.journal = attempt, seed, journal
        self.renderer: Renderer = attempt.models[POLICY].renderer
        self.root = Scope(journal)
        self.started = False
        """Whether the sample has had its first turn."""
        self._first_key = b""
        """The key of the turn that has the sample's seed. An outside agent's call is made again after an outage."""
        self._prompts: _PromptHash | None = None

    def scope(self) -> Scope:
        """Return the scope of the running code. That is the workflow's own on a thread that has none."""
        current = CURRENT_SCOPE.get()
        return current if current and current.journal is self.journal else self.root

    def first_prompt(self, conversation: Conversation) -> Prompt:
        """Render and encode a first prompt. The last one is cached, since a task's samples mostly share it."""
        attempt = self.attempt
        if not attempt.first_prompt or attempt.first_prompt[0] != conversation:
            attempt.first_prompt = conversation, self.renderer.prompt(conversation)
        return attempt.first_prompt[1]

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        attempt, journal = self.attempt, self.journal
        client, scope = attempt.models[POLICY], self.scope()
        if scope.is_step:
            raise PermanentError(
                "a recorded step cannot generate in a chat, since a rerun that skips the step would lack those turns: "
                'generate outside the step, or use ctx.models["policy"] for a reply that is not trained on'
            )
        fit_request(client, request)
        prompt, media, last = request.prompt, request.media, attempt.last_digest
        settings = scope.key, "turn", request.sampling, request.stop_ids, request.constraint, request.input_start
        if not last or last[0] is not prompt or last[1:3] != (media, settings):
            self._prompts = self._prompts or _PromptHash()
            digest = _digest(client, self._prompts.digest(prompt), media, settings)
            last = attempt.last_digest = prompt, media, settings, digest
        key = scope.next_key(last[3])
        if not self.started and not (journal.loaded and journal.has_seed(self.seed)):
            self._first_key = key
        request.seed = self.seed if key == self._first_key else derive(self.seed, key.hex())
        self.started = True
        return await self._reply(client, request, scope, key, attempt.affinity, journal.versions, on_tokens)

    async def generate(self, client: EngineClient, request: Request, *, seeded: bool) -> Completion:
        scope, seed = self.scope(), str(request.seed) if seeded else None
        settings = scope.key, "reply", request.sampling, request.stop_ids, seed
        key = scope.next_key(_digest(client, request.prompt, request.media, settings))
        if not seeded:
            request.seed = derive(self.seed, key.hex())
        return await self._reply(client, request, scope, key, Affinity(), set())

    async def score(
        self, client: EngineClient, tokens: Ids, top_logprobs: int, media: tuple[Media, ...]
    ) -> Floats | Scores:
        journal, scope = self.journal, self.scope()
        key = scope.next_key(_digest(client, tokens, media, (scope.key, "score", top_logprobs)))
        if (record := journal.claim(key)) and record.value is not None:
            return decode_scores(record.value)
        await journal.finish_replay()
        scores = await client.score(tokens, Affinity(), journal.clock, top_logprobs, media)
        journal.add(Returned(key, scope.key, encode(scores)))
        return scores

    async def _reply(
        self,
        client: EngineClient,
        request: Request,
        scope: Scope,
        key: bytes,
        affinity: Affinity,
        versions: set[int],
        on_tokens: OnTokens | None = None,
    ) -> Completion:
        """Return a reply: what the journal has of it, and the rest from an engine. Its versions go into `versions`."""
        journal = self.journal
        chunks: Sequence[Tokens] = ()
        if journal.entries and (record := journal.claim(key)):
            if record.cancelled:
                await journal.await_cancellation(record.cancelled)
                await journal.finish_replay()
            if chunks := record.chunks:
                request.seed = record.seed
                versions.update(version for chunk in chunks for _, _, version in chunk.spans)
                if chunks[-1].finish_reason:
                    return Tokens.join(chunks)
        elif journal.loaded:
            await journal.finish_replay()
        request.chunk_tokens, request.chunk_seconds = _CHUNK_TOKENS, CHUNK_SECONDS
        on_chunk: Callable[[Tokens], None] = partial(_add_chunk, journal, key, scope.key, request.seed, versions)
        relay = on_tokens and _Relay(journal, chunks, on_chunk, on_tokens)
        if relay:
            request.chunk_tokens, request.chunk_seconds, on_chunk = _STREAM_TOKENS, STREAM_SECONDS, relay.add
        reply = PartialReply(request, chunks, on_chunk)
        replayed, began = reply.length, time.monotonic()
        try:
            completing = client.complete(reply, affinity, journal.clock)
            completion = await (relay.during(completing) if relay else completing)
        except asyncio.CancelledError:
            if scope is self.root or scope.is_step:  # An outside agent's call is cancelled only by its runner.
                journal.add(Cancelled(key, scope.key, time.monotonic() - began))
            raise
        journal.resumed += reply.resumed - replayed
        return completion


class _Relay:
    """Passes a reply's chunks on once its journal is durable, since only those are sure to be in the finished reply."""

    def __init__(
        self, journal: Journal, chunks: Sequence[Tokens], record: Callable[[Tokens], None], on_tokens: OnTokens
    ) -> None:
        """`chunks` are those that the journal has already, and `record` adds another to it."""
        self._journal, self._record, self._on_tokens = journal, record, on_tokens
        self._unsent = [chunk.ids for chunk in chunks]
        self._changed, self._ended = asyncio.Event(), False

    def add(self, chunk: Tokens) -> None:
        self._record(chunk)
        if not chunk.finish_reason:
            self._unsent.append(chunk.ids)
            self._changed.set()

    async def during(self, completing: Awaitable[Completion]) -> Completion:
        """Pass chunks on until the reply is complete. Those that are unsent by then are only in the reply."""
        sending = asyncio.create_task(self._send())
        try:
            completion = await completing
            self._ended = True
            self._changed.set()
            await sending
            return completion
        finally:
            await cancel(sending)

    async def _send(self) -> None:
        while not self._ended:
            self._changed.clear()
            if taken := self._unsent:
                self._unsent = []
                await self._journal.flush()
                await self._on_tokens(np.concatenate(taken))
            await self._changed.wait()


def _digest(client: EngineClient, tokens: Ids | bytes, media: tuple[Media, ...], settings: tuple[object, ...]) -> bytes:
    """Return the digest of a model call, given its tokens or a digest of them.

    `settings` are its scope's key, and all else that decides the answer.
    """
    # Images of one size have the same placeholders, so the tokens alone do not tell them apart.
    images = media and ([one.digest for one in media], client.settings.processor_kwargs)
    call = client.name, client.settings.routed_experts, settings, tokens, images
    return hashlib.blake2b(encode(call), digest_size=16).digest()


def _add_chunk(journal: Journal, key: bytes, scope: bytes, seed: int, versions: set[int], chunk: Tokens) -> None:
    journal.add(Chunk(key, scope, seed, chunk))
    for _, _, version in chunk.spans:
        versions.add(version)
