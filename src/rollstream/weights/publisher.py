"""Publishing weights: gather, check, send and announce."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypedDict

from rollstream.cluster.address import read_address, resolve
from rollstream.config import Config
from rollstream.errors import InputError, RollstreamError, UnavailableError, describe
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.util.aio import race
from rollstream.weights.sources import shards, tensors
from rollstream.weights.transports.leftovers import new_tag
from rollstream.weights.transports.registry import Transports
from rollstream.wire.weights import ModelSpec

log = logging.getLogger(__name__)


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


@dataclass
class GatheredWeights:
    """The weights of one `publish_weights` call, gathered on the rank that sends them.

    If the source is sharded, the constructor and `broadcast_outcome` are collectives, so they must run on the caller's
    thread.
    """

    source: Any
    step: Any

    def __post_init__(self) -> None:
        if not isinstance(self.step, Integral) or isinstance(self.step, bool) or int(self.step) < 0:
            raise InputError(f"step must be the number of the last step trained on, 0 or more, not {self.step!r}")
        self.step, self.began = int(self.step), time.monotonic()
        self._sharded = tensors.is_sharded(self.source)
        self.is_sender = True
        if self._sharded:
            import torch.distributed

            self.is_sender = torch.distributed.get_rank() == 0
        self.content = tensors.gather(self.source, self._sharded)
        """The tensors by name, a folder, or None if no weights were given."""

    def broadcast_outcome(self, outcome: int | Exception) -> int:
        """Return the sender's version on every rank, or raise its error on every rank, so that none is left waiting."""
        if self._sharded:
            import torch.distributed

            picklable = isinstance(outcome, int | RollstreamError)
            shared = [outcome if picklable else RollstreamError(describe(outcome))]  # type: ignore[arg-type]
            torch.distributed.broadcast_object_list(shared, src=0)
            outcome = outcome if self.is_sender else shared[0]
        if isinstance(outcome, Exception):
            raise outcome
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
        self._warned = False

    async def publish(self, weights: GatheredWeights, timeout: float | None, how: Delivery) -> int | Exception:
        """Send and announce the weights. Return their version or the error, for `broadcast_outcome` to share."""
        if not weights.is_sender:
            return 0
        held = asyncio.Event()
        try:
            return await race(self._send(weights, timeout, how, held), self._mark_writing(held))
        except Exception as error:
            return error

    async def _mark_writing(self, held: asyncio.Event) -> int:
        """Tell readers until cancelled that a publication is on its way, so that they report no deadlock."""
        while True:
            await self._store.weights.mark_writing(2, held=held.is_set())
            await asyncio.sleep(0.5)

    async def _send(self, weights: GatheredWeights, timeout: float | None, how: Delivery, held: asyncio.Event) -> int:
        if unknown := how.keys() - Delivery.__annotations__.keys():
            raise TypeError(f"publish_weights got an unexpected keyword argument {min(unknown)!r}")
        model_spec, engines = await self._model_spec(timeout), how.get("engines")
        if engines is not None and not (engines := list(engines)):
            raise InputError("`engines` is empty: give the indexes of those that take the weights, or None for all")
        if wrong := [index for index in engines or () if type(index) is not int or not 0 <= index < model_spec.engines]:
            raise InputError(f"there is no engine {wrong[0]!r}: they are numbered 0 to {model_spec.engines - 1}")
        await self._log_refusals()
        name, kind = f"step-{weights.step}-{new_tag()}", None
        if weights.content:
            kind = how.get("transport") or self._default_transport()
            await asyncio.to_thread(self._write, weights, name, kind, model_spec)
        elif model_spec.kind != "sim":
            raise InputError("publish_weights was given no weights, which only the `sim` engine takes")
        held.set()
        await self._before_announce(timeout)
        held.clear()
        in_flight, rolling = bool(how.get("in_flight")), bool(how.get("rolling"))
        version = await self._store.weights.publish(
            await self._paced_step(weights.step), name, kind, engines=engines, in_flight=in_flight, rolling=rolling
        )
        self._unconfirmed.append(version)
        return version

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
        if not self._warned:
            self._warned = True
            log.warning("these weights are paced as step %d, not %d: pass `step=step.number`", reached, step)
        return reached

    def _default_transport(self) -> str:
        training = self._config and self._config.training
        return training.transport if training else "folder"

    def _write(self, weights: GatheredWeights, name: str, kind: str, model_spec: ModelSpec) -> None:
        if kind not in ("folder", "ray"):
            raise InputError(f"the transport is `folder` or `ray`, not {kind!r}")
        assert weights.content is not None
        transports = Transports(self._folder, self._store.name, self._store.cluster_id)
        on_ray = _joined_to_ray(self._config) if kind == "ray" and self._config else nullcontext()
        engine_args = self._config.engine.args if self._config else {}
        try:
            with on_ray, transports.get(kind).sending(name) as folder:
                named = tensors.to_checkpoint_tensors(weights.content, weights.source, model_spec, engine_args)
                shards.write(named, folder, model_spec)
        except (RollstreamError, FileNotFoundError):
            raise
        except OSError as error:
            raise UnavailableError(f"cannot write the weights: {error}") from None


@contextmanager
def _joined_to_ray(config: Config) -> Iterator[None]:
    """Connect to the run's Ray cluster for the duration of the block.

    Environment variables that this overwrites are restored afterwards, since the process may use another cluster too.
    """
    needed = read_address(config).ray_environment
    before = {name: os.environ[name] for name in needed if name in os.environ}
    os.environ.update(needed)
    try:
        from rollstream.cluster.ray.connection import joined

        with joined(resolve(config).ray):
            yield
    finally:
        os.environ.update(before)
