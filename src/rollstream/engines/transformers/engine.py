"""The engine that runs anywhere: a transformers model, on one thread that does all of its work in turn."""

import asyncio
import gc
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import Field
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from rollstream.config.engine import EngineConfig
from rollstream.config.section import Section
from rollstream.engines.common import check_ids, check_model, cpu_threads, read_args
from rollstream.engines.protocol import Completion, EngineInfo, Request
from rollstream.engines.transformers.batch import Batcher, Generation
from rollstream.engines.transformers.cpu import pack, packable_layers
from rollstream.errors import InputError, RollstreamError, describe
from rollstream.weights.checks import BUILDING
from rollstream.wire import Floats, Ids

log = logging.getLogger(__name__)

T = TypeVar("T")

_SMALL_MODEL = 5_000_000
"""With fewer parameters than this, threads cost more than they give."""


class TransformersArgs(Section):
    dtype: str | None = None
    """By default float32 on a CPU, and the checkpoint's on a GPU."""
    device: str | None = None
    """By default the engine's GPU if it has one."""
    max_batch: int = Field(64, ge=1)
    """The most replies in one forward pass. Others wait their turn."""
    threads: int | None = Field(None, ge=1)
    """By default OMP_NUM_THREADS, else this engine's share of the cores."""
    trust_remote_code: bool = False
    attn_implementation: str | None = None


class TransformersEngine:
    _model: Any
    _batcher: Batcher

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._args = config, read_args(TransformersArgs, config)
        self._device = self._args.device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._thread = ThreadPoolExecutor(1, "model")
        self._arrivals: list[Generation] = []
        self._answers: dict[Generation, asyncio.Future[Completion]] = {}
        self._work = asyncio.Event()
        self._driver: asyncio.Task[None] | None = None
        self._death: str | None = None

    async def start(self) -> EngineInfo:
        info = await self._in_turn(self._open_alone)
        self._driver = asyncio.create_task(self._drive())
        return info

    def _open_alone(self) -> EngineInfo:
        with BUILDING:
            return self._open()

    def _open(self) -> EngineInfo:
        name, args = self._config.model, self._args
        check_model(self._config)
        transformers_logging.disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=args.dtype or ("float32" if self._device == "cpu" else "auto"),
            trust_remote_code=args.trust_remote_code,
            attn_implementation=args.attn_implementation,
        )
        self._model = model.to(self._device).eval().requires_grad_(False)
        self._packed = packable_layers(model)
        pack(self._packed)
        self._vocabulary = len(model.get_input_embeddings().weight)
        torch.set_num_threads(
            args.threads or (1 if model.num_parameters() < _SMALL_MODEL else cpu_threads(self._config))
        )
        log.info("loaded %s on %s in %s, with %d threads", name, self._device, model.dtype, torch.get_num_threads())
        ends = model.generation_config.eos_token_id
        end_of_turn = AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code).eos_token_id
        self._batcher = Batcher(model, {end_of_turn, *(ends if isinstance(ends, list) else [ends])}, args.max_batch)
        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if longest and (self._config.max_length or 0) > longest:
            raise InputError(f"engine.max_length is {self._config.max_length}, and {name} takes {longest} tokens")
        return EngineInfo(self._config.max_length or longest or 32_768, name, args.trust_remote_code)

    async def generate(self, request: Request) -> Completion:
        self.check()
        check_ids(request.prompt, self._vocabulary)
        reply = Generation(request)
        answer: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._answers[reply] = answer
        self._arrivals.append(reply)
        self._work.set()
        try:
            return await answer
        finally:
            reply.aborted = True
            del self._answers[reply]

    async def _drive(self) -> None:
        try:
            while await self._work.wait():
                arrivals, self._arrivals = self._arrivals, []
                for reply in await self._in_turn(self._batcher.step, arrivals):
                    if (answer := self._answers.get(reply)) and not answer.done() and (outcome := reply.outcome):
                        answer.set_exception(outcome) if isinstance(outcome, Exception) else answer.set_result(outcome)
                if not self._arrivals and not self._answers and not self._batcher.busy:
                    self._work.clear()
        except Exception as error:
            self._die(describe(error))

    async def score(self, tokens: Ids) -> Floats:
        check_ids(tokens, self._vocabulary)
        return await self._in_turn(self._batcher.score, tokens)

    async def load(self, folder: Path, version: int) -> None:
        await self._in_turn(self._swap, folder, version)

    def _swap(self, folder: Path, version: int) -> None:
        files = [safe_open(path, "pt") for path in sorted(folder.glob("*.safetensors"))]
        if not files:
            raise InputError(f"{folder} holds no safetensors")
        own = self._model.state_dict()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for file in files for name in file.keys()}  # noqa: SIM118
        if shapes.keys() <= own.keys():
            if wrong := [name for name, shape in shapes.items() if shape != own[name].shape]:
                raise InputError(f"{wrong[0]} in {folder} has shape {shapes[wrong[0]]}, unlike the model's")
            tensors = ((name, file.get_tensor(name)) for file in files for name in file.keys())  # noqa: SIM118
        else:
            tensors = (item for item in self._converted(folder).items())
        try:
            for name, tensor in tensors:
                own[name].copy_(tensor)
            pack(self._packed)
        except Exception as error:
            self._death = f"its weights are half replaced: {describe(error)}"
            raise
        self._batcher.forget_cache()
        self._batcher.version = version

    def _converted(self, folder: Path) -> Any:
        """Some models, such as mixtures of experts, are laid out otherwise on disk than in memory."""
        model, found = type(self._model).from_pretrained(
            folder,
            config=self._model.config,
            generation_config=self._model.generation_config,
            dtype=self._model.dtype,
            output_loading_info=True,
        )
        if missing := sorted(found["missing_keys"]):
            raise InputError(f"{folder} lacks {missing[0]}")
        return model.state_dict()

    async def sleep(self) -> None:
        await self._in_turn(self._move, "cpu")

    async def wake(self) -> None:
        await self._in_turn(self._move, self._device)

    def _move(self, device: str) -> None:
        self._batcher.forget_cache()
        self._model.to(device)
        if self._device != "cpu":
            gc.collect()
            torch.cuda.empty_cache()

    def check(self) -> None:
        if self._death:
            raise RollstreamError(f"the transformers engine has stopped: {self._death}")

    async def close(self) -> None:
        if self._driver:
            self._driver.cancel()
        self._die("it was closed")
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _die(self, cause: str) -> None:
        self._death = self._death or cause
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(RollstreamError(cause))

    async def _in_turn(self, work: Callable[..., T], *args: Any) -> T:
        def run() -> T:
            self.check()
            return work(*args)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)
