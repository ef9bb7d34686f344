"""TRL's `GRPOTrainer`, with its rollouts from a run.

TRL keeps the rewards, the advantages and the loss. This subclass replaces where a generation batch comes from, and the
forward pass over it.
"""

import inspect
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import trl
from accelerate.utils import broadcast_object_list
from torch import Tensor
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from rollstream.client.run import Run
from rollstream.config.root import workflow_named
from rollstream.errors import RollstreamError
from rollstream.integrations.trl import checkpoints
from rollstream.integrations.trl.callback import RunCallback
from rollstream.integrations.trl.connection import RunSource
from rollstream.integrations.trl.dataset import DatasetFeeder, GenerationBatches, Row, TaskMaker
from rollstream.integrations.trl.forward import forward, support_of
from rollstream.integrations.trl.prompts import check_prompt
from rollstream.integrations.trl.rewards import (
    RUN_REWARD,
    check_scored,
    conversation_after_prompt,
    skipping_padding,
    task_rows,
)
from rollstream.integrations.trl.rollouts import (
    Rollouts,
    experiences_in,
    log_metrics,
    placeholder_dataset,
    reshaped_by,
    rollouts_of,
    rows_of,
    token_columns,
)
from rollstream.integrations.trl.settings import check_supported
from rollstream.integrations.trl.tools import ToolLoop

log = logging.getLogger(__name__)

_ROW = "rollout_index"
"""The name in TRL's batches of each row's index among the rollouts, which follows it through TRL's shuffling."""
_EVAL_NAME = "eval_dataset"


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's `GRPOTrainer`, whose rollouts come from a run. It takes all of TRL's arguments, and `run`.

    Args:
        run: The path of a run's config, or a `Run`. For a path, `train` and `evaluate` join the run if it is up, and
            otherwise start it and stop it again.
    """

    _buffered_inputs: checkpoints.MicroBatches | None

    def __init__(self, *positional: Any, run: str | os.PathLike[str] | Run, **named: Any) -> None:
        given = inspect.signature(trl.GRPOTrainer).bind(*positional, **named).arguments
        self._source = RunSource(run, given["model"])
        config = self._source.config
        if given.get("args") is None:
            given["args"] = trl.GRPOConfig(f"{Path(config.engine.model).name}-GRPO")
        check_supported(given["args"], config, given)
        self._has_dataset = given.get("train_dataset") is not None
        self._has_reward_funcs = bool(given.get("reward_funcs"))
        self._is_trls_episode = workflow_named(config, None) == "chat" or bool(given.get("tools"))
        """Whether an episode of the data set is what TRL would make of it, and not a workflow's."""

        def run_reward(**_: Any) -> list[float | None]:
            return [rollout.reward if rollout else None for rollout in self._rollouts]

        run_reward.__name__ = RUN_REWARD
        self._run_reward, self._callback = run_reward, RunCallback({}, replay=True)
        given["callbacks"] = [self._callback, *(given.get("callbacks") or ())]
        given["reward_funcs"] = given["reward_funcs"] if self._has_reward_funcs else [run_reward]
        given["train_dataset"] = given["train_dataset"] if self._has_dataset else placeholder_dataset()
        with _temporarily(given["args"], use_vllm=False, use_transformers_continuous_batching=False):
            super().__init__(**given)
        self.rollout_func = self._token_columns
        self._run_scores = bool(config.reward) or not self._is_trls_episode
        if self._has_reward_funcs and (self._run_scores or not self._has_dataset):
            self.reward_funcs: list[Any] = [*self.reward_funcs, run_reward]
            self.reward_func_names: list[str] = [*self.reward_func_names, RUN_REWARD]
            self.reward_processing_classes: list[Any] = [*self.reward_processing_classes, None]
            self.reward_weights: Tensor = torch.cat([self.reward_weights, torch.ones(1)])
        dataset = self.train_dataset if self._has_dataset else None
        self._source.dictate(self, dataset)
        self._tool_loop = ToolLoop(self) if self.tools else None

        self._is_open = False
        self._feeder: DatasetFeeder | None = None
        self._rollouts_by_mode: dict[str, Rollouts] = {"train": [], "eval": []}
        self._in_forward: Rollouts = []
        """The rows that the next forward pass is about."""
        self._eval_batch_ids: Iterator[str] = iter(())
        self._said: set[str] = set()
        """What has been warned of or checked, and need not be again."""

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _rollouts(self) -> Rollouts:
        return self._rollouts_by_mode[self._mode]

    def train(self, resume_from_checkpoint: str | bool | None = None, *positional: Any, **named: Any) -> Any:
        """Train as TRL does. `resume_from_checkpoint=True` passes over a checkpoint that a kill has cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_complete(self.args.output_dir)
            if not resume_from_checkpoint:
                raise ValueError(f"there is no complete checkpoint in {self.args.output_dir}")
        self._resumed_from = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        self._batches, self._buffered_inputs = GenerationBatches(self), None
        with self._connected(starts_over=not resume_from_checkpoint), ExitStack() as self._while_training:
            self._has_begun = False
            return super().train(resume_from_checkpoint, *positional, **named)

    def evaluate(self, *positional: Any, **named: Any) -> Any:
        """Evaluate as TRL does, with the run's engines on the trainer's present weights."""
        with self._connected(starts_over=False):
            self._callback.publish(self.args, self.state, self.model)
            self.accelerator.wait_for_everyone()
            (tag,) = broadcast_object_list([secrets.token_hex(4)])
            # The run counts the batches of this form as one eval.
            parts = count(self.args.process_index, self.args.world_size)
            self._eval_batch_ids = (f"{_EVAL_NAME}-{tag}/{part}" for part in parts)
            return super().evaluate(*positional, **named)

    @contextmanager
    def _connected(self, *, starts_over: bool) -> Iterator[None]:
        if self._is_open:
            yield
            return
        with self._source.opened(self, starts_over=starts_over) as (run, template), _temporarily(self, _is_open=True):
            self._run, self._tasks = run, TaskMaker(template, with_columns=self._run_scores)
            self._callback.attach(run)
            template.tools = self._tool_loop.schemas if self._tool_loop else []
            with self._tool_loop.serving(run) if self._tool_loop else nullcontext():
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
        args, callback = self.args, self._callback
        if self._has_dataset and args.process_index == 0:
            self._feeder = DatasetFeeder(self._run, self, self._tasks, callback.trained, callback.passes)
            self._while_training.enter_context(self._feeder.feeding())
        self.accelerator.wait_for_everyone()
        # TRL sets its own count of passes anew unless it has micro-batches.
        self._step, self._buffered_inputs = callback.passes, []
        step = callback.read(args, self.state, self.model)
        self._check_feeder()
        if step and callback.passes and self._resumed_from:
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
        for metrics in self._run.new_eval_metrics(wait=wait):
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
        if self._mode == "eval":
            rollouts, rows = self._evaluated(inputs), inputs
        else:
            if step := self._callback.read(self.args, self.state, self.model):
                log_metrics(step, self)
            rollouts = rollouts_of(step, self, len(inputs))
            real = list(filter(None, rollouts))
            found = iter([self._batches.row_of(one.group) for one in real] if self._has_dataset else task_rows(real))
            rows = [next(found) if rollout else {} for rollout in rollouts]
            # A padding row only has to have the others' form.
            like = next(filter(None, rows), inputs[0])
            rows = [row or dict(like) for row in rows]
        if not self._has_reward_funcs:
            check_scored(rollouts)
        self._rollouts_by_mode[self._mode] = self._in_forward = rollouts
        batch = super()._generate_and_score_completions(rows)
        # The images' inputs are left out, since the forward pass makes its own.
        kept = ("prompt_", "completion_", "tool_mask", "advantages", "num_items_in_batch")
        batch = {name: value for name, value in batch.items() if name.startswith(kept) or name.endswith("_logps")}
        return batch | {_ROW: torch.arange(len(rows))}

    def _evaluated(self, rows: list[Row]) -> Rollouts:
        """Return a rollout for each row of an eval batch, in which TRL has already repeated each prompt."""
        tasks = [self._tasks.task(row, 1, "a row of eval_dataset") for row in rows]
        batch = self._run.submit(tasks, next(self._eval_batch_ids), kind="eval")
        groups = {int(group.task_id): group for group in batch.groups()}
        if failed := next((outcome for outcome in batch.outcomes() if outcome.outcome != "evaluated"), None):
            raise RollstreamError(f"a row of eval_dataset is {failed.outcome}: {failed.reason}")
        return [rows_of(groups[index], 1, self.temperature)[0] for index in range(len(rows))]

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        self._check_first_prompt(prompts)
        with _temporarily(self, tools=[]):  # The tools have run already.
            prompt_ids, completion_ids, mask, completions, *rest = super()._generate(prompts)
        conversation = self._tool_loop.completion if self._tool_loop else conversation_after_prompt
        for index, rollout in enumerate(self._rollouts):
            if rollout and not isinstance(completions[index], str):
                completions[index] = conversation(rollout) or completions[index]
        if self._tool_loop:
            self._tool_loop.log_frequencies(self._rollouts, self._mode)
        return prompt_ids, completion_ids, mask, completions, *rest

    def _check_first_prompt(self, prompts: list[Any]) -> None:
        if (self._has_dataset or self._mode == "eval") and self._is_trls_episode and self._mode not in self._said:
            for prompt, rollout in zip(prompts, self._rollouts, strict=True):
                # The config's own settings for images win over the processor's.
                if rollout and not (rollout.experiences[0].media and self._source.config.engine.processor_kwargs):
                    check_prompt(self, prompt, rollout)
            self._said.add(self._mode)

    def _token_columns(self, *_: Any) -> dict[str, list[Any]]:
        """Return the rollouts for TRL, which takes a logprob of NaN for a token that it is not to correct."""
        columns = token_columns(self._rollouts, self._tokenizer.eos_token_id)
        if not self.vllm_importance_sampling_correction:
            return columns
        for index, rollout in enumerate(self._rollouts):
            if rollout and not (known := np.concatenate([support_of(e).known for e in rollout.experiences])).all():
                columns["logprobs"][index] = np.where(known, columns["logprobs"][index], np.nan).tolist()
                rules = " and ".join(dict.fromkeys(rule for e in rollout.experiences for rule in reshaped_by(e)))
                if rules not in self._said:
                    self._said.add(rules)
                    log.warning(
                        "some tokens were sampled under %s from a distribution that the trainer cannot reproduce, so "
                        "they get no importance correction: see 'Stale groups' in docs/trl.md",
                        rules,
                    )
        return columns

    def _calculate_rewards(self, *columns: Any) -> Tensor:
        """Return TRL's rewards of all ranks' rows, with NaN for padding, which TRL leaves out of its baselines."""
        is_real, functions = [bool(rollout) for rollout in self._rollouts], self.reward_funcs
        if not all(is_real):
            as_they_are = [f is self._run_reward or isinstance(f, torch.nn.Module) for f in functions]
            functions = [
                f if keep else skipping_padding(f, is_real, 0.0) for f, keep in zip(functions, as_they_are, strict=True)
            ]
        with _temporarily(self, reward_funcs=functions):
            rewards: Tensor = super()._calculate_rewards(*columns)
        everywhere = self.accelerator.gather(torch.tensor(is_real, dtype=torch.int8, device=rewards.device))
        return rewards.masked_fill(everywhere[:, None] == 0, torch.nan)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        self._in_forward = [self._rollouts[index] for index in inputs[_ROW].tolist()]
        # TRL applies its importance correction only under this flag.
        with _temporarily(self, use_vllm=True):
            return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        rollouts, size, step = self._in_forward, batch_size or len(input_ids), self._callback.step
        like = next(iter(experiences_in(self._rollouts)), step._like if step else None)
        # Only a step's first pass is sure to have the weights that were published.
        is_first = compute_entropy and self._mode == "train" and not self._callback.passes
        version = step._version if step and is_first else None
        parts = [
            forward(
                self,
                model,
                rollouts[first : first + size],
                logits_to_keep,
                like=like,
                aux_loss=compute_aux_loss,
                version=version,
            )
            for first in range(0, len(rollouts), size)
        ]
        logprobs, entropies, aux_losses = zip(*parts, strict=True)
        return torch.cat(logprobs), torch.cat(entropies), torch.stack(aux_losses).mean() if compute_aux_loss else None


@contextmanager
def _temporarily(target: object, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
