"""Submits the batches of verl's data loader to the run, and reads them back as steps.

The run's step N is the batch `verl-N`. The loader runs ahead of training, so a checkpoint gets the state that it had
just after the last batch that was read back. A resumed trainer then draws the same later batches and submits them under
the same ids, which adds nothing to a run that has them.
"""

import copy
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rollstream.client.run import Run
from rollstream.client.step import Step
from rollstream.config import TrainingConfig
from rollstream.errors import BatchConflictError, InputError, RollstreamError, WaitTimeoutError
from rollstream.integrations.verl.rows import Row, RowTasks
from rollstream.wire import Group

log = logging.getLogger(__name__)

_RESUBMIT_AFTER = 120.0
"""The seconds of waiting for a step after which its batch is submitted again."""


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
        self._drawn: dict[int, _Drawn] = {}
        self._loader_state: dict[str, Any] = {}

    def restore(self, state: dict[str, Any] | None, *, replay: bool) -> None:
        """Go on from a reader's state, or with None from the run's start. The loader and model are restored by now."""
        self.reader.load_state_dict(state, replay=replay)
        self.number = self._published = state["step"] if state else 0
        self._publish(self.number)

    def read(self, steps_left: int) -> tuple[Step, list[Group], list[Row]]:
        """Return the next step, with the groups and the rows of its batch.

        `steps_left` counts this step, and bounds the read-ahead.
        """
        window = min((self._training.max_staleness or 0) + self._training.sync_every, steps_left)
        if not (step := self._await_step(range(self.number + 1, self.number + 1 + window))):
            raise RollstreamError(f"the run's data has ended before step {self.number + 1}")
        if others := {group.batch_id for group in step.groups} - set(map(_batch_id, range(1, step.number + 1))):
            raise InputError(f"step {step.number} is the batch {min(others)!r}: only verl may submit to this run")
        groups = [group for group in step.groups if group.batch_id == _batch_id(step.number)]
        if late := len(step.groups) - len(groups):
            log.warning("step %d has %d retried tasks of earlier steps, which are left out", step.number, late)
        self._step, self.number = step, step.number
        rows, self._loader_state = self._drawn.pop(step.number)
        return step, groups, rows

    def _await_step(self, window: range) -> Step | None:
        # A crash of Redis can lose the last batches, so all that are unread are submitted each time, in their order.
        while True:
            for number in window:
                self._submit(number)
            with suppress(WaitTimeoutError):
                return next(self.reader.steps(_RESUBMIT_AFTER), None)

    def _submit(self, number: int) -> None:
        if number not in self._drawn:
            self._drawn[number] = _Drawn(self._next_rows(), copy.deepcopy(self._loader.state_dict()))
        try:
            self._run.submit(self._tasks.make(self._drawn[number].rows), _batch_id(number))
        except BatchConflictError:
            raise InputError(
                f"the run already has other tasks for step {number}: verl's data, batch size, `rollout.n` or sampling "
                f"has changed. Change it back, or go on in a new run (`rollstream fork --step {self.number}`), or "
                "start over (`rollstream up --fresh`, with no checkpoint)"
            ) from None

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
