"""TRL's `GRPOTrainer`, with its rollouts from a run: when it connects, reads a step, evaluates and checkpoints."""

import inspect
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

import transformers
import trl
from accelerate.utils import broadcast_object_list
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from rollstream.client.run import Run
from rollstream.config.root import workflow_named
from rollstream.errors import InputError, RollstreamError
from rollstream.integrations.trl import checkpoints
from rollstream.integrations.trl.connection import Purpose, RunSource
from rollstream.integrations.trl.dataset import DatasetFeeder, GenerationBatches, Row
from rollstream.integrations.trl.prompts import add_end_of_turn, check_ends, check_prompts
from rollstream.integrations.trl.rewards import task_rows
from rollstream.integrations.trl.rollouts import Rollouts, log_metrics, placeholder_dataset, rollouts_of, rows_of
from rollstream.integrations.trl.scoring import RolloutTrainer
from rollstream.integrations.trl.settings import NO_EVAL_UNDER_COLOCATE, check_supported

_EVAL_NAME = "eval_dataset"


class GRPOTrainer(RolloutTrainer):
    """TRL's `GRPOTrainer`, whose rollouts come from a run. It takes all of TRL's arguments, and `run`.

    Args:
        run: The path of a run's config, or a `Run`. For a path, `train` and `evaluate` join the run if it is up, and
            otherwise start it and stop it again.
    """

    _buffered_inputs: checkpoints.MicroBatches | None

    def __init__(self, *positional: Any, run: str | os.PathLike[str] | Run, **named: Any) -> None:
        given = inspect.signature(trl.GRPOTrainer).bind(*positional, **named).arguments
        self._source = RunSource(run, given["model"])
        config, dataset = self._source.config, given.get("train_dataset")
        if given.get("args") is None:
            given["args"] = trl.GRPOConfig(f"{Path(config.engine.model).name}-GRPO")
        check_supported(given["args"], config, given)
        self._has_dataset = dataset is not None
        self._is_trls_episode = workflow_named(config, None) == "chat" or bool(given.get("tools"))
        """Whether an episode of the data set is what TRL would make of it, and not a workflow's."""
        run_scores = bool(config.reward) or not self._is_trls_episode
        given["train_dataset"] = placeholder_dataset() if dataset is None else dataset
        super().__init__(given, adds_run_reward=run_scores or dataset is None)
        if dataset is None:
            add_end_of_turn(self)
        self._source.dictate(self, dataset, with_columns=run_scores)
        self._feeder: DatasetFeeder | None = None
        self._resumed_from: Path | None = None
        self._checked_modes: set[str] = set()

    def train(self, resume_from_checkpoint: str | bool | None = None, *positional: Any, **named: Any) -> Any:
        """Train as TRL does. `resume_from_checkpoint=True` passes over a checkpoint that a kill has cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_complete(self.args.output_dir)
            if not resume_from_checkpoint:
                raise ValueError(f"there is no complete checkpoint in {self.args.output_dir}")
        self._resumed_from = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        self._batches, self._buffered_inputs, self._has_begun = GenerationBatches(self), None, False
        with self._connected("resume" if resume_from_checkpoint else "begin"), ExitStack() as self._while_training:
            return super().train(resume_from_checkpoint, *positional, **named)

    def evaluate(self, *positional: Any, **named: Any) -> Any:
        """Evaluate as TRL does, with the run's engines on the trainer's present weights."""
        with self._evaluating():
            return super().evaluate(*positional, **named)

    def predict(self, *positional: Any, **named: Any) -> Any:
        """Predict as TRL does, with the run's engines on the trainer's present weights."""
        with self._evaluating():
            return super().predict(*positional, **named)

    @contextmanager
    def _connected(self, purpose: Purpose) -> Iterator[None]:
        with self._source.opened(self, purpose) as (run, tasks, _):
            self._callback.attach(run)
            tasks.template.tools = self._tool_loop.schemas if self._tool_loop else []
            with self._tool_loop.serving(run) if self._tool_loop else nullcontext():
                yield

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        if self._source.config.engine.colocate:
            raise InputError(NO_EVAL_UNDER_COLOCATE)
        with nullcontext() if self._source.is_open else self._connected("evaluate"):
            step = 0 if self._source.connection.is_temporary else None
            self._callback.publish(self.args, self.state, self.model, step)
            self.accelerator.wait_for_everyone()
            (tag,) = broadcast_object_list([secrets.token_hex(4)])
            # The run counts the batches of this form as one eval.
            parts = count(self.args.process_index, self.args.world_size)
            self._eval_batch_ids = (f"{_EVAL_NAME}-{tag}/{part}" for part in parts)
            yield

    def _run_epoch(self, *positional: Any, **named: Any) -> None:
        if not self._has_begun:
            self._has_begun = True
            if self.state.global_step >= self.state.max_steps or not self._begin():
                self.control.should_training_stop = True
                return
        super()._run_epoch(*positional, **named)
        if self.control.should_training_stop:
            self._log_evals(wait=True)

    def _begin(self) -> bool:
        """Start feeding, take up any step that the checkpoint is in the middle of, and return whether there is one."""
        args, callback, (run, tasks, _) = self.args, self._callback, self._source.connection
        if self._has_dataset and args.process_index == 0:
            self._feeder = DatasetFeeder(run, self, tasks, callback.trained, callback.passes)
            self._while_training.enter_context(self._feeder.feeding())
        self.accelerator.wait_for_everyone()
        # TRL sets its own count of passes anew unless it has micro-batches. It groups rows into updates by it.
        self._step = callback.trained * args.steps_per_generation * args.num_iterations + callback.passes
        self._buffered_inputs = []
        step = callback.read(args, self.state, self.model)
        self._check_feeder()
        if step and callback.passes and self._resumed_from:
            if step.lost:
                raise InputError(
                    f"{self._resumed_from} is from the middle of step {step.number}, of which a repair has found "
                    "groups lost: take a checkpoint from the end of a step"
                )
            rows = args.per_device_train_batch_size * args.steps_per_generation
            self._rollouts_by_mode["train"] = rollouts_of(step, self, rows)
            self._buffered_inputs = checkpoints.load_micro_batches(self._resumed_from, args)
        if not step and not self.state.global_step:
            raise RollstreamError(
                "the run's data ended before any step had a token to train on: see `rollstream dead list`"
            )
        return bool(step)

    def _check_feeder(self) -> None:
        if self._feeder:
            self._feeder.check()

    def _maybe_log_save_evaluate(self, *positional: Any, **named: Any) -> None:
        super()._maybe_log_save_evaluate(*positional, **named)
        self._log_evals(wait=False)
        # The wait for the next step comes last, so that the engines generate it while the checkpoint is written.
        self._callback.stop_at_end_of_data(self.args, self.state, self.control, self.model)
        self._check_feeder()

    def _log_evals(self, *, wait: bool) -> None:
        """Log the run's evals that have finished, under TRL's prefix for them."""
        if not self._source.config.eval:
            return
        for metrics in self._source.connection.run.new_eval_metrics(wait=wait):
            row = {
                f"eval_{key.removeprefix('eval/')}": value for key, value in metrics.items() if _EVAL_NAME not in key
            }
            # A connection gets all the earlier evals too, which the checkpoint's log may have.
            if len(row) > 1 and not any(row.items() <= entry.items() for entry in self.state.log_history):
                transformers.Trainer.log(self, row)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._callback.save_position(self.state)
        if self._callback.step and self._callback.passes:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            checkpoints.save_micro_batches(folder, self.args, self._buffered_inputs or [])
            self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)

    def _generate_and_score_completions(self, inputs: list[Row]) -> dict[str, Any]:
        is_eval = self._mode == "eval"
        rollouts, rows = (self._evaluated(inputs), inputs) if is_eval else self._next_step(inputs)
        if self._is_trls_episode:
            check_ends(self, rollouts)
            if (self._has_dataset or is_eval) and self._mode not in self._checked_modes:
                check_prompts(
                    self, self._source.config, rows, rollouts, are_old=not is_eval and bool(self._resumed_from)
                )
                self._checked_modes.add(self._mode)
        return self._score(rollouts, rows)

    def _next_step(self, inputs: list[Row]) -> tuple[Rollouts, list[Row]]:
        """Return this rank's rollouts of the step to train on and their rows, as many as TRL's own `inputs`."""
        if step := self._callback.read(self.args, self.state, self.model):
            log_metrics(step, self)
        rollouts = rollouts_of(step, self, len(inputs))
        real = list(filter(None, rollouts))
        found = iter([self._batches.row_of(one.group) for one in real] if self._has_dataset else task_rows(real))
        rows = [next(found) if rollout else {} for rollout in rollouts]
        # A padding row only has to have the others' form.
        like = next(filter(None, rows), inputs[0])
        return rollouts, [row or dict(like) for row in rows]

    def _evaluated(self, rows: list[Row]) -> Rollouts:
        """Return a rollout for each row of an eval batch, in which TRL has already repeated each prompt."""
        run, maker, _ = self._source.connection
        tasks = [maker.task(row, 1, "a row of eval_dataset") for row in rows]
        batch = run.submit(tasks, next(self._eval_batch_ids), kind="eval")
        groups = {int(group.task_id): group for group in batch.groups()}
        if failed := next((outcome for outcome in batch.outcomes() if outcome.outcome != "evaluated"), None):
            raise RollstreamError(f"a row of eval_dataset is {failed.outcome}: {failed.reason}")
        return [rows_of(groups[index], 1, self.temperature)[0] for index in range(len(rows))]
