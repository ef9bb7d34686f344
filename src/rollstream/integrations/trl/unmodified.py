"""`Run.for_trl`: the arguments that make TRL's own `GRPOTrainer` train on a run.

The run owns the tasks, so TRL gets a data set of empty prompts. TRL's forward pass sees one sequence of text for each
sample, and corrects no gap to the sampler.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from rollstream.errors import InputError, RollstreamError
from rollstream.integrations.trl.callback import RunCallback, TrainedRun
from rollstream.integrations.trl.rewards import RUN_REWARD, check_scored, skipping_padding
from rollstream.integrations.trl.rollouts import (
    experiences_in,
    log_metrics,
    placeholder_dataset,
    reshaped_by,
    rollouts_of,
    token_columns,
)
from rollstream.weights.publisher import Delivery
from rollstream.wire.experience import ROUTED_EXPERTS

log = logging.getLogger(__name__)

_REMEDY = "use rollstream.integrations.trl.GRPOTrainer"


def trainer_arguments(
    run: TrainedRun, reward_funcs: Sequence[Callable[..., Any]], callbacks: Sequence[Any], how: Delivery, replay: bool
) -> dict[str, Any]:
    """Return the keyword arguments for `GRPOTrainer`. See `Run.for_trl`."""

    def run_reward(run_reward: list[float | None], **_: Any) -> list[float | None]:
        return run_reward

    run_reward.__name__ = RUN_REWARD
    callback = _RolloutCallback(run, how, replay, needs_rewards=not reward_funcs)
    return {
        "train_dataset": placeholder_dataset(),
        "rollout_func": callback.rollout,
        "reward_funcs": [run_reward, *map(_on_tasks, reward_funcs)],
        "callbacks": [callback, *callbacks],
    }


def _on_tasks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's reward function, so that it gets the tasks' messages as its prompts and no padding rows."""

    def score(**columns: Any) -> Any:
        is_real = [task_id is not None for task_id in columns["task_id"]]
        return skipping_padding(function, is_real, None)(**columns | {"prompts": columns["messages"]})

    score.__name__ = getattr(function, "__name__", type(function).__name__)
    return score


class _RolloutCallback(RunCallback):
    """The callback that also is TRL's `rollout_func`."""

    def __init__(self, run: TrainedRun, how: Delivery, replay: bool, needs_rewards: bool) -> None:
        super().__init__(how, replay)
        self.attach(run)
        self._needs_rewards = needs_rewards
        self._warned_of: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if args.use_vllm or args.max_steps < 1:
            raise InputError(
                "for_trl needs GRPOConfig(use_vllm=False) and `max_steps`: the run has the engines and tasks"
            )
        super().on_train_begin(args, state, control, model)
        if not self.read(args, state, model):
            raise RollstreamError(f"the run has no step after {self.trained}: its data has ended")

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        super().on_step_end(args, state, control, model)
        self.stop_at_end_of_data(args, state, control, model)
        if control.should_save:
            self.save_position(state)

    def rollout(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Return this rank's rows of the current step as TRL's completions."""
        if not trainer.model.training:
            raise InputError(f"for_trl serves training only: evaluate with the run's `eval` section, or {_REMEDY}")
        if step := self.read(trainer.args, trainer.state, trainer.model):
            log_metrics(step, trainer)
        rollouts = rollouts_of(step, trainer, len(prompts))
        for rollout in filter(None, rollouts):
            task = f"task {rollout.group.task_id!r}"
            if len(rollout.experiences) > 1:
                raise InputError(f"a sample of {task} has several experiences, and for_trl takes one: {_REMEDY}")
            if rollout.experiences[0].media:
                raise InputError(f"{task} has images, and for_trl would train without their pixels: {_REMEDY}")
        if self._needs_rewards:
            check_scored(rollouts)
        for experience in experiences_in(rollouts):
            for rule in reshaped_by(experience):
                self._warn_once(
                    f"some tokens were sampled under {rule}, and TRL trains on them as if they were not, which biases "
                    "its gradient: see 'Training on a reshaped distribution' in docs/engines.md"
                )
            if ROUTED_EXPERTS in experience.input_arrays:
                self._warn_once(f"TRL does not replay expert routes, so engine.routed_experts has no effect: {_REMEDY}")
        tasks = [rollout and rollout.group.task for rollout in rollouts]
        return token_columns(rollouts, trainer._tokenizer.eos_token_id) | {
            "run_reward": [rollout and rollout.reward for rollout in rollouts],
            "reference": [task and task.reference for task in tasks],
            "messages": [task and task.messages for task in tasks],
            "task_id": [task and task.id for task in tasks],
        }

    def _warn_once(self, text: str) -> None:
        if text not in self._warned_of:
            self._warned_of.add(text)
            log.warning("%s", text)
