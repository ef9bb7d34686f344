"""TRL's `GRPOTrainer`, made to score and train on rollouts that it is handed.

TRL keeps the rewards, the advantages and the loss. This subclass replaces generation and the forward pass.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor

from rollstream.integrations.trl.callback import RunCallback
from rollstream.integrations.trl.dataset import Row
from rollstream.integrations.trl.forward import forward, support_of
from rollstream.integrations.trl.rewards import RUN_REWARD, check_scored, conversation_after_prompt, skipping_padding
from rollstream.integrations.trl.rollouts import Rollouts, experiences_in, reshaped_by, token_columns
from rollstream.integrations.trl.tools import ToolLoop

log = logging.getLogger(__name__)

_ROW = "rollout_index"
"""The name in TRL's batches of each row's index among the rollouts, which follows it through TRL's shuffling."""


class RolloutTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` that generates nothing. Its subclass fetches rollouts, and passes them to `_score`."""

    def __init__(self, arguments: dict[str, Any], *, adds_run_reward: bool) -> None:
        """`arguments` are TRL's. The run's reward joins their `reward_funcs` if asked to, or if there are none."""

        def run_reward(**_: Any) -> list[float | None]:
            return [rollout.reward if rollout else None for rollout in self._rollouts]

        run_reward.__name__ = RUN_REWARD
        self._run_reward, self._callback = run_reward, RunCallback({}, replay=True)
        functions, callbacks = arguments.get("reward_funcs"), [self._callback, *(arguments.get("callbacks") or ())]
        with _temporarily(arguments["args"], use_vllm=False, use_transformers_continuous_batching=False):
            super().__init__(**arguments | {"reward_funcs": functions or [run_reward], "callbacks": callbacks})
        if functions and adds_run_reward:
            self.reward_funcs: list[Any] = [*self.reward_funcs, run_reward]
            self.reward_func_names: list[str] = [*self.reward_func_names, RUN_REWARD]
            self.reward_processing_classes: list[Any] = [*self.reward_processing_classes, None]
            self.reward_weights: Tensor = torch.cat([self.reward_weights, torch.ones(1)])
        self.rollout_func = self._token_columns
        self._tool_loop = ToolLoop(self) if self.tools else None
        self._rollouts_by_mode: dict[str, Rollouts] = {"train": [], "eval": []}
        self._in_forward: Rollouts = []
        """The rows that the next forward pass is about."""
        self._warned_of: set[str] = set()

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _rollouts(self) -> Rollouts:
        return self._rollouts_by_mode[self._mode]

    def _score(self, rollouts: Rollouts, rows: list[Row]) -> dict[str, Any]:
        """Return TRL's generation batch of rollouts, each of which was sampled for the row at its index."""
        if self.reward_funcs == [self._run_reward]:
            check_scored(rollouts)
        self._rollouts_by_mode[self._mode] = self._in_forward = rollouts
        batch = super()._generate_and_score_completions(rows)
        # The images' inputs are left out, since the forward pass makes its own.
        kept = ("prompt_", "completion_", "tool_mask", "advantages", "num_items_in_batch")
        batch = {name: value for name, value in batch.items() if name.startswith(kept) or name.endswith("_logps")}
        return batch | {_ROW: torch.arange(len(rows))}

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        with _temporarily(self, tools=[]):  # The tools have run already.
            prompt_ids, completion_ids, mask, completions, *rest = super()._generate(prompts)
        conversation = self._tool_loop.completion if self._tool_loop else conversation_after_prompt
        for index, rollout in enumerate(self._rollouts):
            if rollout and not isinstance(completions[index], str):
                completions[index] = conversation(rollout) or completions[index]
        if self._tool_loop:
            self._tool_loop.log_frequencies(self._rollouts, self._mode)
        return prompt_ids, completion_ids, mask, completions, *rest

    def _token_columns(self, *_: Any) -> dict[str, list[Any]]:
        """Return the rollouts for TRL, which takes a logprob of NaN for a token that it is not to correct."""
        columns = token_columns(self._rollouts, self._tokenizer.eos_token_id)
        if not self.vllm_importance_sampling_correction:
            return columns
        for index, rollout in enumerate(self._rollouts):
            if rollout and not (known := np.concatenate([support_of(e).known for e in rollout.experiences])).all():
                columns["logprobs"][index] = np.where(known, columns["logprobs"][index], np.nan).tolist()
                rules = " and ".join(dict.fromkeys(rule for e in rollout.experiences for rule in reshaped_by(e)))
                if rules not in self._warned_of:
                    self._warned_of.add(rules)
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
