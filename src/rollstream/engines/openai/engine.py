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
from rollstream.engines.capabilities import SETTINGS
from rollstream.engines.common import NO_LOGPROB, check_model, read_args, reply_fault
from rollstream.engines.constraints import Grammars
from rollstream.engines.openai.probes import missing_settings, probe
from rollstream.engines.openai.server import Server, ServerRefusedError
from rollstream.engines.openai.weights import DEV_MODE, ServerWeights
from rollstream.engines.protocol import Engine, EngineInfo, OnChunk, Request
from rollstream.engines.tokenizer import last_id, open_tokenizer
from rollstream.engines.vllm.sampling import check_temperature, vllm_constraint, vllm_settings
from rollstream.errors import InputError, PermanentError, RollstreamError, UnavailableError, describe
from rollstream.wire import Floats, Ids
from rollstream.wire.tokens import Tokens

log = logging.getLogger(__name__)

_MAX_STOP_STRINGS = 4
"""The limit of OpenAI's API and of `vllm serve`. The caller cuts each reply at its first stop string, sent or not."""


class OpenAIArgs(Section):
    """The `engine.args` of the `openai` engine."""

    served_name: str | None = None
    """The server's name for the model, if it is not `engine.model`."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key, if the server wants one."""
    trust_remote_code: bool = False


class OpenAIEngine(Engine):
    """An `Engine` that forwards each request to the server at `engine.url`."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._args = read_args(OpenAIArgs, config)
        self._grammars = Grammars(lambda: open_tokenizer(config).inner)
        self._name = self._args.served_name or config.model
        self._running: set[asyncio.Future[None]] = set()
        self._fatal_error: str | None = None

    async def start(self) -> EngineInfo:
        await asyncio.to_thread(check_model, self.config)
        self._server = Server(self.config.url or "", self._args.api_key_env)
        self._weights = ServerWeights(self._server)
        max_length = self._max_length(await self._wait_for_server())
        await self._weights.open()
        try:
            await self._complete(probe())
        except ServerRefusedError as error:
            raise InputError(f"{error}. rollstream needs completions that take and return token ids") from None
        if self.config.tokenizer:
            await self._check_tokenizer_fits()
        missing = await missing_settings(self._complete, self._server.url)
        if not self._weights.dev_mode:
            missing["sleep"] = DEV_MODE
        capabilities = (SETTINGS | {"constraint", "sleep"}).difference(missing)
        tokenizer = self.config.tokenizer or self.config.model
        return EngineInfo(max_length, tokenizer, self._args.trust_remote_code, None, capabilities, missing)

    async def _check_tokenizer_fits(self) -> None:
        """Raise InputError if the server's model lacks the tokenizer's last id.

        The id is sent as a bias, which is compared with the model's vocabulary. In a prompt it could crash the server.
        """
        last = last_id(await asyncio.to_thread(open_tokenizer, self.config))
        try:
            await self._post_completion(probe().prompt, max_tokens=1, logit_bias={str(last): 0})
        except ServerRefusedError as error:
            raise InputError(
                f"engine.tokenizer: {self.config.tokenizer} has {last + 1} token ids, and the server's model does not "
                f"take the last: {error}"
            ) from None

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
        url, wanted = self._server.url, self.config.max_length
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

    async def generate(self, request: Request, on_chunk: OnChunk | None = None) -> Tokens:
        check_temperature(request.sampling)
        matcher = await self._grammars.matcher(request)
        async with self._track_request():
            reply = await self._complete(request)
        if matcher:
            options = """--structured-outputs-config '{"backend": "guidance", "enable_in_reasoning": true}'"""
            await matcher.verify(reply, f"{self._server.url} must be a `vllm serve` with {options}")
        return reply

    async def _complete(self, request: Request) -> Tokens:
        """Request a completion, and raise unless the response has the exact token ids and a logprob for each."""
        settings = vllm_settings(request)
        if request.sampling.stop:
            settings["stop"] = settings["stop"][:_MAX_STOP_STRINGS]
        if request.constraint:
            settings["structured_outputs"] = vllm_constraint(request.constraint)
        choice = await self._post_completion(request.prompt, return_token_ids=True, **settings)
        url, ids = self._server.url, choice.get("token_ids")
        if not ids:
            raise InputError(
                f"{url} returns no token ids, and text encoded again is not what the model sampled: "
                "use a server that honours `return_token_ids`, such as `vllm serve`"
            )
        if choice.get("prompt_token_ids") not in (None, request.prompt.tolist()):
            raise InputError(f"{url} changed the prompt's token ids")
        if (reason := choice.get("finish_reason")) not in ("stop", "length"):
            raise RollstreamError(f"{url} ended the request with {reason!r}")
        logprobs = np.array((choice.get("logprobs") or {}).get("token_logprobs") or [], np.float32)
        reply = Tokens(np.array(ids, np.int32), logprobs, reason, [(0, len(ids), self._weights.version)])
        if fault := reply_fault(request, reply):
            raise InputError(f"{url} returned {fault}")
        return reply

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
            # If this were omitted, the server would take it from the model's generation_config.json.
            "repetition_penalty": 1,
        }
        async with self._track_request():
            choice = await self._post_completion(tokens[:-1], max_tokens=1, temperature=0, **settings)
        try:
            pairs = zip(choice["prompt_logprobs"][1:], given[1:], strict=True)
            found = [position[str(token)]["logprob"] for position, token in pairs]
            logprobs = np.array([*found, choice["logprobs"]["top_logprobs"][0][f"token_id:{last}"]], np.float32)
        except (LookupError, TypeError, ValueError):
            raise PermanentError(f"{self._server.url} cannot score given tokens, as `vllm serve` can") from None
        if not (logprobs > NO_LOGPROB).all():
            raise PermanentError(f"{self._server.url} returned the logprob {logprobs.min():g}, which stands for none")
        return logprobs

    async def _post_completion(self, prompt: Ids, **settings: Any) -> Any:
        """Send a request to `/completions`, and return the first choice of the response."""
        reply = await self._server.api("/completions", {"model": self._name, "prompt": prompt.tolist()} | settings)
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
