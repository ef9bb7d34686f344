"""A connection to one run."""

import secrets
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from rollstream.client.batch import AsyncBatch, Batch
from rollstream.client.calls import AsyncRunnerCall, RunnerCall
from rollstream.client.evals import NewEvals, evaluations, hold_weights
from rollstream.client.publication import AsyncPublication, Publication
from rollstream.client.reader import AsyncReader, Reader
from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.monitoring.scores import Evaluation
from rollstream.monitoring.status import status
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.util.bridge import Bridge
from rollstream.weights.publisher import Delivery, PublishCall, Publisher, Sent
from rollstream.wire import Kind, Task
from rollstream.wire.calls import Call
from rollstream.wire.journal import Closing


class AsyncRun:
    """The asyncio twin of `Run`. It returns the other twins, and has no `for_trl`.

    Await every method but `batch` and `reader`. `async with` closes it.
    """

    def __init__(
        self, store: Store, folder: Path | None, config: Config | None = None, owns: AsyncExitStack | None = None
    ) -> None:
        """Wrap an open store. `close` closes `owns` if that is given, and otherwise the store."""
        self._store, self._folder = store, folder
        self._history = History(store.log, folder)
        self.config: Config | None = config
        """The run's config, or None if it was connected by URL."""
        self._publisher = Publisher(store, folder, config, partial(hold_weights, config, store))
        self._new_evals = NewEvals(config, store, self._history)
        self._on_close = owns or AsyncExitStack()
        if not owns:
            self._on_close.push_async_callback(store.close)
        self._on_close.callback(self._publisher.close)

    async def submit(
        self,
        tasks: Iterable[Task],
        batch_id: str | None = None,
        *,
        kind: Kind = "train",
        closing: Closing | None = None,
    ) -> AsyncBatch:
        """Queue a batch of tasks. See `Run.submit`."""
        tasks = list(tasks)
        if wrong := [task for task in tasks if not isinstance(task, Task)]:
            raise InputError(f"submit takes rs.Task objects, not {type(wrong[0]).__name__}")
        batch_id = secrets.token_hex(8) if batch_id is None else batch_id
        await self._store.check_same_run()
        await self._store.batches.submit(batch_id, tasks, kind, closing)
        return self.batch(batch_id)

    def batch(self, batch_id: str) -> AsyncBatch:
        """Return a batch that was submitted earlier. See `Run.batch`."""
        return AsyncBatch(self._store, self._history, batch_id)

    async def end_of_data(self) -> None:
        """Declare that no more training tasks will come. See `Run.end_of_data`."""
        await self._store.check_same_run()
        await self._store.batches.end_of_data()

    def reader(self, name: str = "trainer", rank: int = 0, world_size: int = 1) -> AsyncReader:
        """Return a named cursor on the delivered groups. See `Run.reader`."""
        return AsyncReader(self._store, self._history, name, rank, world_size, self._folder)

    async def publish_weights(
        self, weights: Any, *, step: int, wait: bool = True, timeout: float | None = None, **how: Unpack[Delivery]
    ) -> AsyncPublication:
        """Send the engines new weights. See `Run.publish_weights`."""
        call = PublishCall(weights, step)
        publication = self._publication(call, await self._publisher.publish(call, timeout, how))
        if wait:
            await publication.wait(timeout)
        return publication

    def _publication(self, call: PublishCall, outcome: Sent | Exception | None) -> AsyncPublication:
        return AsyncPublication(self._store, call.finish(outcome), call.step, call.began)

    async def evaluations(self, *, wait: bool = True, timeout: float | None = None) -> list[Evaluation]:
        """Return the scores of every eval so far. See `Run.evaluations`."""
        return await evaluations(self.config, self._store, self._history, wait=wait, timeout=timeout)

    async def new_eval_metrics(self, *, wait: bool = False, timeout: float | None = None) -> list[dict[str, float]]:
        """Return the evals that have finished since the last call, for a logger. See `Run.new_eval_metrics`."""
        return await self._new_evals.metrics(wait=wait, timeout=timeout)

    async def scale(self, runners: int) -> None:
        """Set the number of runners. See `Run.scale`."""
        if not isinstance(runners, int) or runners < 0:
            raise InputError(f"the number of runners must be 0 or more, not {runners!r}")
        await self._store.control.runner_count.set(runners)

    async def call_runners(self, name: str, *args: Any, timeout: float = 60) -> AsyncRunnerCall:
        """Call a function on every runner. See `Run.call_runners`."""
        call = Call(secrets.token_hex(8), name, list(args), timeout)
        return AsyncRunnerCall(self._store, await self._store.calls.make(call))

    async def status(self) -> dict[str, Any]:
        """Return the run's status. See `Run.status`."""
        return await status(self._store)

    async def close(self) -> None:
        """Close the connection, and stop the services if `start_async` started them."""
        await self._on_close.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Run:
    """A connection to one run, which `start` and `connect` return. `with` closes it.

    It works in a notebook, but not across a fork. A call that waits logs what it waits for every 30 seconds, and raises
    RollstreamError if the run has stopped with an error.
    """

    def __init__(self, inner: AsyncRun, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge
        self.config: Config | None = inner.config
        """The run's config, or None if it was connected by URL."""

    def submit(
        self,
        tasks: Iterable[Task],
        batch_id: str | None = None,
        *,
        kind: Kind = "train",
        closing: Closing | None = None,
    ) -> Batch:
        """Queue a batch of tasks, all or none, and return without waiting for them.

        Args:
            tasks: The tasks, with different ids or none. `read_tasks` makes them from a file.
            batch_id: The batch's id, by default a random one. With an id, the call is safe to repeat, also from another
                process.
            kind: `train` for the trainer, or `eval` for `Run.evaluations`. Eval groups never reach a reader.
            closing: When to close the batch before all its tasks have finished. By default it waits for all.

        Raises:
            InputError: The batch is empty, invalid or over a limit, or its id was used for other content.
            StoreFullError: Redis or the run's disk is full.
        """
        batch = self._bridge.run(self._inner.submit(list(tasks), batch_id, kind=kind, closing=closing))
        return Batch(batch, self._bridge)

    def batch(self, batch_id: str) -> Batch:
        """Return a batch that any process submitted earlier. Whether it exists is checked when it is used.

        Args:
            batch_id: The id that the batch was submitted under.
        """
        return Batch(self._inner.batch(batch_id), self._bridge)

    def end_of_data(self) -> None:
        """Declare that no more training tasks will come, so that readers end. Submitting more takes that back."""
        self._bridge.run(self._inner.end_of_data())

    def reader(self, name: str = "trainer", rank: int = 0, world_size: int = 1) -> Reader:
        """Return a named cursor on the delivered groups. The run remembers what each name has acknowledged.

        Args:
            name: The cursor's name. Only the one that `training.reader` names paces the run, and any other reads the
                same data.
            rank: This process's data-parallel rank, from 0. Ranks get disjoint shares of each step.
            world_size: The number of ranks that read under this name.
        """
        return Reader(self._inner.reader(name, rank, world_size), self._bridge)

    def publish_weights(
        self, weights: Any, *, step: int, wait: bool = True, timeout: float | None = None, **how: Unpack[Delivery]
    ) -> Publication:
        """Send the engines new weights, as the next version.

        For a sharded model, every rank calls this. For any other, one rank does.

        Args:
            weights: A torch or peft model, a state dict, or the folder of a checkpoint or a LoRA adapter. The `sim`
                engine also takes None. docs/weights.md has the details of each.
            step: The number of the last step that these weights were trained on, or 0 for none. Pacing counts from it.
            wait: Whether to wait until the engines have loaded the weights, as `Publication.wait` does. Otherwise the
                call returns once they are sent, and the model may change again.
            timeout: The most seconds for each wait: for an engine to start, for evals that are due, and for the load.
                None is no limit.
            **how: The options of `Delivery`.

        Raises:
            InputError: The weights do not fit the engines' model or are not finite. Nothing is published.
            UnavailableError: The transport cannot write the weights.
            WaitTimeoutError: One of the waits ran out. Unless it was the load, nothing is published.
        """
        # The state dict is taken on the caller's thread, which has the trainer's current GPU.
        call = PublishCall(weights, step)
        outcome = self._bridge.run(self._inner._publisher.publish(call, timeout, how))
        publication = Publication(self._inner._publication(call, outcome), self._bridge)
        if wait:
            publication.wait(timeout)
        return publication

    def evaluations(self, *, wait: bool = True, timeout: float | None = None) -> list[Evaluation]:
        """Return the scores of every eval so far, oldest first.

        Args:
            wait: Whether to wait first for the evals that are due.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. The evals go on.
        """
        return self._bridge.run(self._inner.evaluations(wait=wait, timeout=timeout))

    def new_eval_metrics(self, *, wait: bool = False, timeout: float | None = None) -> list[dict[str, float]]:
        """Return the evals that have finished since the last call, as a flat dict of floats for each step, in order.

        A dict has its step as `eval/step`, and scores such as `eval/gsm8k/pass@8`. A connection's first call returns
        all earlier evals too, so a restarted trainer misses none. Later calls read only what is new.

        Args:
            wait: Whether to wait first for the evals that are due, as a trainer does after its last step.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. The evals go on, and a later call returns them.
        """
        return self._bridge.run(self._inner.new_eval_metrics(wait=wait, timeout=timeout))

    def for_trl(
        self,
        *,
        reward_funcs: Sequence[Any] = (),
        callbacks: Sequence[Any] = (),
        replay: bool = True,
        **how: Unpack[Delivery],
    ) -> dict[str, Any]:
        """Return keyword arguments that make TRL's `GRPOTrainer` train from this run and publish its weights.

        It needs the `trl` extra, and a run that was connected by a config with a `training` section. [Our own
        `GRPOTrainer`](trl.md) does more.

        Args:
            reward_funcs: TRL reward functions to add to the run's reward. They get the tasks' messages as `prompts`,
                and also `reference` and `task_id`.
            callbacks: Further callbacks for the trainer.
            replay: As in `Reader.load_state_dict`, for a trainer that resumes from a checkpoint. One that has no
                checkpoint never replays.
            **how: The options of `Delivery`, for every publication.
        """
        from rollstream.integrations.trl.unmodified import trainer_arguments

        return trainer_arguments(self, reward_funcs, callbacks, how, replay)

    def scale(self, runners: int) -> None:
        """Set the number of runners until the run is started again. The call does not wait for the change.

        Args:
            runners: The new number, 0 or more. A runner that is removed first finishes the samples that it has.
        """
        self._bridge.run(self._inner.scale(runners))

    def call_runners(self, name: str, *args: Any, timeout: float = 60) -> RunnerCall:
        """Call a function on every runner, and return without waiting for the answers.

        Args:
            name: The function's name under `runners.calls` in the config.
            *args: The function's arguments, which must be JSON values.
            timeout: The most seconds for each runner to answer. A runner that takes longer gets an `Answer` with an
                `error`.
        """
        return RunnerCall(self._bridge.run(self._inner.call_runners(name, *args, timeout=timeout)), self._bridge)

    def status(self) -> dict[str, Any]:
        """Return what `rollstream status --json` prints. docs/monitoring.md describes it."""
        return self._bridge.run(self._inner.status())

    def close(self) -> None:
        """Close the connection, and stop the services if `start` started them. A second call does nothing."""
        if not self._bridge.closed:
            try:
                self._bridge.run(self._inner.close())
            finally:
                self._bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
