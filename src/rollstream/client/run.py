"""A connection to one run."""

import secrets
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from rollstream.client.batch import AsyncBatch, Batch
from rollstream.client.calls import AsyncRunnerCall, RunnerCall
from rollstream.client.evals import evaluations, hold_weights
from rollstream.client.publication import AsyncPublication, Publication
from rollstream.client.reader import AsyncReader, Reader
from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.monitoring.scores import Evaluation
from rollstream.monitoring.status import status
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.util.bridge import Bridge
from rollstream.weights.publisher import Delivery, Payload, Publisher
from rollstream.wire import Kind, Task
from rollstream.wire.calls import Call
from rollstream.wire.journal import Closing


class AsyncRun:
    def __init__(
        self, store: Store, folder: Path | None, config: Config | None = None, owns: AsyncExitStack | None = None
    ) -> None:
        self._store, self._folder = store, folder
        self._history = History(store.log, folder)
        self.config = config
        """None where the run was connected by URL."""
        self._publisher = Publisher(store, folder, config, partial(hold_weights, config, store))
        self._on_close = owns or AsyncExitStack()
        if not owns:
            self._on_close.push_async_callback(store.close)

    async def submit(
        self,
        tasks: Iterable[Task],
        batch_id: str | None = None,
        *,
        kind: Kind = "train",
        closing: Closing | None = None,
    ) -> AsyncBatch:
        """Queue a batch whole. With a `batch_id`, it is safe to repeat, also from another process."""
        tasks = list(tasks)
        if wrong := [task for task in tasks if not isinstance(task, Task)]:
            raise InputError(f"submit takes rs.Task objects, not {type(wrong[0]).__name__}")
        batch_id = secrets.token_hex(8) if batch_id is None else batch_id
        await self._store.batches.submit(batch_id, tasks, kind, closing)
        return self.batch(batch_id)

    def batch(self, batch_id: str) -> AsyncBatch:
        """A batch that was submitted earlier, by anyone."""
        return AsyncBatch(self._store, self._history, batch_id)

    async def end_of_data(self) -> None:
        """Say that no more training tasks will come, so that readers end. Submitting more takes it back."""
        await self._store.batches.end_of_data()

    def reader(self, name: str = "trainer", rank: int = 0, world_size: int = 1) -> AsyncReader:
        return AsyncReader(self._store, self._history, name, rank, world_size, self._folder)

    async def publish_weights(
        self, weights: Any, *, step: int, wait: bool = True, timeout: float | None = None, **how: Unpack[Delivery]
    ) -> AsyncPublication:
        """Send the engines a model, a state dict, a checkpoint folder or a LoRA adapter, as it is after `step`.

        Every rank calls this for a sharded model, and one rank for any other. Without `wait` it returns once the
        weights are sent, and the model may change again.
        """
        payload = Payload(weights, step)
        publication = self._publication(payload, await self._publisher.publish(payload, timeout, how))
        if wait:
            await publication.wait(timeout)
        return publication

    def _publication(self, payload: Payload, outcome: int | Exception) -> AsyncPublication:
        return AsyncPublication(self._store, payload.agreed(outcome), payload.step, payload.began)

    async def evaluations(self, *, wait: bool = True, timeout: float | None = None) -> list[Evaluation]:
        """The scores of every eval so far, oldest first. With `wait`, once those that are due have finished."""
        return await evaluations(self.config, self._store, self._history, wait=wait, timeout=timeout)

    async def scale(self, runners: int) -> None:
        """Add runners, or drain some: those finish what they hold first."""
        if not isinstance(runners, int) or runners < 0:
            raise InputError(f"the number of runners must be 0 or more, not {runners!r}")
        await self._store.control.runner_count.set(runners)

    async def call_runners(self, name: str, *args: Any, timeout: float = 60) -> AsyncRunnerCall:
        """Run the function that the config lists under `runners.calls` on every runner, allowing each `timeout`."""
        call = Call(secrets.token_hex(8), name, list(args), timeout)
        return AsyncRunnerCall(self._store, await self._store.calls.make(call))

    async def status(self) -> dict[str, Any]:
        """What `rollstream status --json` prints."""
        return await status(self._store)

    async def close(self) -> None:
        await self._on_close.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Run:
    """The blocking form of `AsyncRun`."""

    def __init__(self, inner: AsyncRun, bridge: Bridge) -> None:
        self._inner, self._bridge, self.config = inner, bridge, inner.config

    def submit(
        self,
        tasks: Iterable[Task],
        batch_id: str | None = None,
        *,
        kind: Kind = "train",
        closing: Closing | None = None,
    ) -> Batch:
        batch = self._bridge.run(self._inner.submit(list(tasks), batch_id, kind=kind, closing=closing))
        return Batch(batch, self._bridge)

    def batch(self, batch_id: str) -> Batch:
        return Batch(self._inner.batch(batch_id), self._bridge)

    def end_of_data(self) -> None:
        self._bridge.run(self._inner.end_of_data())

    def reader(self, name: str = "trainer", rank: int = 0, world_size: int = 1) -> Reader:
        return Reader(self._inner.reader(name, rank, world_size), self._bridge)

    def publish_weights(
        self, weights: Any, *, step: int, wait: bool = True, timeout: float | None = None, **how: Unpack[Delivery]
    ) -> Publication:
        # The payload's collectives must run on the caller's thread, so only the sending crosses to the event loop.
        payload = Payload(weights, step)
        outcome = self._bridge.run(self._inner._publisher.publish(payload, timeout, how))
        publication = Publication(self._inner._publication(payload, outcome), self._bridge)
        if wait:
            publication.wait(timeout)
        return publication

    def evaluations(self, *, wait: bool = True, timeout: float | None = None) -> list[Evaluation]:
        return self._bridge.run(self._inner.evaluations(wait=wait, timeout=timeout))

    def for_trl(
        self, *, reward_funcs: Sequence[Any] = (), callbacks: Sequence[Any] = (), **how: Unpack[Delivery]
    ) -> dict[str, Any]:
        """Keyword arguments that make TRL's `GRPOTrainer` train from this run, and publish its weights `how`."""
        from rollstream.integrations.trl import trainer_arguments

        return trainer_arguments(self, reward_funcs, callbacks, how)

    def scale(self, runners: int) -> None:
        self._bridge.run(self._inner.scale(runners))

    def call_runners(self, name: str, *args: Any, timeout: float = 60) -> RunnerCall:
        return RunnerCall(self._bridge.run(self._inner.call_runners(name, *args, timeout=timeout)), self._bridge)

    def status(self) -> dict[str, Any]:
        return self._bridge.run(self._inner.status())

    def close(self) -> None:
        if not self._bridge.closed:
            try:
                self._bridge.run(self._inner.close())
            finally:
                self._bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
