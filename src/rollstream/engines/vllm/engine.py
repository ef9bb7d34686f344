"""The engine that wraps vLLM's `AsyncLLM`, whose core and workers are child processes on the actor's GPUs."""

import asyncio
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from rollstream.config.engine import EngineConfig
from rollstream.engines.capabilities import SETTINGS
from rollstream.engines.chunks import PartialReply
from rollstream.engines.common import check_ids, check_model, check_top_logprobs
from rollstream.engines.constraints import Grammars
from rollstream.engines.protocol import Engine, EngineInfo, OnChunk, Request
from rollstream.engines.tokenizer import check_tokenizer_fits, open_tokenizer
from rollstream.engines.vllm import resources, setup
from rollstream.engines.vllm.adapters import Adapters, LoraVersion, adapter_arguments, leave_experts_unadapted
from rollstream.engines.vllm.images import Images
from rollstream.engines.vllm.output import OutputTail
from rollstream.engines.vllm.replies import StreamedReply, spans_of, tokens_of
from rollstream.engines.vllm.routes import RouteLayout
from rollstream.engines.vllm.sampling import check_temperature, vllm_constraint, vllm_settings
from rollstream.engines.vllm.scores import Predictions, score_by
from rollstream.engines.vllm.weights import VllmWeights
from rollstream.engines.watchdog import EngineCore
from rollstream.errors import InputError, PermanentError, RollstreamError, describe
from rollstream.rendering.images import ImageProcessor
from rollstream.wire import Floats, Ids
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens

_CAPABILITIES = SETTINGS.union(
    ("constraint", "grammar", "chunks", "sleep", "adapter", "image", "routed_experts", "score_top_logprobs")
)


class VllmEngine(Engine, EngineCore):
    """An `Engine` backed by vLLM, which is imported only when the engine starts."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._on_cpu = setup.is_cpu_build()
        self._adapters: Adapters | None = None
        self._images: Images | None = None
        self._routes: RouteLayout | None = None
        self._output = OutputTail()
        self._numbers = itertools.count()
        self._queued: set[int] = set()
        """The `id` of each request that waits for a first token."""
        self._abortable: dict[str, bool] = {}
        """By vLLM's id, the running requests that a weight update must abort, and whether one has."""
        self._resumed = asyncio.Event()
        self._resumed.set()
        self._llm: Any = None
        self._fatal_error: str | None = None

    async def start(self) -> EngineInfo:
        await asyncio.to_thread(self._open)
        await self._llm.update_weight_version("0")
        self._weights = VllmWeights(self._llm, self.config.colocate)
        if self.uses_adapters:
            self._adapters = Adapters(self._llm)
            if self._on_cpu:
                await self._llm.collective_rpc("use_cpu_expert_kernels")
        model, missing = self._llm.model_config, setup.missing_capabilities(self._llm.vllm_config, self.config)
        try:
            self._images = await Images.open(self._llm, self.config)
        except InputError as error:
            missing["image"] = str(error)
        if self.config.routed_experts:
            self._routes = await RouteLayout.of(self._llm)
        self._vocab_size = model.get_vocab_size()
        self._grammars = Grammars(self._llm.get_tokenizer, self._vocab_size)
        capabilities = _CAPABILITIES.difference(missing)
        length, revision = model.max_model_len, self.config.tokenizer_source[1]
        dtype = str(model.dtype).removeprefix("torch.")
        return EngineInfo(length, model.tokenizer, model.trust_remote_code, revision, capabilities, missing, dtype)

    def _open(self) -> None:
        check_model(self.config)
        setup.prepare_environment(self.config, self._on_cpu)
        if self.config.processor_kwargs:
            _ = ImageProcessor.of(self.config).probe  # A wrong setting gets a clearer error from this than from vLLM.
        from vllm import AsyncEngineArgs
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        arguments = setup.engine_arguments(self.config, self._on_cpu, known)
        if self.uses_adapters:
            arguments = adapter_arguments(self.config.args) | arguments
        try:
            arguments["structured_outputs_config"] = StructuredOutputsConfig(**arguments["structured_outputs_config"])
            settings = resources.engine_config(arguments)
            setup.allow_top_logprobs(settings, self.config)
            if self.uses_adapters:
                leave_experts_unadapted(settings)
            if self.config.tokenizer:
                check_tokenizer_fits(self.config, open_tokenizer(self.config), settings.model_config.get_vocab_size())
            if self._on_cpu and not settings.cache_config.kv_cache_memory_bytes:
                setup.size_cpu_cache(settings)
            self._llm = AsyncLLM.from_vllm_config(settings, disable_log_stats=arguments.get("disable_log_stats", False))
        except InputError:
            raise
        except Exception as error:
            raise RollstreamError(f"vLLM: {self._output.first_error() or describe(error)}") from error
        self._output = OutputTail()

    async def generate(self, request: Request, on_chunk: OnChunk | None = None) -> Tokens:
        check_temperature(request.sampling)
        self._check_top_logprobs(request.sampling.top_logprobs)
        matcher = await self._grammars.matcher(request)
        if self._adapters:
            reply = await self._generate_on_adapters(self._adapters, request, on_chunk)
        elif on_chunk and request.chunk_tokens < request.sampling.max_tokens:
            reply = await self._stream(request, on_chunk)
        else:
            outputs: list[Any] = []
            await self._sample(id(request), request, request.sampling.max_tokens, outputs.append)
            reply = tokens_of(request, outputs, spans_of(outputs[-1]), self._routes)
        if matcher:
            await matcher.verify(reply, "its grammar failed in mid-reply, as the engine's log says")
        return reply

    def _check_top_logprobs(self, count: int) -> None:
        self.check()
        check_top_logprobs(count, self._vocab_size)
        if count > (limit := self._llm.model_config.max_logprobs):
            raise PermanentError(f"top_logprobs is {count}, and vLLM gives {limit}: raise engine.args.max_logprobs")

    def is_queued(self, request: Request) -> bool:
        return id(request) in self._queued

    async def _stream(self, request: Request, on_chunk: OnChunk) -> Tokens:
        """Run a request, and pass its reply on in chunks.

        vLLM gives the version spans only with its last output, so each output gets the version that is loaded when it
        arrives. That is right only if no output has tokens from both sides of an update. An output for every token
        ensures it, but nearly doubles the CPU time of this process. So an output has several tokens, and `load` aborts
        the request, which makes vLLM send what it has held back. The reply then goes on in a new request.
        """
        interval = max(request.chunk_tokens, 1) if _can_restart(request) else 1
        reply, rest, weights = StreamedReply(request, on_chunk), request, self._weights
        while True:
            await self._sample(
                id(request), rest, interval, lambda output: reply.add(output, weights.version), abortable=interval > 1
            )
            if (tokens := reply.joined()).finish_reason:
                return tokens
            rest = PartialReply(request, [tokens]).remaining()

    async def _generate_on_adapters(self, adapters: Adapters, request: Request, on_chunk: OnChunk | None) -> Tokens:
        """Run a request on the current adapter. If an update in flight aborts it, the reply goes on under the next."""
        interval = max(request.chunk_tokens, 1) if on_chunk else request.sampling.max_tokens
        reply, rest = StreamedReply(request, on_chunk, on_adapters=True, routes=self._routes), request
        while True:
            with adapters.use() as adapter:
                on_output = partial(reply.add, version=adapter.version)
                await self._sample(id(request), rest, interval, on_output, _can_restart(request), adapter.request)
            if (tokens := reply.joined()).finish_reason:
                return tokens
            rest = PartialReply(request, [tokens]).remaining()

    async def _sample(
        self,
        key: int,
        request: Request,
        interval: int,
        on_output: Callable[[Any], None],
        abortable: bool = False,
        lora: Any = None,
    ) -> None:
        """Run a request that has an output for its first token, and then for every `interval` tokens.

        Until the first, `key` is in `_queued`. vLLM reports nothing earlier, so the prefill counts as part of the wait.
        """

        def pass_on(output: Any) -> None:
            self._queued.discard(key)
            on_output(output)

        settings = _sampling_params(request) | {"stream_interval": interval}
        if self._images:
            # A sampled image token would have no image. Only the server's API clamps a bias to a finite value.
            settings["logit_bias"] = {self._images.token_id: -math.inf}
        if request.media and not (abortable or self._adapters) and setup.has_v1_runner(self._llm.vllm_config):
            # That runner never gets the pixels of an image that is in the prefix cache. It would crash when it
            # prefilled this request again after an update.
            settings["skip_reading_prefix_cache"] = True
        self._queued.add(key)
        try:
            await self._run(request.prompt, request.media, settings, pass_on, abortable, lora)
        finally:
            self._queued.discard(key)

    async def score(self, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()) -> Floats | Scores:
        check_ids(tokens, self._vocab_size)
        self._check_top_logprobs(top_logprobs)
        versions: list[int] = []

        async def predict(prompt: Ids, parameters: dict[str, Any]) -> Predictions:
            result = await self._run(prompt, media, parameters, lora=adapter.request)
            versions.append(spans_of(result.outputs[0])[-1][2])
            given = list(map(_position, result.prompt_logprobs[1:])) if result.prompt_logprobs else []
            return Predictions(given, _position(result.outputs[0].logprobs[0]))

        with self._adapters.use() if self._adapters else nullcontext(LoraVersion(0)) as adapter:
            scores = await score_by(predict, tokens, top_logprobs, self._llm.model_config.max_model_len)
        if len(set(versions)) > 1:  # The weights were updated between its two requests.
            return await self.score(tokens, top_logprobs, media)
        return scores if top_logprobs else scores.logprobs

    async def _run(
        self,
        prompt: Ids,
        media: tuple[Media, ...],
        parameters: dict[str, Any],
        on_output: Callable[[Any], None] | None = None,
        abortable: bool = False,
        lora: Any = None,
    ) -> Any:
        """Run one request with these sampling parameters, and return vLLM's final output.

        With `on_output`, each output has only the new tokens, and is passed to that function. A request that is
        `abortable` ends early, and without an error, if the weights are updated. `lora` is its `LoRARequest`.
        """
        from vllm.exceptions import VLLMValidationError
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self.check()
        check_ids(prompt, self._vocab_size)
        if media and not self._images:
            raise PermanentError("this engine takes no images")
        inputs = await self._images.prompt(prompt, media) if self._images else tokens_input(prompt.tolist())
        # An update may have begun meanwhile, and vLLM refuses a request while it is paused.
        while not self._resumed.is_set():
            await self._resumed.wait()
        name, kind = str(next(self._numbers)), RequestOutputKind.DELTA if on_output else RequestOutputKind.FINAL_ONLY
        if abortable:
            self._abortable[name] = False
        try:
            params = SamplingParams(**parameters, detokenize=bool(parameters.get("stop")), output_kind=kind)
            outputs = self._llm.generate(inputs, params, name, lora_request=lora)
            # The generator aborts its request if it is cancelled or closed early.
            async with aclosing(outputs):
                async for result in outputs:
                    reason = result.outputs[0].finish_reason
                    if reason not in (None, "stop", "length") and not (reason == "abort" and self._abortable.get(name)):
                        raise RollstreamError(f"vLLM ended the request with {reason!r}")
                    if on_output:
                        on_output(result.outputs[0])
        except VLLMValidationError as error:
            raise PermanentError(f"vLLM refuses the request: {error}") from None
        finally:
            self._abortable.pop(name, None)
        return result

    async def load(self, folder: Path, version: int) -> None:
        await self._weights.check(folder)
        # Clearing the cache also preempts running requests, which are prefilled again and so keep no stale KV cache.
        # For that reason it costs the GPU nothing more to abort a request and to send the rest of it again.
        # The cache of the vision tower's outputs is cleared with it.
        self._resumed.clear()
        try:
            await self._llm.pause_generation(mode="keep", clear_cache=True)
            with self._replacing_weights():
                await self._restart_requests()
                await self._weights.reload(folder, version)
                await self._llm.resume_generation()
        finally:
            self._resumed.set()

    async def load_adapter(self, folder: Path, version: int, in_flight: bool) -> None:
        if not self._adapters:
            raise InputError("this vLLM was not started for adapters: set `training.weights: adapter`")
        await self._adapters.replace(folder, version)
        if in_flight:
            await self._restart_requests()

    async def _restart_requests(self) -> None:
        """Abort the running requests whose replies can go on in new ones."""
        self._abortable = dict.fromkeys(self._abortable, True)
        await self._llm.abort(list(self._abortable))

    async def sleep(self) -> None:
        await self._weights.sleep()

    async def wake(self) -> None:
        with self._replacing_weights():
            await self._weights.wake()

    async def wake_and_load(self, folder: Path, version: int) -> None:
        await self._weights.check(folder)
        with self._replacing_weights():
            await self._weights.wake_with(folder, version)

    @contextmanager
    def _replacing_weights(self) -> Iterator[None]:
        """Mark the engine as dead if the block fails."""
        try:
            yield
        except BaseException as error:
            self._fatal_error = f"its weights are half replaced: {describe(error)}"
            raise

    async def ping(self) -> None:
        # `check_health` asks the core nothing. This call is answered by its loop, ahead of any queued request.
        await self._llm.get_weight_version()

    def cpu_seconds(self) -> float | None:
        if not setup.is_one_node(self.config):
            return None
        total, states = 0.0, set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])  # A compiler that has exited counts in its parent's times.
                states.add(process.status())
        if psutil.STATUS_STOPPED in states:
            return 0  # The other processes may spin while they wait for the stopped one.
        # vLLM waits for a GPU on blocking events, so a long step there uses no CPU.
        return total if self._on_cpu and psutil.STATUS_DISK_SLEEP not in states else None

    def check(self) -> None:
        if not self._fatal_error and self._llm and self._llm.errored:
            self._fatal_error = self._output.first_error() or "its core process is gone"
        if self._fatal_error:
            raise RollstreamError(f"vLLM has stopped: {self._fatal_error}")

    async def close(self) -> None:
        self._fatal_error = self._fatal_error or "it was closed"
        llm, self._llm = self._llm, None
        if self._adapters:
            self._adapters.close()
        if llm:
            await asyncio.to_thread(llm.shutdown)


def _can_restart(request: Request) -> bool:
    """Return whether a reply can go on in a new request, which could not enter a grammar or a stop string midway."""
    return not request.constraint and not request.sampling.stop


def _sampling_params(request: Request) -> dict[str, Any]:
    """Return the arguments of vLLM's `SamplingParams` for a request."""
    from vllm.sampling_params import StructuredOutputsParams

    constraint = request.constraint and StructuredOutputsParams(**vllm_constraint(request.constraint))
    own = {"structured_outputs": constraint, "flat_logprobs": True, "routed_experts_prompt_start": request.input_start}
    return vllm_settings(request) | own


def _position(logprobs: Any) -> dict[int, float]:
    return {token: entry.logprob for token, entry in logprobs.items()}
