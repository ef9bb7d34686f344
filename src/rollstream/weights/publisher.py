"""Publishing weights: write them through a transport, and announce them."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from safetensors import SafetensorError

from rollstream.cluster.address import read_address, resolve
from rollstream.config import Config
from rollstream.errors import InputError, RollstreamError, UnavailableError
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.store.weights.versions import WeightsView
from rollstream.util.aio import race
from rollstream.util.gpus import free_gpu_cache
from rollstream.weights.architecture import Architecture
from rollstream.weights.delta import sizes
from rollstream.weights.snapshot import DeltaEncoder
from rollstream.weights.sources.adapter import write_adapter
from rollstream.weights.sources.full import write_full
from rollstream.weights.sources.lora import has_adapter
from rollstream.weights.sources.source import Source, open_source
from rollstream.weights.transports.leftovers import new_tag
from rollstream.weights.transports.registry import Transports
from rollstream.wire.weights import ModelSpec

log = logging.getLogger(__name__)

T = TypeVar("T")


class Delivery(TypedDict, total=False):
    """The keyword options of `Run.publish_weights`, which say how the weights reach the engines. All are optional."""

    engines: Sequence[int] | None
    """The indexes of the engines that load the weights. By default, all."""
    in_flight: bool
    """Whether to swap the weights under running requests. By default those finish first."""
    rolling: bool
    """Whether to load one engine at a time while the others serve. By default all load at once."""
    transport: Literal["folder", "ray"] | None
    """How the weights travel: through the run's folder or Ray's object store. By default, `training.transport`."""


@dataclass(frozen=True)
class Sent:
    """A publication that has been announced."""

    version: int
    kind: str
    bytes: int


class PublishCall:
    """The weights of one `publish_weights` call on one rank.

    If they are sharded, the constructor and `finish` are collectives, so they must run on the caller's thread.
    """

    def __init__(self, weights: Any, step: Any) -> None:
        if not isinstance(step, Integral) or isinstance(step, bool) or int(step) < 0:
            raise InputError(f"step must be the number of the last step trained on, 0 or more, not {step!r}")
        self.step, self.began = int(step), time.monotonic()
        self.source = open_source(weights)
        self._ranks = self.source.ranks if isinstance(self.source, Source) else None
        self.is_sender = not self._ranks or self._ranks.is_sender
        self._on_gpu: Callable[[], AbstractContextManager[object]] = nullcontext
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            # Another thread reads the tensors, and it has neither this one's stream nor its current device.
            torch.cuda.synchronize()
            self._on_gpu = partial(torch.cuda.device, torch.cuda.current_device())

    async def in_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Run blocking work on a thread whose current GPU is the caller's."""

        def run() -> T:
            with self._on_gpu():
                return work(*args)

        return await asyncio.to_thread(run)

    def free_gpu_caches(self) -> None:
        """Have every rank return the GPU memory that torch has cached, which colocated engines need to wake."""
        self._ranks.free_gpu_caches() if self._ranks else free_gpu_cache()

    def finish(self, outcome: Sent | Exception | None) -> Sent:
        """Return what the sender sent on every rank, or raise its error on every rank."""
        if self._ranks:
            outcome = self._ranks.finish(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome
        return outcome


class Publisher:
    """Writes weights through a transport, and announces them in Redis as a new version."""

    def __init__(
        self,
        store: Store,
        folder: Path | None,
        config: Config | None,
        before_announce: Callable[[float | None], Awaitable[None]],
    ) -> None:
        """`before_announce` is awaited, with the timeout, between writing the weights and announcing them."""
        self._store, self._folder, self._config, self._before_announce = store, folder, config, before_announce
        self._unconfirmed: list[int] = []
        """The versions from this publisher that were still loading when it last checked."""
        self._warned: set[str] = set()
        self._deltas: DeltaEncoder | None = None
        self._lock = asyncio.Lock()
        self._writing = threading.Lock()
        """Held by the thread that writes, which outlives a call that is cancelled."""

    async def publish(self, call: PublishCall, timeout: float | None, how: Delivery) -> Sent | Exception | None:
        """Send and announce the weights, if this rank is the sender. Return the outcome, for `finish` to share."""
        if not call.is_sender:
            return None
        held = asyncio.Event()
        try:
            async with self._lock:
                return await race(self._send(call, timeout, how, held), self._mark_writing(held))
        except Exception as error:
            return error

    def close(self) -> None:
        if self._deltas:
            self._deltas.close()

    async def _mark_writing(self, held: asyncio.Event) -> Sent:
        """Tell readers until cancelled that a publication is on its way, so that they report no deadlock."""
        while True:
            await self._store.weights.mark_writing(2, held=held.is_set())
            await asyncio.sleep(0.5)

    async def _send(self, call: PublishCall, timeout: float | None, how: Delivery, held: asyncio.Event) -> Sent:
        if unknown := how.keys() - Delivery.__annotations__.keys():
            raise TypeError(f"publish_weights got an unexpected keyword argument {min(unknown)!r}")
        model_spec, engines = await self._model_spec(timeout), how.get("engines")
        if engines is not None and not (engines := list(engines)):
            raise InputError("`engines` is empty: give the indexes of those that take the weights, or None for all")
        if wrong := [index for index in engines or () if type(index) is not int or not 0 <= index < model_spec.engines]:
            raise InputError(f"there is no engine {wrong[0]!r}: they are numbered 0 to {model_spec.engines - 1}")
        await self._log_refusals()
        name, training = f"step-{call.step}-{new_tag()}", self._config and self._config.training
        transport, kind, base, size = None, "full", None, 0
        if call.source:
            transport = how.get("transport") or (training.transport if training else "folder")
            kind, view = training.weights if training else model_spec.weights, await self._store.weights.view()
            base, size = await call.in_thread(self._write, call.source, name, transport, kind, model_spec, view)
            kind = "full" if kind == "delta" and not base else kind
            if view.serving.colocated or (self._config and self._config.engine.colocate):
                await call.in_thread(call.free_gpu_caches)
        elif model_spec.kind != "sim":
            raise InputError("publish_weights was given no weights, which only the `sim` engine takes")
        held.set()
        await self._before_announce(timeout)
        held.clear()
        step, in_flight, rolling = await self._paced_step(call.step), bool(how.get("in_flight")), how.get("rolling")
        await self._store.check_same_run()
        version = await self._store.weights.publish(
            step, name, transport, engines=engines, in_flight=in_flight, rolling=bool(rolling), kind=kind, base=base
        )
        self._unconfirmed.append(version)
        return Sent(version, kind, size)

    async def _model_spec(self, timeout: float | None) -> ModelSpec:
        wait = Wait(self._store, "an engine to start", timeout)
        while not (model_spec := await self._store.weights.model_spec()):
            await wait.check()
            await asyncio.sleep(min(0.05, wait.read_timeout))
        return model_spec

    async def _log_refusals(self) -> None:
        """Log the earlier versions that an engine refused.

        A trainer that does not wait for its publications would otherwise never learn that the engines kept old weights.
        """
        versions = await self._store.weights.versions(self._unconfirmed)
        self._unconfirmed = [number for number, version in versions.items() if version.state == "loading"]
        for number, version in versions.items():
            if version.state == "refused":
                log.error("version %d of the weights was refused by %s", number, version.error)

    async def _paced_step(self, step: int) -> int:
        """Return the step that pacing counts from: `step`, or the trainer's own if the run has not reached `step`.

        A step that the run has not reached would open admission that far, and break `max_staleness`.
        """
        ledger, pacing = await self._store.ledger(), await self._store.weights.pacing()
        if step <= ledger.sealed or pacing.max_staleness is None:
            return step
        reached = max(
            ledger.acked, min(ledger.sealed, max(await self._store.log.awaited(pacing.trainer or ""), default=0))
        )
        self._warn_once("step", f"these weights are paced as step {reached}, not {step}: pass `step=step.number`")
        return reached

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def _write(
        self, source: Source | Path, name: str, via: str, kind: str, model_spec: ModelSpec, view: WeightsView
    ) -> tuple[str | None, int]:
        """Write a publication through the transport `via`. Returns the name of its base, if any, and its size."""
        if via not in ("folder", "ray"):
            raise InputError(f"the transport is `folder` or `ray`, not {via!r}")
        if isinstance(source, Path) and not source.is_dir():
            raise InputError(f"{source} is not a folder")
        layout, base = model_spec.layout, None
        if kind != "adapter" and layout and layout.dtype in ("bfloat16", "float16") and has_adapter(source):
            message = "rounds away the small updates of LoRA: `training.weights: adapter` serves them"
            self._warn_once("merge", f"merging an adapter into {layout.dtype} weights {message}")
        architecture = Architecture(model_spec.model, self._config.engine.args if self._config else {})
        write = partial(write_adapter if kind == "adapter" else write_full, source, layout, architecture)
        try:
            with self._writing, _joined_to_ray(self._config) if via == "ray" and self._config else nullcontext():
                transport = Transports(self._folder, self._store.name, self._store.cluster_id).get(via)
                with transport.sending(name) as folder:
                    if kind == "delta":
                        deltas = self._deltas = self._deltas or DeltaEncoder(self._store.cluster_id)
                        has_base = view.can_extend(deltas.chain) and transport.has(deltas.chain)
                        base = deltas.write(write, name, folder, has_base=has_base)
                    else:
                        write(folder)
                    size = sum(sizes(folder).values())
        except (RollstreamError, FileNotFoundError):
            raise
        except (OSError, SafetensorError) as error:
            raise UnavailableError(f"cannot write the weights: {error}") from None
        return base, size


@contextmanager
def _joined_to_ray(config: Config) -> Iterator[None]:
    """Connect to the run's Ray cluster for the duration of the block.

    The environment is put back afterwards, since the process may use another cluster too.
    """
    needed = read_address(config).ray_environment
    before = {name: os.environ[name] for name in needed if name in os.environ}
    os.environ.update(needed)
    try:
        from rollstream.cluster.ray.connection import joined

        with joined(resolve(config).ray):
            yield
    finally:
        for name in needed:
            os.environ.pop(name, None)
        os.environ.update(before)
