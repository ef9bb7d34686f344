"""Feeds an unmodified TRL `GRPOTrainer` from a run.

The run owns the tasks, so TRL gets a data set of empty prompts. Each time that it asks for completions, it gets the
run's next step.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Unpack

from datasets import Dataset
from transformers import TrainerCallback

from rollstream.client.reader import Reader
from rollstream.client.step import Step
from rollstream.config import Config
from rollstream.errors import InputError, RollstreamError
from rollstream.util import formats
from rollstream.weights.publisher import Delivery
from rollstream.weights.sources.ranks import is_sharded
from rollstream.wire import Experience, Group
from rollstream.wire.experience import ROUTED_EXPERTS

log = logging.getLogger(__name__)

_PLACEHOLDER_PROMPTS = 1 << 16
_STATE_KEY = "rollstream"


class TrainedRun(Protocol):
    """The part of `rollstream.Run` that the trainer uses."""

    config: Config | None

    def reader(self, name: str, rank: int, world_size: int) -> Reader: ...

    def publish_weights(self, weights: Any, *, step: int, **how: Unpack[Delivery]) -> object: ...


def trainer_arguments(
    run: TrainedRun,
    reward_funcs: Sequence[Callable[..., Any]],
    callbacks: Sequence[Any],
    how: Delivery,
    replay: bool = True,
) -> dict[str, Any]:
    """Return the keyword arguments for `GRPOTrainer`. See `Run.for_trl`."""
    callback = _RunCallback(run, how, needs_rewards=not reward_funcs, replay=replay)
    return {
        "train_dataset": Dataset.from_dict({"prompt": [""] * _PLACEHOLDER_PROMPTS}),
        "rollout_func": callback.rollout,
        "reward_funcs": [rollstream, *(map(_skipping_padding, reward_funcs))],
        "callbacks": [callback, *callbacks],
    }


def rollstream(run_reward: list[float | None], **_: Any) -> list[float | None]:
    """Pass the run's rewards on to TRL, which logs them under this function's name."""
    return run_reward


def _skipping_padding(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's reward function, so that it gets the tasks' messages as its prompts and no padding rows."""

    def score(**columns: Any) -> list[float | None]:
        columns["prompts"], count = columns["messages"], len(columns["task_id"])
        real = [row for row, task_id in enumerate(columns["task_id"]) if task_id is not None]
        rows = {
            name: [c[row] for row in real] for name, c in columns.items() if isinstance(c, list) and len(c) == count
        }
        scores = dict(zip(real, function(**columns | rows), strict=True)) if real else {}
        return [scores.get(row) for row in range(count)]

    score.__name__ = getattr(function, "__name__", type(function).__name__)
    return score


class _RunCallback(TrainerCallback):  # type: ignore[misc]
    """The trainer callback that reads steps, publishes weights and saves the reader's state in TRL's checkpoints."""

    _reader: Reader
    _steps: Iterator[Step]

    def __init__(self, run: TrainedRun, how: Delivery, needs_rewards: bool, replay: bool) -> None:
        self._run, self._how, self._needs_rewards, self._replay = run, how, needs_rewards, replay
        self._step: Step | None = None
        self._warned_of: set[str] = set()
        self._trained = 0
        """The number of the last step that TRL has finished training on."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if not (training := self._run.config and self._run.config.training):
            raise InputError("for_trl needs a run that was connected by a config with a `training` section")
        if args.use_vllm or args.max_steps < 1:
            raise InputError(
                "for_trl needs GRPOConfig(use_vllm=False) and `max_steps`: the run has the engines and tasks"
            )
        passes = args.steps_per_generation * args.num_iterations
        self._updates_per_step, rest = divmod(passes, args.gradient_accumulation_steps)
        if rest:
            raise InputError("steps_per_generation * num_iterations must be a multiple of gradient_accumulation_steps")
        saved = state.stateful_callbacks.get(_STATE_KEY)
        if state.global_step and not saved:
            raise InputError("this checkpoint was not saved under for_trl, so it does not say which steps it has seen")
        self._sync_every, self._trained = training.sync_every, saved["step"] if saved else 0
        self._reader = self._run.reader(training.reader, args.process_index, args.world_size)
        # A trainer with no checkpoint is a new experiment, to which an earlier one's rollouts would give a false curve.
        self._reader.load_state_dict(saved, replay=self._replay and bool(saved))
        state.stateful_callbacks[_STATE_KEY] = saved or {"format": formats.READER_STATE.version, "step": 0}
        self._publish(args, model)
        self._steps = self._reader.steps()
        if not self._advance(args, model):
            raise RollstreamError(f"the run has no step after {self._trained}: its data has ended")

    def _advance(self, args: Any, model: Any) -> bool:
        """Read the next step, and return whether there is one. By the time TRL asks for it, it is too late to stop.

        A step with no token to train on is passed over, since TRL's optimiser would move the weights even so.
        """
        while (step := next(self._steps, None)) and not step.total_tokens:
            self._trained = step.number
            if self._trained % self._sync_every == 0:
                self._publish(args, model)
            step.ack()
        self._step = step
        return self._step is not None

    def _publish(self, args: Any, model: Any) -> None:
        if args.process_index == 0 or is_sharded(model):
            self._run.publish_weights(model, step=self._trained, **self._how)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self._step and state.global_step % self._updates_per_step == 0:
            self._trained = self._step.number
            # A later callback may yet ask for a checkpoint, which must not carry the previous step's reader state.
            state.stateful_callbacks[_STATE_KEY] = {"format": formats.READER_STATE.version, "step": self._trained}
            if self._trained % self._sync_every == 0 or control.should_training_stop:
                self._publish(args, model)
            self._step.ack()
            if not control.should_training_stop and not self._advance(args, model):
                control.should_training_stop, control.should_save = True, args.save_strategy != "no"
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Put the reader's state into TRL's own trainer_state.json, so that no checkpoint is without it."""
        if control.should_save:
            state.stateful_callbacks[_STATE_KEY] = self._reader.state_dict(step=self._trained)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Make the archive cover a checkpoint that a later callback asked for, which `on_epoch_end` did not see."""
        if "sealed_at" not in state.stateful_callbacks.get(_STATE_KEY, ()):
            state.stateful_callbacks[_STATE_KEY] = self._reader.state_dict(step=self._trained)

    def rollout(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Return this rank's share of the current step as TRL's completions, padded to the number of prompts."""
        if not trainer.model.training or not self._step:
            raise InputError("for_trl serves training only: evaluate with the run's `eval` section")
        size, groups = trainer.num_generations, self._step.groups
        if len(prompts) % size or len(groups) * size > len(prompts):
            raise InputError(
                f"this rank has {len(groups)} groups of step {self._step.number}, and TRL asks it for {len(prompts)} "
                f"completions in groups of {size}: make generation_batch_size groups_per_step * num_generations"
            )
        experiences = self._step.experiences
        for rule in sorted({rule for e in experiences for rule in _reshaped_by(e)} - self._warned_of):
            self._warned_of.add(rule)
            log.warning(
                "step %d has tokens that were sampled under %s, and TRL trains on them as if they were not, "
                "which biases its gradient: see 'Training on a reshaped distribution' in docs/engines.md",
                self._step.number,
                rule,
            )
        if ROUTED_EXPERTS not in self._warned_of and any(ROUTED_EXPERTS in e.input_arrays for e in experiences):
            self._warned_of.add(ROUTED_EXPERTS)
            log.warning("TRL does not replay expert routes, so engine.routed_experts has no effect on its training")
        padding = _padding_row(trainer.processing_class.eos_token_id)
        rows: list[dict[str, Any]] = []
        for group in groups:
            self._check(group, size, trainer.args.temperature)
            rows += [_row(group, e) for e in group.experiences] + [padding] * (size - len(group.experiences))
        rows += [padding] * (len(prompts) - len(rows))
        return {name: [row[name] for row in rows] for name in padding}

    def _check(self, group: Group, size: int, temperature: float) -> None:
        """Raise if TRL would train wrongly on a group: for its size, images or temperature, or a missing reward."""
        task, experiences = f"task {group.task_id!r}", group.experiences
        if len(experiences) > size or len({experience.sample for experience in experiences}) < len(experiences):
            raise InputError(
                f"{task} has {len(experiences)} experiences, and TRL takes {size} samples with one experience each"
            )
        if any(experience.media for experience in experiences):
            raise InputError(
                f"{task} has images, and for_trl would train without their pixels: use a trainer that passes "
                'batch["media"] to the model, as examples/grpo/train.py does'
            )
        if other := {experience.sampling.temperature for experience in experiences} - {temperature}:
            raise InputError(f"{task} was sampled at temperature {min(other)}, and GRPOConfig has {temperature}")
        if self._needs_rewards and all(experience.reward is None for experience in experiences):
            raise InputError(f"{task} has no reward: set `reward` in the run's config, or give for_trl `reward_funcs`")


def _reshaped_by(experience: Experience) -> list[str]:
    """Return the rules besides the temperature that changed an experience's logprobs, which TRL's loss ignores."""
    sampling = experience.sampling
    rules = {
        "a constraint": experience.constrained.any(),
        "repetition_penalty": sampling.repetition_penalty != 1,
        "min_p": sampling.min_p,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p < 1,
    }
    return [rule for rule, applied in rules.items() if applied]


def _row(group: Group, experience: Experience) -> dict[str, Any]:
    return {
        "prompt_ids": experience.prompt_ids.tolist(),
        "completion_ids": experience.response_ids.tolist(),
        "logprobs": experience.logprobs.tolist(),
        "env_mask": experience.action_mask.astype(int).tolist(),
        "run_reward": experience.reward,
        "reference": group.task.reference,
        "messages": group.task.messages,
        "task_id": group.task_id,
    }


def _padding_row(token: int) -> dict[str, Any]:
    """Return a row with no reward and no token to train on, to fill the batch after a short step or a partial group."""
    tokens = {"prompt_ids": [token], "completion_ids": [token], "logprobs": [0.0], "env_mask": [0]}
    return tokens | dict.fromkeys(("run_reward", "reference", "messages", "task_id"))
