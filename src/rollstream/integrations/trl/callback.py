"""Keeps a TRL trainer in step with a run: reads its steps, publishes weights, and checkpoints the reader.

A step of the run is one of TRL's generation batches. TRL trains on it for `steps_per_generation * num_iterations`
passes, each a forward and a backward pass on one micro-batch, whichever of them end in an update of the weights.
"""

import logging
from collections.abc import Iterator
from typing import Any, Protocol, Unpack

from transformers import TrainerCallback

from rollstream.client.reader import Reader
from rollstream.client.step import Step
from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.integrations.trl.adapters import publishable
from rollstream.util import formats
from rollstream.weights.publisher import Delivery
from rollstream.weights.sources.ranks import is_sharded

log = logging.getLogger(__name__)

_CAUSES = "`rollstream status` counts the tasks that were filtered, and `rollstream dead list` has those that failed"
_READER_KEY, _PASSES_KEY = "rollstream", "rollstream_passes"
"""The keys of `TrainerState.stateful_callbacks`, which TRL saves in a checkpoint's trainer_state.json."""


class TrainedRun(Protocol):
    """The part of `rollstream.Run` that the callback uses."""

    config: Config | None

    def reader(self, name: str, rank: int, world_size: int) -> Reader: ...

    def publish_weights(self, weights: Any, *, step: int, **how: Unpack[Delivery]) -> object: ...


class RunCallback(TrainerCallback):  # type: ignore[misc]
    """The trainer callback for one run. Its owner calls `read` whenever it needs a step."""

    _run: TrainedRun
    _reader: Reader
    _steps: Iterator[Step]

    def __init__(self, how: Delivery, replay: bool) -> None:
        self._how, self._replay = how, replay
        self.step: Step | None = None
        """The step that TRL is training on."""
        self.trained = 0
        """The number of the last step that TRL has finished training on."""
        self.passes = 0
        """The passes that TRL has made over `step`."""
        self._published: tuple[int, int] | None = None

    def attach(self, run: TrainedRun) -> None:
        """Use this connection from now on. Its engines may have any weights."""
        self._run, self._published = run, None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if not (training := self._run.config and self._run.config.training):
            raise InputError("TRL needs a run that was connected by a config with a `training` section")
        saved = state.stateful_callbacks.get(_READER_KEY)
        if state.global_step and not saved:
            raise InputError(
                "this checkpoint was not saved under rollstream, so it does not say which steps it has seen: to train "
                "its weights further, pass its folder as the model"
            )
        self._sync_every, self._passes_per_step = training.sync_every, args.steps_per_generation * args.num_iterations
        self.step, self.trained, self._published = None, saved["step"] if saved else 0, None
        passes = state.stateful_callbacks.get(_PASSES_KEY, state.global_step * args.gradient_accumulation_steps)
        self.passes = passes % self._passes_per_step
        self._reader = self._run.reader(training.reader, args.process_index, args.world_size)
        # A trainer with no checkpoint is a new experiment, to which an earlier one's rollouts would give a false curve.
        self._reader.load_state_dict(saved, replay=self._replay and bool(saved))
        # Any rank may be the one that takes the run back, which abandons the weights that were published before.
        args.distributed_state.wait_for_everyone()
        self._note_position(state)
        self.publish(args, state, model)
        self._steps = self._reader.steps()

    def read(self, args: Any, state: Any, model: Any) -> Step | None:
        """Return the step to train on, waiting for the next if need be, or None at the end of the data.

        A step with no token to train on is passed over, since TRL's optimiser would move the weights even so.
        """
        while not self.step and (step := next(self._steps, None)):
            self.step = step
            if not step.total_tokens:
                if args.process_index == 0:
                    log.warning("step %d has no token to train on, and makes no update: %s", step.number, _CAUSES)
                self._finish(step, args, state, model)
        return self.step

    def stop_at_end_of_data(self, args: Any, state: Any, control: Any, model: Any) -> None:
        """Read the next step, and stop the trainer if there is none. When TRL asks for it, it is too late to stop."""
        if not control.should_training_stop and not self.read(args, state, model):
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"
            if args.process_index == 0:
                log.warning("the run's data has ended, after %d of %d updates", state.global_step, state.max_steps)

    def publish(self, args: Any, state: Any, model: Any, step: int | None = None) -> None:
        """Send the engines the weights, as those of `step` or else of `trained`, unless they have them.

        Every rank calls this.
        """
        step = self.trained if step is None else step
        if self._published != (now := (state.global_step, step)):
            if args.process_index == 0 or is_sharded(model):
                with publishable(model, args.output_dir) as weights:
                    self._run.publish_weights(weights, step=step, **self._how)
            self._published = now

    def _finish(self, step: Step, args: Any, state: Any, model: Any, *, is_last: bool = False) -> None:
        self.step, self.trained, self.passes = None, step.number, 0
        if self.trained % self._sync_every == 0 or is_last:
            self.publish(args, state, model)
        step.ack()

    def _note_position(self, state: Any) -> None:
        """Keep the trainer's state up to date, since a later callback may ask for a checkpoint at any step."""
        state.stateful_callbacks[_READER_KEY] = {"format": formats.READER_STATE.version, "step": self.trained}
        state.stateful_callbacks[_PASSES_KEY] = self.passes

    def on_substep_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.passes += 1
        if self.step and self.passes == self._passes_per_step:
            self._finish(self.step, args, state, model, is_last=control.should_training_stop)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.on_substep_end(args, state, control, model)
        self._note_position(state)
        if control.should_save:
            self.save_position(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if control.should_training_stop:
            self.publish(args, state, model)
        if control.should_save:
            self.save_position(state)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.save_position(state)

    def save_position(self, state: Any) -> None:
        """Put the reader's whole state into the trainer's, once the archive has all that comes before it."""
        if (noted := state.stateful_callbacks[_READER_KEY])["step"] != self.trained or "sealed_at" not in noted:
            state.stateful_callbacks[_READER_KEY] = self._reader.state_dict(step=self.trained)
