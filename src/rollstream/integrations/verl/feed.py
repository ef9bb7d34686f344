"""Submits the batches of verl's data loader to the run, and reads them back as steps.

The run's step N is the batch `verl-N`. The loader runs ahead of training, so a checkpoint gets the state that it had
just after the last batch that was read back. A resumed trainer then draws the same later batches and submits them under
the same ids, which adds nothing to a run that has them.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from rollstream.client.run import Run
from rollstream.client.step import Step
from rollstream.config import TrainingConfig
from rollstream.errors import InputError, RollstreamError
from rollstream.integrations.verl.rows import Row, RowTasks


class _Drawn(NamedTuple):
    rows: list[Row]
    loader_state: dict[str, Any]


class VerlFeed:
    """The trainer's side of the run: its tasks, its reader and the pace of its publications."""

    def __init__(
        self,
        run: Run,
        training: TrainingConfig,
        tasks: RowTasks,
        loader: Any,
        next_rows: Callable[[], list[Row]],
        publish: Callable[[int], None],
    ) -> None:
        """`next_rows` draws a batch from `loader`. `publish` sends the trainer's weights as those of a step."""
        self._run, self._training, self._tasks = run, training, tasks
        self._loader, self._next_rows, self._publish = loader, next_rows, publish
        self.reader = run.reader(training.reader)
        self.number = 0
        """The last step that was read."""
        self._published = 0
        self._submitted: dict[int, _Drawn] = {}
        self._loader_state: dict[str, Any] = {}

    def restore(self, state: dict[str, Any] | None, *, replay: bool) -> None:
        """Go on from a reader's state, or with None from the run's start. The loader and model are restored by now."""
        self.reader.load_state_dict(state, replay=replay and state is not None)
        self.number = self._published = state["step"] if state else 0
        self._steps = self.reader.steps()
        self._publish(self.number)

    def read(self, steps_left: int) -> tuple[Step, list[Row]]:
        """Return the next step and the rows of its batch. `steps_left` counts this one, and bounds the read-ahead."""
        window = min((self._training.max_staleness or 0) + self._training.sync_every, steps_left)
        for number in range(self.number + 1, self.number + 1 + window):
            if number not in self._submitted:
                self._submit(number)
        if not (step := next(self._steps, None)):
            raise RollstreamError(f"the run's data has ended before step {self.number + 1}")
        if others := {group.batch_id for group in step.groups} - {_batch_id(step.number)}:
            raise InputError(f"step {step.number} is the batch {min(others)!r}: only verl may submit to this run")
        self._step, self.number = step, step.number
        rows, self._loader_state = self._submitted.pop(step.number)
        return step, rows

    def _submit(self, number: int) -> None:
        rows = self._next_rows()
        try:
            self._run.submit(self._tasks.make(rows), _batch_id(number))
        except InputError as error:
            if "other content" not in str(error):
                raise
            raise InputError(
                f"the run already has other tasks for step {number}: verl's data, batch size, `rollout.n` or sampling "
                f"has changed. Change it back, or go on in a new run (`rollstream fork --step {self.number}`), or "
                "start over (`rollstream up --fresh`)"
            ) from None
        self._submitted[number] = _Drawn(rows, copy.deepcopy(self._loader.state_dict()))

    def finish(self) -> None:
        """Acknowledge the last step that was read, after publishing the weights if that is due."""
        if self.number - self._published >= self._training.sync_every:
            self.publish()
        self._step.ack()

    def publish(self) -> None:
        """Publish the trainer's weights, unless the run has them."""
        if self._published != self.number:
            self._publish(self.number)
            self._published = self.number

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state as of the last step that was read. verl calls this in place of the loader's."""
        return self._loader_state


def _batch_id(step: int) -> str:
    return f"verl-{step}"
