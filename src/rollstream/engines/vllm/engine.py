"""The engine that wraps vLLM's `AsyncLLM`, whose core and workers are child processes on the actor's GPUs."""

import asyncio
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.config.engine import EngineConfig
from rollstream.engines.common import check_ids, check_model, check_temperature
from rollstream.engines.protocol import Completion, EngineInfo, Request
from rollstream.engines.vllm import setup
from rollstream.engines.vllm.output import OutputTail
from rollstream.errors import InputError, PermanentError, RollstreamError, describe
from rollstream.wire import Floats, Ids


class VllmEngine:
    """An `Engine` backed by vLLM, which is imported only when the engine starts."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._on_cpu = config, setup.is_cpu_build()
        self._output = OutputTail()
        self._numbers = itertools.count()
        self._llm: Any = None
        self._fatal_error: str | None = None

    async def start(self) -> EngineInfo:
        await asyncio.to_thread(self._open)
        await self._llm.update_weight_version("0")
        model, args = self._llm.model_config, self._config.args
        self._vocab_size = model.get_vocab_size()
        revision = args.get("tokenizer_revision") or args.get("revision")
        return EngineInfo(model.max_model_len, model.tokenizer, model.trust_remote_code, revision)

    def _open(self) -> None:
        check_model(self._config)
        setup.prepare_environment(self._config, self._on_cpu)
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        arguments = setup.engine_arguments(self._config, self._on_cpu, known)
        try:
            settings = AsyncEngineArgs(**arguments).create_engine_config()
            if self._on_cpu and not settings.cache_config.kv_cache_memory_bytes:
                setup.size_cpu_cache(settings)
            self._llm = AsyncLLM.from_vllm_config(settings, disable_log_stats=arguments.get("disable_log_stats", False))
        except Exception as error:
            raise RollstreamError(f"vLLM: {self._output.first_error() or describe(error)}") from error
        self._output = OutputTail()

    async def generate(self, request: Request) -> Completion:
        sampling = request.sampling
        check_temperature(sampling)
        result = await self._run(
            request.prompt,
            seed=request.seed,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            ignore_eos=sampling.ignore_eos,
            logprobs=0,
            flat_logprobs=True,
        )
        reply = result.outputs[0]
        # Each position lists the sampled token first.
        logprobs = np.array(reply.logprobs.logprobs, np.float32)[reply.logprobs.start_indices]
        if not np.isfinite(logprobs).all():
            raise RollstreamError("the weights give logits that are not numbers")
        spans = [(span.start, span.end, int(span.version)) for span in reply.weight_versions]
        return Completion(np.array(reply.token_ids, np.int32), logprobs, reply.finish_reason, spans)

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

    async def _run(self, prompt: Ids, **settings: Any) -> Any:
        """Run one request with these sampling parameters, and return vLLM's final output."""
        from vllm.exceptions import VLLMValidationError
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self.check()
        check_ids(prompt, self._vocab_size)
        try:
            params = SamplingParams(**settings, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
            # A cancellation here makes the generator abort its request.
            outputs = self._llm.generate(tokens_input(prompt.tolist()), params, str(next(self._numbers)))
            result = [output async for output in outputs][-1]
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
