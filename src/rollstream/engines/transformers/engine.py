"""The engine that runs anywhere: a transformers model, with all of its work done in order on one thread."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import Field
from transformers import AutoConfig
from transformers.utils import logging as transformers_logging

from rollstream.config.engine import EngineConfig
from rollstream.config.section import Section
from rollstream.engines.capabilities import SETTINGS
from rollstream.engines.chunks import ChunkTimer
from rollstream.engines.common import check_ids, check_model, check_top_logprobs, cpu_threads, read_args
from rollstream.engines.constraints import Grammars
from rollstream.engines.protocol import Engine, EngineInfo, OnChunk, Request
from rollstream.engines.tokenizer import check_tokenizer_fits, open_tokenizer
from rollstream.engines.transformers.adapters import Adapter
from rollstream.engines.transformers.batch import Batcher, Policy
from rollstream.engines.transformers.checkpoints import read_checkpoint
from rollstream.engines.transformers.cpu import pack, packable_layers
from rollstream.engines.transformers.generation import Generation
from rollstream.engines.transformers.image_check import check_family
from rollstream.engines.transformers.routes import RouteRecorder
from rollstream.engines.transformers.vision import open_processor
from rollstream.engines.watchdog import EngineCore
from rollstream.errors import InputError, RollstreamError, describe
from rollstream.weights.architecture import MODEL_BUILD_LOCK, model_classes
from rollstream.wire import Floats, Ids
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens

log = logging.getLogger(__name__)

T = TypeVar("T")

_CAPABILITIES = frozenset({"constraint", "grammar", "chunks", "sleep", "adapter", "image", "score_top_logprobs"})
_MIN_PARAMETERS_FOR_THREADS = 5_000_000
"""The model size below which several threads are slower than one."""


class TransformersArgs(Section):
    """The `engine.args` of the `transformers` engine."""

    dtype: str | None = None
    """The model's dtype. By default it is float32 on a CPU, and the checkpoint's on a GPU."""
    device: str | None = None
    """The torch device. By default it is the engine's GPU, if it has one."""
    max_batch: int = Field(64, ge=1)
    """The most replies in one forward pass. Other requests are queued."""
    threads: int | None = Field(None, ge=1)
    """The number of torch threads. By default it is OMP_NUM_THREADS, or else this engine's share of the cores."""
    trust_remote_code: bool = False
    attn_implementation: str | None = None


@dataclass
class _Listener:
    """The call of `generate` that waits for a generation."""

    answer: asyncio.Future[Tokens]
    on_chunk: OnChunk | None
    timer: ChunkTimer
    sent: int = 0

    def update(self, generation: Generation) -> None:
        """Answer the call if the generation has ended, or else pass on a chunk if one is due."""
        if isinstance(outcome := generation.outcome, Exception):
            self.answer.set_exception(outcome)
        elif outcome is not None:
            self.answer.set_result(outcome)
        elif self.on_chunk and self.timer.take(len(generation.reply) - self.sent):
            self.on_chunk(generation.since(self.sent))
            self.sent = len(generation.reply)


class TransformersEngine(Engine, EngineCore):
    """An `Engine` that runs a transformers model in this process, with continuous batching."""

    _model: Any
    _batcher: Batcher

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._args = read_args(TransformersArgs, config)
        self._device = self._args.device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._thread = ThreadPoolExecutor(1, "model")
        self._arrivals: list[Generation] = []
        self._listeners: dict[Generation, _Listener] = {}
        self._generations: dict[int, Generation] = {}
        """The same generations, by the `id` of their requests."""
        self._has_work = asyncio.Event()
        self._stepping: asyncio.Task[None] | None = None
        self._fatal_error: str | None = None

    async def start(self) -> EngineInfo:
        info = await self._on_model_thread(self._open_with_lock)
        self._stepping = asyncio.create_task(self._step_loop())
        return info

    def _open_with_lock(self) -> EngineInfo:
        self._thread_id = threading.get_ident()
        with MODEL_BUILD_LOCK:
            return self._open()

    def _open(self) -> EngineInfo:
        name, args = self.config.model, self._args
        check_model(self.config)
        transformers_logging.disable_progress_bar()
        self._tokenizer = open_tokenizer(self.config)
        hf_config = AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code)
        processor, remedies = None, {}
        try:
            processor = open_processor(self.config, hf_config)
        except InputError as error:
            remedies["image"] = str(error)
        model = model_classes(hf_config)[-1 if processor else 0].from_pretrained(
            name,
            dtype=args.dtype or ("float32" if self._device == "cpu" else "auto"),
            trust_remote_code=args.trust_remote_code,
            attn_implementation=args.attn_implementation,
        )
        self._model = model.to(self._device).eval().requires_grad_(False)
        self._packed = packable_layers(model)
        pack(self._packed)
        self._vocab_size = len(model.get_input_embeddings().weight)
        check_tokenizer_fits(self.config, self._tokenizer, self._vocab_size)
        self._grammars = Grammars(lambda: self._tokenizer.inner, self._vocab_size)
        torch.set_num_threads(
            args.threads or (1 if model.num_parameters() < _MIN_PARAMETERS_FOR_THREADS else cpu_threads(self.config))
        )
        log.info("loaded %s on %s in %s, with %d threads", name, self._device, model.dtype, torch.get_num_threads())
        ends = model.generation_config.eos_token_id
        self._end_ids = {self._tokenizer.inner.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        try:
            if processor:
                check_family(model, processor, self._tokenizer)
        except InputError as error:
            processor, remedies["image"] = None, str(error)
        self._batcher = Batcher(model, args.max_batch, processor, recorder := self._route_recorder())
        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if longest and (self.config.max_length or 0) > longest:
            raise InputError(f"engine.max_length is {self.config.max_length}, and {name} takes {longest} tokens")
        return EngineInfo(
            self.config.max_length or longest or 32_768,
            self.config.tokenizer or name,
            args.trust_remote_code,
            capabilities=SETTINGS | (_CAPABILITIES - remedies.keys()) | ({"routed_experts"} if recorder else set()),
            remedies=remedies,
            dtype=str(model.dtype).removeprefix("torch."),
        )

    def _route_recorder(self) -> RouteRecorder | None:
        try:
            return RouteRecorder(self._model) if self.config.routed_experts else None
        except InputError as error:
            raise InputError(f"engine.routed_experts: {error}") from None

    async def generate(self, request: Request, on_chunk: OnChunk | None = None) -> Tokens:
        self._check_input(request.prompt, request.sampling.top_logprobs)
        generation = Generation(request, self._tokenizer, self._end_ids, await self._grammars.matcher(request))
        self.check()
        listener = _Listener(asyncio.get_running_loop().create_future(), on_chunk, ChunkTimer(request))
        self._listeners[generation], self._generations[id(request)] = listener, generation
        self._arrivals.append(generation)
        self._has_work.set()
        try:
            return await listener.answer
        finally:
            generation.aborted = True
            del self._listeners[generation]
            self._generations.pop(id(request), None)

    def is_queued(self, request: Request) -> bool:
        generation = self._generations.get(id(request))
        return generation is not None and not generation.reply

    async def _step_loop(self) -> None:
        """Step the batcher whenever there are requests, and answer those that end."""
        try:
            while await self._has_work.wait():
                arrivals, self._arrivals = self._arrivals, []
                for generation in await self._on_model_thread(self._batcher.step, arrivals):
                    if (listener := self._listeners.get(generation)) and not listener.answer.done():
                        listener.update(generation)
                if not self._arrivals and not self._listeners and not self._batcher.busy:
                    self._has_work.clear()
        except Exception as error:
            self._die(describe(error))

    async def score(self, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()) -> Floats | Scores:
        self._check_input(tokens, top_logprobs)
        scores = await self._on_model_thread(self._batcher.score, tokens, top_logprobs, media)
        return scores if top_logprobs else scores.logprobs

    def _check_input(self, tokens: Ids, top_logprobs: int) -> None:
        check_ids(tokens, self._vocab_size)
        check_top_logprobs(top_logprobs, self._model.config.get_text_config().vocab_size)

    async def load(self, folder: Path, version: int) -> None:
        await self._on_model_thread(self._swap, folder, version)

    def _swap(self, folder: Path, version: int) -> None:
        """Copy the weights in `folder` into the model. A failure during the copy marks the engine as dead."""
        if getattr(self._model, "hf_quantizer", None):
            raise InputError(
                f"{self.config.model} is quantised, and so cannot take weights: "
                "start from a 16-bit checkpoint, or set `training.weights: adapter`"
            )
        tensors, current = read_checkpoint(self._model, folder), self._model.state_dict()
        try:
            for name, tensor in tensors:
                current[name].copy_(tensor)
            pack(self._packed)
        except Exception as error:
            self._fatal_error = f"its weights are half replaced: {describe(error)}"
            raise
        self._batcher.preempt_all()
        self._batcher.policy = Policy(version)

    async def load_adapter(self, folder: Path, version: int, in_flight: bool) -> None:
        # The file is read on another thread, so that decoding goes on meanwhile.
        policy = Policy(version, await asyncio.to_thread(Adapter, self._model, folder))
        await self._on_model_thread(self._switch, policy, in_flight)

    def _switch(self, policy: Policy, in_flight: bool) -> None:
        if in_flight:
            self._batcher.preempt_all()
        self._batcher.policy = policy

    async def sleep(self) -> None:
        await self._on_model_thread(self._move, "cpu")

    async def wake(self) -> None:
        await self._on_model_thread(self._move, self._device)

    def _move(self, device: str) -> None:
        self._batcher.preempt_all()
        self._model.to(device)
        if adapter := self._batcher.policy.adapter:
            adapter.move(device)
        if self._device != "cpu":
            gc.collect()
            torch.cuda.empty_cache()

    async def ping(self) -> None:
        await self._on_model_thread(lambda: None)

    def cpu_seconds(self) -> float | None:
        # A wait for a GPU may use no CPU, and macOS has no clock for another thread.
        if self._fatal_error or self._device != "cpu" or not hasattr(time, "pthread_getcpuclockid"):
            return None
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread_id))

    def check(self) -> None:
        if self._fatal_error:
            raise RollstreamError(f"the transformers engine has stopped: {self._fatal_error}")

    async def close(self) -> None:
        if self._stepping:
            self._stepping.cancel()
        self._die("it was closed")
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _die(self, cause: str) -> None:
        """Mark the engine as dead, and fail every running request."""
        self._fatal_error = self._fatal_error or cause
        for listener in self._listeners.values():
            if not listener.answer.done():
                listener.answer.set_exception(RollstreamError(cause))

    async def _on_model_thread(self, work: Callable[..., T], *args: Any) -> T:
        def run() -> T:
            self.check()
            return work(*args)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)
