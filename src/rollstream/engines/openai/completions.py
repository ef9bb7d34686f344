"""Requests to a server's `/completions`, whole or streamed, and the checks that make their answers token-exact."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np

from rollstream.engines.chunks import ChunkTimer
from rollstream.engines.common import NO_LOGPROB, reply_fault
from rollstream.engines.openai.server import Server, ServerRefusedError
from rollstream.engines.openai.weights import ServerWeights
from rollstream.engines.protocol import OnChunk, Request
from rollstream.engines.vllm.sampling import vllm_constraint, vllm_settings
from rollstream.engines.vllm.scores import Position, Predictions, likeliest
from rollstream.errors import InputError, RollstreamError, UnavailableError
from rollstream.wire import Ids
from rollstream.wire.experience import TOP_IDS, TOP_LOGPROBS
from rollstream.wire.tokens import Tokens

_MAX_STOP_STRINGS = 4
"""The limit of OpenAI's API and of `vllm serve`. The caller cuts each reply at its first stop string, sent or not."""


class Completions:
    """The completions of one model on one server."""

    def __init__(self, server: Server, weights: ServerWeights, model: str) -> None:
        self._server, self._weights, self._model = server, weights, model

    async def post(self, prompt: Ids, **settings: Any) -> dict[str, Any]:
        """Send a request, and return the first choice of the response."""
        return self._choice(await self._server.api("/completions", self._body(prompt, settings)))

    async def predict(self, prompt: Ids, settings: dict[str, Any]) -> Predictions:
        """Send one of the requests of `score_by`."""
        # If the penalty were omitted, the server would take it from the model's generation_config.json.
        choice = await self.post(prompt, return_tokens_as_token_ids=True, repetition_penalty=1, **settings)
        given = choice["prompt_logprobs"][1:] if "prompt_logprobs" in settings else []
        positions = [{int(token): entry["logprob"] for token, entry in position.items()} for position in given]
        return Predictions(positions, _position(choice["logprobs"]["top_logprobs"][0]))

    async def whole(self, request: Request) -> Tokens:
        """Request a reply, and raise unless the response has the exact token ids and a logprob for each."""
        choice = await self.post(request.prompt, **_settings(request))
        return self._checked(request, self._tokens(request, [choice]), whole=True)

    async def streamed(self, request: Request, on_chunk: OnChunk) -> Tokens:
        """Request a reply as `whole` does, and pass on its start in chunks."""
        chunks: list[Tokens] = []
        choices: list[dict[str, Any]] = []
        timer, unsent = ChunkTimer(request), 0
        async with aclosing(self._choices(request)) as stream:
            async for choice in stream:
                # A server may send the reason apart from the last tokens, so a chunk waits for the token after it.
                if choice.get("token_ids") and timer.take(unsent):
                    if not chunks:
                        await self._weights.confirm()
                    chunks.append(self._checked(request, self._tokens(request, choices), whole=False))
                    choices, unsent = [], 0
                    if sum(map(len, chunks)) >= request.sampling.max_tokens:
                        raise InputError(f"{self._server.url} streams more tokens than max_tokens")
                    on_chunk(chunks[-1])
                choices.append(choice)
                unsent += len(choice.get("token_ids") or ())
        if not choices or not choices[-1].get("finish_reason"):
            raise UnavailableError(f"{self._server.url} ended its stream before the reply")
        return self._checked(request, Tokens.join([*chunks, self._tokens(request, choices)]), whole=True)

    async def _choices(self, request: Request) -> AsyncGenerator[dict[str, Any], None]:
        body = self._body(request.prompt, _settings(request) | {"stream": True})
        async with aclosing(self._server.events("/completions", body)) as events:
            async for event in events:
                # An event with an empty list of choices only reports the usage.
                if not isinstance(event, dict) or event.get("choices") != []:
                    yield self._choice(event)

    def _body(self, prompt: Ids, settings: dict[str, Any]) -> dict[str, Any]:
        return {"model": self._model, "prompt": prompt.tolist()} | settings

    def _choice(self, response: Any) -> dict[str, Any]:
        try:
            return dict(response["choices"][0])
        except (LookupError, TypeError, ValueError):
            raise ServerRefusedError(f"{self._server.url} does not answer with a completion") from None

    def _tokens(self, request: Request, choices: list[dict[str, Any]]) -> Tokens:
        """Return the tokens of consecutive choices."""
        url, ids = self._server.url, [token for choice in choices for token in choice.get("token_ids") or ()]
        if not ids:
            raise InputError(
                f"{url} returns no token ids, and text encoded again is not what the model sampled: "
                "use a server that honours `return_token_ids`, such as `vllm serve`"
            )
        if choices[0].get("prompt_token_ids") is not None and choices[0]["prompt_token_ids"] != request.prompt.tolist():
            raise InputError(f"{url} changed the prompt's token ids")
        given = [choice.get("logprobs") or {} for choice in choices]
        logprobs = [logprob for each in given for logprob in each.get("token_logprobs") or ()]
        reason, spans = choices[-1].get("finish_reason") or "", [(0, len(ids), self._weights.version)]
        tokens = Tokens(np.array(ids, np.int32), np.array(logprobs, np.float32), reason, spans)
        if count := request.sampling.top_logprobs:
            try:
                top_ids, top = likeliest([_position(top) for each in given for top in each["top_logprobs"]], count)
            except (LookupError, TypeError, ValueError, AttributeError):
                raise InputError(
                    f"{url} does not give the ids of each token's {count} likeliest alternatives"
                ) from None
            tokens.arrays = {TOP_IDS: top_ids, TOP_LOGPROBS: np.where(top > NO_LOGPROB, top, -np.inf)}
        return tokens

    def _checked(self, request: Request, tokens: Tokens, *, whole: bool) -> Tokens:
        if whole and tokens.finish_reason not in ("stop", "length"):
            raise RollstreamError(f"{self._server.url} ended the request with {tokens.finish_reason or None!r}")
        if fault := reply_fault(request, tokens, whole=whole):
            raise InputError(f"{self._server.url} returned {fault}")
        return tokens


def _position(top_logprobs: dict[str, float]) -> Position:
    """Read the logprobs of a place by token id. Raises ValueError for a token that is given as its text."""
    return {int(key.partition("token_id:")[2]): float(logprob) for key, logprob in top_logprobs.items()}


def _settings(request: Request) -> dict[str, Any]:
    settings = vllm_settings(request)
    settings["return_token_ids"] = True
    if request.sampling.top_logprobs:
        settings["return_tokens_as_token_ids"] = True
    if request.sampling.stop:
        settings["stop"] = settings["stop"][:_MAX_STOP_STRINGS]
    if request.constraint:
        settings["structured_outputs"] = vllm_constraint(request.constraint)
    return settings
