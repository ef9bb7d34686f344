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
from rollstream.engines.common import NO_LOGPROB, check_model, read_args
from rollstream.engines.constraints import Grammars
from rollstream.engines.openai.completions import Completions
from rollstream.engines.openai.probes import can_stream, gives_top_logprobs, missing_settings, probe
from rollstream.engines.openai.server import Server, ServerRefusedError
from rollstream.engines.openai.weights import DEV_MODE, ServerWeights
from rollstream.engines.protocol import Engine, EngineInfo, OnChunk, Request
from rollstream.engines.tokenizer import last_id, open_tokenizer
from rollstream.engines.vllm.sampling import check_temperature
from rollstream.engines.vllm.scores import score_by
from rollstream.errors import InputError, PermanentError, RollstreamError, UnavailableError, describe
from rollstream.wire import Floats, Ids
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens

log = logging.getLogger(__name__)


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
        self._completions = completions = Completions(self._server, self._weights, self._name)
        self._length = self._max_length(await self._wait_for_server())
        await self._weights.open()
        try:
            await completions.whole(probe())
        except ServerRefusedError as error:
            raise InputError(f"{error}. rollstream needs completions that take and return token ids") from None
        if self.config.tokenizer:
            await self._check_tokenizer_fits()
        missing = await missing_settings(completions.whole, self._server.url)
        if not self._weights.dev_mode:
            missing["sleep"] = DEV_MODE
        if not await can_stream(completions.streamed):
            log.warning("%s streams no token ids, so a reply that a crash interrupts starts again", self._server.url)
            missing["chunks"] = "use a server that streams token ids, such as `vllm serve`"
        missing["adapter"] = "use the `vllm` engine, or publish `full` or `delta` weights"
        missing["image"] = "a server's `/completions` takes no images beside token ids: use `vllm` or `transformers`"
        missing["routed_experts"] = "use the `vllm` engine on a GPU, or the `transformers` engine"
        if not await gives_top_logprobs(completions.whole):
            remedy = f"{self._server.url} does not give them by token id: use `vllm serve`, with --max-logprobs above 1"
            missing |= dict.fromkeys(("top_logprobs", "score_top_logprobs"), remedy)
        capabilities = (SETTINGS | {"constraint", "grammar", "chunks", "sleep", "score_top_logprobs"}).difference(
            missing
        )
        tokenizer = self.config.tokenizer or self.config.model
        return EngineInfo(self._length, tokenizer, self._args.trust_remote_code, None, capabilities, missing)

    async def _check_tokenizer_fits(self) -> None:
        """Raise InputError if the server's model lacks the tokenizer's last id.

        The id is sent as a bias, which is compared with the model's vocabulary. In a prompt it could crash the server.
        """
        last = last_id(await asyncio.to_thread(open_tokenizer, self.config))
        try:
            await self._completions.post(probe().prompt, max_tokens=1, logit_bias={str(last): 0})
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
            completions = self._completions
            reply = await (completions.streamed(request, on_chunk) if on_chunk else completions.whole(request))
        if matcher:
            options = """--structured-outputs-config '{"backend": "guidance", "enable_in_reasoning": true}'"""
            await matcher.verify(reply, f"{self._server.url} must be a `vllm serve` with {options}")
        return reply

    async def score(self, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()) -> Floats | Scores:
        try:
            async with self._track_request():
                scores = await score_by(self._completions.predict, tokens, top_logprobs, self._length)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise PermanentError(f"{self._server.url} cannot score given tokens, as `vllm serve` can") from None
        if not (lowest := np.append(scores.logprobs, scores.top_logprobs).min(initial=0)) > NO_LOGPROB:
            raise PermanentError(f"{self._server.url} returned the logprob {lowest:g}, which stands for none")
        return scores if top_logprobs else scores.logprobs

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
                    limited = "logprobs" in str(error) and "max allowed" in str(error)
                    raise PermanentError(f"{error}{': raise its --max-logprobs' * limited}") from None
                if not await self._is_sound():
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

    async def _is_sound(self) -> bool:
        """Return whether the server answers, and still has its weights."""
        with suppress(ServerRefusedError, UnavailableError, TimeoutError):
            async with asyncio.timeout(10):
                await self._server.api("/models")
                await self._weights.confirm()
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
