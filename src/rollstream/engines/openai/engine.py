"""The engine that calls a server's OpenAI completions API, such as that of `vllm serve`.

The server must take and return token ids. Text alone is never enough, since encoding it again may give other ids.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.config.engine import EngineConfig
from rollstream.config.section import Section
from rollstream.engines.common import check_model, check_temperature, read_args
from rollstream.engines.openai.server import Server, ServerRefusedError
from rollstream.engines.openai.weights import ServerWeights
from rollstream.engines.protocol import Completion, EngineInfo, Request
from rollstream.errors import InputError, PermanentError, RollstreamError, UnavailableError, describe
from rollstream.wire import Floats, Ids, Sampling

log = logging.getLogger(__name__)

_PROBE = Request(np.array([11, 7, 5, 13], np.int32), Sampling(max_tokens=4, top_k=1, ignore_eos=True), 0)


class OpenAIArgs(Section):
    """The `engine.args` of the `openai` engine."""

    served_name: str | None = None
    """The server's name for the model, if it is not `engine.model`."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key, if the server wants one."""
    trust_remote_code: bool = False


class OpenAIEngine:
    """An `Engine` that forwards each request to the server at `engine.url`."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._args = config, read_args(OpenAIArgs, config)
        self._name = self._args.served_name or config.model
        self._running: set[asyncio.Future[None]] = set()
        self._fatal_error: str | None = None

    async def start(self) -> EngineInfo:
        await asyncio.to_thread(check_model, self._config)
        self._server = Server(self._config.url or "", self._args.api_key_env)
        self._weights = ServerWeights(self._server)
        max_length = self._max_length(await self._wait_for_server())
        await self._weights.open()
        try:
            probe = await self._complete(_PROBE)
        except ServerRefusedError as error:
            raise InputError(f"{error}. rollstream needs completions that take and return token ids") from None
        # The probe has top_k=1, so its logprobs are 0 if the server reports those of the distribution sampled from.
        self._has_processed_logprobs = bool(probe.logprobs.min() > -1e-4)
        return EngineInfo(max_length, self._config.model, self._args.trust_remote_code)

    async def _wait_for_server(self) -> Any:
        """Wait until the server answers, and return its list of models. `start_timeout` ends the wait.

        The server may still be loading its model, or loading it again.
        """
        pause = 0.1
        while True:
            try:
                return await self._server.api("/models")
            except (UnavailableError, ServerRefusedError) as error:
                if isinstance(error, ServerRefusedError) and error.status < 500:
                    raise InputError(str(error)) from None
                log.warning("waiting for the server: %s", error)
            await asyncio.sleep(pause := min(10, pause * 2))

    def _max_length(self, listing: Any) -> int:
        """Return the length limit, after checking the config against the server's list of models."""
        url, wanted = self._server.url, self._config.max_length
        try:
            models = {model["id"]: model.get("max_model_len") for model in listing["data"]}
        except (KeyError, TypeError):
            raise InputError(f"{url}/models is not a list of models") from None
        if self._name not in models:
            served = ", ".join(map(repr, list(models)[:10])) or "nothing"
            raise InputError(f"{url} serves {served}, not {self._name!r}: set engine.args.served_name")
        if not (length := wanted or models[self._name]):
            raise InputError(f"{url} does not say how many tokens its model takes: set engine.max_length")
        if length > (models[self._name] or length):
            raise InputError(f"engine.max_length is {wanted}, and {url} takes {models[self._name]} tokens")
        return int(length)

    async def generate(self, request: Request) -> Completion:
        sampling = request.sampling
        check_temperature(sampling)
        reshaped = sampling.temperature != 1 or sampling.top_k or sampling.top_p < 1
        if sampling.temperature and reshaped and not self._has_processed_logprobs:
            raise PermanentError(
                f"{self._server.url} gives logprobs from before temperature, top_k and top_p: "
                "start it with --logprobs-mode processed_logprobs, or sample at temperature 1 without the other two"
            )
        async with self._track_request():
            return await self._complete(request)

    async def _complete(self, request: Request) -> Completion:
        """Request a completion, and raise unless the response has the exact token ids and a logprob for each."""
        sampling = request.sampling
        choice = await self._post_completion(
            request.prompt,
            seed=request.seed,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or -1,
            ignore_eos=sampling.ignore_eos,
            logprobs=0,
            return_token_ids=True,
        )
        url, ids = self._server.url, choice.get("token_ids")
        if not ids:
            raise InputError(
                f"{url} returns no token ids, and text encoded again is not what the model sampled: "
                "use a server that honours `return_token_ids`, such as `vllm serve`"
            )
        if choice.get("prompt_token_ids") not in (None, request.prompt.tolist()):
            raise InputError(f"{url} changed the prompt's token ids")
        logprobs = np.array((choice.get("logprobs") or {}).get("token_logprobs") or [], np.float32)
        if len(logprobs) != len(ids) or not np.isfinite(logprobs).all():
            raise InputError(f"{url} does not return a logprob for each token")
        if (reason := choice.get("finish_reason")) not in ("stop", "length"):
            raise RollstreamError(f"{url} ended the request with {reason!r}")
        return Completion(np.array(ids, np.int32), logprobs, reason, [(0, len(ids), self._weights.version)])

    async def score(self, tokens: Ids) -> Floats:
        if len(tokens) == 1:
            return np.empty(0, np.float32)
        *given, last = tokens.tolist()
        # A prompt must be shorter than the model's length, so the last token is scored as a candidate next token.
        settings = {
            "prompt_logprobs": 0,
            "logprobs": 1,
            "logprob_token_ids": [last],
            "return_tokens_as_token_ids": True,
        }
        async with self._track_request():
            choice = await self._post_completion(tokens[:-1], max_tokens=1, temperature=0, **settings)
        try:
            pairs = zip(choice["prompt_logprobs"][1:], given[1:], strict=True)
            found = [position[str(token)]["logprob"] for position, token in pairs]
            return np.array([*found, choice["logprobs"]["top_logprobs"][0][f"token_id:{last}"]], np.float32)
        except (LookupError, TypeError, ValueError):
            raise PermanentError(f"{self._server.url} cannot score given tokens, as `vllm serve` can") from None

    async def _post_completion(self, prompt: Ids, **settings: Any) -> Any:
        """Send a request to `/completions`, and return the first choice of the response."""
        # If these were omitted, the server would take them from the model's generation_config.json.
        neutral = {"min_p": 0, "repetition_penalty": 1}
        reply = await self._server.api(
            "/completions", {"model": self._name, "prompt": prompt.tolist()} | neutral | settings
        )
        try:
            return dict(reply["choices"][0])
        except (LookupError, TypeError, ValueError):
            raise ServerRefusedError(f"{self._server.url} does not answer with a completion") from None

    @asynccontextmanager
    async def _track_request(self) -> AsyncIterator[None]:
        """Count a request as running, and tell its own failure from a failure of the server.

        A failure of the server marks this engine as dead, and so costs no sample an attempt.
        """
        self.check()
        self._running.add(ended := asyncio.get_running_loop().create_future())
        try:
            try:
                yield
            except (ServerRefusedError, UnavailableError) as error:
                if isinstance(error, ServerRefusedError) and error.status in (400, 413, 422):
                    raise PermanentError(str(error)) from None
                if not await self._is_up():
                    self._fatal_error = str(error)
                raise
            try:
                await self._weights.confirm()
            except UnavailableError as error:
                self._fatal_error = str(error)
                raise
        finally:
            self._running.remove(ended)
            ended.set_result(None)

    async def _is_up(self) -> bool:
        with suppress(ServerRefusedError, UnavailableError, TimeoutError):
            await asyncio.wait_for(self._server.api("/models"), 10)
            return True
        return False

    async def load(self, folder: Path, version: int) -> None:
        await self._weights.prepare()
        # A completion does not say which of its tokens came from which weights, so running ones finish first.
        while self._running:
            await asyncio.wait(self._running)
        try:
            await self._weights.swap(folder, version)
        except InputError:
            raise
        except BaseException as error:
            self._fatal_error = f"its weights may be half replaced: {describe(error)}"
            raise

    async def sleep(self) -> None:
        self._weights.require_dev_mode("sleep")
        await self._server.control("POST", "/sleep?level=1")

    async def wake(self) -> None:
        await self._server.control("POST", "/wake_up")

    def check(self) -> None:
        if self._fatal_error:
            raise RollstreamError(f"the server is lost: {self._fatal_error}")

    async def close(self) -> None:
        self._fatal_error = self._fatal_error or "the engine was closed"
        if hasattr(self, "_server"):
            await self._server.close()
