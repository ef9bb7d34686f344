"""Publishing weights: gather, check, send and announce."""

import asyncio
import logging
import os
import secrets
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
from rollstream.weights.transports.registry import Transports
from rollstream.wire.weights import ModelSpec

log = logging.getLogger(__name__)


class Delivery(TypedDict, total=False):
    """How a publication reaches the engines."""

    engines: Sequence[int] | None
    """The indexes of those that take it; by default, all."""
    in_flight: bool
    """Swap under running requests, rather than let them finish first."""
    rolling: bool
    """One engine at a time, while the others serve."""
    transport: Literal["folder", "ray"] | None
    """By default, the config's."""


@dataclass
class Payload:
    """One call's weights. Its methods are collectives where the source is sharded, so the caller's thread runs them."""

    source: Any
    step: Any

    def __post_init__(self) -> None:
        if not isinstance(self.step, Integral) or isinstance(self.step, bool) or int(self.step) < 0:
            raise InputError(f"step must be the number of the last step trained on, 0 or more, not {self.step!r}")
        self.step, self.began = int(self.step), time.monotonic()
        self._sharded = tensors.is_sharded(self.source)
        self.sends = True
        if self._sharded:
            import torch.distributed

            self.sends = torch.distributed.get_rank() == 0
        self.gathered = tensors.gather(self.source, self._sharded)

    def agreed(self, outcome: int | Exception) -> int:
        """The version, on every rank; or the sender's error on every rank, so that none is left waiting."""
        if self._sharded:
            import torch.distributed

            ours = isinstance(outcome, int | RollstreamError)
            shared = [outcome if ours else RollstreamError(describe(outcome))]  # type: ignore[arg-type]
            torch.distributed.broadcast_object_list(shared, src=0)
            outcome = outcome if self.sends else shared[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class Publisher:
    def __init__(
        self, store: Store, folder: Path | None, config: Config | None, hold: Callable[[float | None], Awaitable[None]]
    ) -> None:
        """`hold` is awaited with the timeout between the sending of weights and their announcement."""
        self._store, self._folder, self._config, self._hold = store, folder, config, hold
        self._unconfirmed: list[int] = []
        self._warned = False

    async def publish(self, payload: Payload, timeout: float | None, how: Delivery) -> int | Exception:
        """Send and announce the weights. Returns their version or the error, for `Payload.agreed` to share."""
        try:
            return await race(self._send(payload, timeout, how), self._keep_readers_waiting()) if payload.sends else 0
        except Exception as error:
            return error

    async def _keep_readers_waiting(self) -> int:
        while True:
            await self._store.weights.mark_writing(2)
            await asyncio.sleep(0.5)

    async def _send(self, payload: Payload, timeout: float | None, how: Delivery) -> int:
        if unknown := how.keys() - Delivery.__annotations__.keys():
            raise TypeError(f"publish_weights got an unexpected keyword argument {min(unknown)!r}")
        model_spec, engines = await self._model_spec(timeout), how.get("engines")
        if engines is not None and not (engines := list(engines)):
            raise InputError("`engines` is empty: give the indexes of those that take the weights, or None for all")
        if wrong := [index for index in engines or () if type(index) is not int or not 0 <= index < model_spec.engines]:
            raise InputError(f"there is no engine {wrong[0]!r}: they are numbered 0 to {model_spec.engines - 1}")
        await self._say_what_was_refused()
        name, kind = f"step-{payload.step}-{secrets.token_hex(6)}", None
        if payload.gathered:
            kind = how.get("transport") or self._default_transport()
            await asyncio.to_thread(self._write, payload, name, kind, model_spec)
        elif model_spec.kind != "sim":
            raise InputError("publish_weights was given no weights, which only the `sim` engine takes")
        await self._hold(timeout)
        in_flight, rolling = bool(how.get("in_flight")), bool(how.get("rolling"))
        version = await self._store.weights.publish(
            await self._paced_step(payload.step), name, kind, engines=engines, in_flight=in_flight, rolling=rolling
        )
        self._unconfirmed.append(version)
        return version

    async def _model_spec(self, timeout: float | None) -> ModelSpec:
        wait = Wait(self._store, "an engine to start", timeout)
        while not (model_spec := await self._store.weights.model_spec()):
            await wait.check()
            await asyncio.sleep(min(0.05, wait.slice))
        return model_spec

    async def _say_what_was_refused(self) -> None:
        """A trainer that does not wait for its publications would otherwise train on old weights unawares."""
        versions = await self._store.weights.versions(self._unconfirmed)
        self._unconfirmed = [number for number, version in versions.items() if version.state == "loading"]
        for number, version in versions.items():
            if version.state == "refused":
                log.error("version %d of the weights was refused by %s", number, version.error)

    async def _paced_step(self, step: int) -> int:
        """A step that the run has not reached would open admission that far, and break the bound."""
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

    def _write(self, payload: Payload, name: str, kind: str, model_spec: ModelSpec) -> None:
        if kind not in ("folder", "ray"):
            raise InputError(f"the transport is `folder` or `ray`, not {kind!r}")
        assert payload.gathered is not None
        transports = Transports(self._folder, self._store.name, self._store.id)
        on_ray = _joined_to_ray(self._config) if kind == "ray" and self._config else nullcontext()
        engine_args = self._config.engine.args if self._config else {}
        try:
            with on_ray, transports.get(kind).sending(name) as folder:
                shards.write(
                    tensors.on_disk_form(payload.gathered, payload.source, model_spec, engine_args), folder, model_spec
                )
        except (RollstreamError, FileNotFoundError):
            raise
        except OSError as error:
            raise UnavailableError(f"cannot write the weights: {error}") from None


@contextmanager
def _joined_to_ray(config: Config) -> Iterator[None]:
    """What the process had in its environment is put back, since it may use another cluster too."""
    needed = read_address(config).ray_environment
    before = {name: os.environ[name] for name in needed if name in os.environ}
    os.environ.update(needed)
    try:
        from rollstream.cluster.ray.connection import joined

        with joined(resolve(config).ray):
            yield
    finally:
        os.environ.update(before)
