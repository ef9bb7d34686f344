"""The engine that wraps vLLM's `AsyncLLM`, whose core and workers are child processes on the actor's GPUs."""

import asyncio
import dataclasses
import itertools
from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from rollstream.config.engine import EngineConfig
from rollstream.engines.capabilities import SETTINGS
from rollstream.engines.chunks import ChunkTimer
from rollstream.engines.common import check_ids, check_model
from rollstream.engines.constraints import Grammars
from rollstream.engines.protocol import Engine, EngineInfo, OnChunk, Request
from rollstream.engines.tokenizer import check_tokenizer_fits, open_tokenizer
from rollstream.engines.vllm import setup
from rollstream.engines.vllm.output import OutputTail
from rollstream.engines.vllm.sampling import check_temperature, vllm_constraint, vllm_settings
from rollstream.engines.watchdog import EngineCore
from rollstream.errors import InputError, PermanentError, RollstreamError, describe
from rollstream.wire import Floats, Ids, Span
from rollstream.wire.tokens import Tokens


class VllmEngine(Engine, EngineCore):
    """An `Engine` backed by vLLM, which is imported only when the engine starts."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._on_cpu = setup.is_cpu_build()
        self._version = 0
        self._output = OutputTail()
        self._numbers = itertools.count()
        self._queued: set[int] = set()
        """The `id` of each streamed request that has no token yet."""
        self._llm: Any = None
        self._fatal_error: str | None = None

    async def start(self) -> EngineInfo:
        await asyncio.to_thread(self._open)
        await self._llm.update_weight_version("0")
        model, missing = self._llm.model_config, setup.missing_capabilities(self._llm.vllm_config)
        self._vocab_size = model.get_vocab_size()
        self._grammars = Grammars(self._llm.get_tokenizer, self._vocab_size)
        capabilities = (SETTINGS | {"constraint", "chunks", "sleep"}).difference(missing)
        length, revision = model.max_model_len, self.config.tokenizer_source[1]
        return EngineInfo(length, model.tokenizer, model.trust_remote_code, revision, capabilities, missing)

    def _open(self) -> None:
        check_model(self.config)
        setup.prepare_environment(self.config, self._on_cpu)
        from vllm import AsyncEngineArgs
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        arguments = setup.engine_arguments(self.config, self._on_cpu, known)
        try:
            arguments["structured_outputs_config"] = StructuredOutputsConfig(**arguments["structured_outputs_config"])
            settings = AsyncEngineArgs(**arguments).create_engine_config()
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
        matcher = await self._grammars.matcher(request)
        if on_chunk:
            reply = await self._stream(request, on_chunk)
        else:
            output = (await self._run(request.prompt, **_sampling_params(request))).outputs[0]
            reply = _tokens_of([output], _spans_of(output))
        if matcher:
            await matcher.verify(reply, "its grammar failed in mid-reply, as the engine's log says")
        return reply

    def is_queued(self, request: Request) -> bool:
        return id(request) in self._queued

    async def _stream(self, request: Request, on_chunk: OnChunk) -> Tokens:
        """Run a request with an output for each step, and pass those on in chunks.

        vLLM gives the version spans only with its last output. So each step gets the version that is loaded when its
        output arrives, which is right because `load` pauses vLLM first, and the result is compared with vLLM's.
        """
        chunks: list[Tokens] = []
        steps: list[Any] = []
        spans: list[Span] = []
        timer = ChunkTimer(request)

        def on_output(output: Any) -> None:
            self._queued.discard(id(request))
            start = spans[-1][1] if spans else 0
            end = start + len(output.token_ids)
            steps.append(output)
            spans.append((spans.pop()[0] if spans and spans[-1][2] == self._version else start, end, self._version))
            if not output.finish_reason and timer.take(end):
                chunks.append(_tokens_of(steps, spans.copy()))
                steps.clear()
                spans.clear()
                on_chunk(chunks[-1])

        # vLLM reports nothing of a request before its first token, so the prefill counts as part of the wait.
        self._queued.add(id(request))
        try:
            last = (await self._run(request.prompt, on_output, **_sampling_params(request))).outputs[0]
        finally:
            self._queued.discard(id(request))
        reply = Tokens.join([*chunks, _tokens_of(steps, spans)] if steps else chunks)
        reply.finish_reason = last.finish_reason
        if reply.spans != _spans_of(last):
            raise RollstreamError(f"the chunks of a reply have the spans {reply.spans}, and vLLM {_spans_of(last)}")
        return reply

    async def score(self, tokens: Ids) -> Floats:
        check_ids(tokens, self._vocab_size)
        if len(tokens) == 1:
            return np.empty(0, np.float32)
        # A prompt must be shorter than the model's length, so the last token is scored as a candidate next token.
        result = await self._run(
            tokens[:-1], max_tokens=1, temperature=0, prompt_logprobs=0, logprob_token_ids=[int(tokens[-1])]
        )
        positions = [*result.prompt_logprobs[1:], result.outputs[0].logprobs[0]]
        pairs = zip(positions, tokens[1:].tolist(), strict=True)
        return np.array([position[token].logprob for position, token in pairs], np.float32)

    async def _run(self, prompt: Ids, on_output: Callable[[Any], None] | None = None, **settings: Any) -> Any:
        """Run one request with these sampling parameters, and return vLLM's final output.

        With `on_output`, each output has only the new tokens, and is passed to that function.
        """
        from vllm.exceptions import VLLMValidationError
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self.check()
        check_ids(prompt, self._vocab_size)
        kind = RequestOutputKind.DELTA if on_output else RequestOutputKind.FINAL_ONLY
        try:
            params = SamplingParams(**settings, detokenize=bool(settings.get("stop")), output_kind=kind)
            outputs = self._llm.generate(tokens_input(prompt.tolist()), params, str(next(self._numbers)))
            # The generator aborts its request if it is cancelled or closed early.
            async with aclosing(outputs):
                async for result in outputs:
                    if on_output and result.outputs[0].token_ids:
                        on_output(result.outputs[0])
        except VLLMValidationError as error:
            raise PermanentError(f"vLLM refuses the request: {error}") from None
        if (reason := result.outputs[0].finish_reason) not in ("stop", "length"):
            raise RollstreamError(f"vLLM ended the request with {reason!r}")
        return result

    async def load(self, folder: Path, version: int) -> None:
        # Clearing the cache also preempts running requests, which are prefilled again and so keep no stale KV cache.
        await self._llm.pause_generation(mode="keep", clear_cache=True)
        try:
            refusals = await self._llm.collective_rpc("reload_published", args=(str(folder),))
            if not any(refusals):
                await self._llm.update_weight_version(str(version))
                self._version = version
            elif not all(refusals):
                raise RollstreamError(next(filter(None, refusals)))
            await self._llm.resume_generation()
        except BaseException as error:
            self._fatal_error = f"its weights are half replaced: {describe(error)}"
            raise
        if any(refusals):
            raise InputError(refusals[0])

    async def sleep(self) -> None:
        # Level 1 offloads the weights to the host's memory, so that waking needs no reload.
        await self._llm.sleep(level=1)

    async def wake(self) -> None:
        await self._llm.wake_up()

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
        if llm:
            await asyncio.to_thread(llm.shutdown)


def _sampling_params(request: Request) -> dict[str, Any]:
    """Return the arguments of vLLM's `SamplingParams` for a request."""
    from vllm.sampling_params import StructuredOutputsParams

    constraint = request.constraint and StructuredOutputsParams(**vllm_constraint(request.constraint))
    return vllm_settings(request) | {"structured_outputs": constraint, "flat_logprobs": True}


def _spans_of(output: Any) -> list[Span]:
    return [(span.start, span.end, int(span.version)) for span in output.weight_versions]


def _tokens_of(outputs: list[Any], spans: list[Span]) -> Tokens:
    """Return the tokens of consecutive outputs."""
    ids = np.array([token for output in outputs for token in output.token_ids], np.int32)
    # Each position lists the sampled token first.
    flat = [output.logprobs for output in outputs]
    logprobs = np.array([each.logprobs[start] for each in flat for start in each.start_indices], np.float32)
    if not np.isfinite(logprobs).all():
        raise RollstreamError("the weights give logits that are not numbers")
    return Tokens(ids, logprobs, outputs[-1].finish_reason or "", spans)
