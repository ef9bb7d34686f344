"""Lays a step's groups out as TRL's generation batch, which has one row for each sample.

A row's completion is all the responses of its sample, joined. So TRL's advantages, sequence-level ratios and means over
a sequence are those of the whole episode, however many experiences that is.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from datasets import Dataset

from rollstream.client.step import Step, padding_row
from rollstream.errors import InputError
from rollstream.monitoring.reduce import by_sample, reward_of
from rollstream.wire import Experience, Group
from rollstream.wire.journal import RECOVERY

log = logging.getLogger(__name__)

_SUMMED = {f"rollout/{name}" for name in ("groups", "samples", "action_tokens", *RECOVERY)}


@dataclass(frozen=True)
class Rollout:
    """One sample of a group."""

    group: Group
    experiences: list[Experience]

    @property
    def reward(self) -> float | None:
        return reward_of(self.experiences)


Rollouts = list[Rollout | None]
"""One rank's rows. None is a padding row, in the place of a sample that a short step or a partial group lacks."""


def placeholder_dataset() -> Dataset:
    """Return the data set that drives TRL's loop where the run has the tasks."""
    return Dataset.from_dict({"prompt": [""] * (1 << 16)})


def rollouts_of(step: Step | None, trainer: Any, count: int) -> Rollouts:
    """Return this rank's `count` rows of a step. Every rank calls this."""
    size, groups, first = trainer.num_generations, step.groups if step else [], 0
    room = count
    if count % size:  # A group lies across ranks, and a reader hands out whole ones.
        groups = gather_object(groups)
        first, room = count * trainer.args.process_index, count * trainer.args.world_size
    if step and len(groups) * size > room:
        raise InputError(
            f"step {step.number} has more groups than the {trainer.args.generation_batch_size // size} of TRL's "
            "generation batch: make generation_batch_size groups_per_step * num_generations"
        )
    rows = [row for group in groups for row in rows_of(group, size, trainer.temperature)]
    return [*rows, *[None] * room][first : first + count]


def rows_of(group: Group, size: int, temperature: float) -> Rollouts:
    """Return a group as `size` rows, or raise InputError if TRL would train wrongly on it."""
    task, samples = f"task {group.task_id!r}", by_sample(group)
    if len(samples) > size:
        raise InputError(f"{task} has {len(samples)} samples, and num_generations is {size}")
    if other := {experience.sampling.temperature for experience in group.experiences} - {temperature}:
        raise InputError(f"{task} was sampled at temperature {min(other)}, and GRPOConfig has {temperature}")
    return [*(Rollout(group, turns) for turns in samples), *[None] * (size - len(samples))]


def token_columns(rollouts: Rollouts, padding_token: int) -> dict[str, list[Any]]:
    """Return what TRL wants from a `rollout_func`. A padding row has no token to train on."""
    rows = [rollout.experiences if rollout else [padding_row(padding_token)] for rollout in rollouts]
    return {
        "prompt_ids": [turns[0].prompt_ids.tolist() for turns in rows],
        "completion_ids": [np.concatenate([turn.response_ids for turn in turns]).tolist() for turns in rows],
        "logprobs": [np.concatenate([turn.logprobs for turn in turns]).tolist() for turns in rows],
        "env_mask": [np.concatenate([turn.action_mask for turn in turns]).astype(int).tolist() for turns in rows],
    }


def log_metrics(step: Step, trainer: Any) -> None:
    """Add a step's metrics, over all ranks, to TRL's next log entry. Every rank calls this."""
    columns = defaultdict[str, list[tuple[float, float]]](list)
    for metrics in gather_object([step.metrics]):
        for name, value in metrics.items():
            columns[name].append((value, metrics["rollout/groups"]))
    for name, column in columns.items():
        values, groups = zip(*column, strict=True)
        if name in _SUMMED:
            value = sum(values)
        elif name.endswith(("_min", "_max")):
            value = min(values) if name.endswith("_min") else max(values)
        else:
            value = float(np.average(values, weights=groups if any(groups) else None))
        trainer._metrics["train"][name].append(value)
    if (dead := step.metrics.get("rollout/groups_dead")) and trainer.args.process_index == 0:
        log.warning("step %d lacks %d tasks that failed: `rollstream dead list` gives the causes", step.number, dead)


def reshaped_by(experience: Experience) -> list[str]:
    """Return the rules besides the temperature that changed an experience's logprobs."""
    sampling = experience.sampling
    rules = {
        "a constraint": experience.constrained.any(),
        "repetition_penalty": sampling.repetition_penalty != 1,
        "min_p": sampling.min_p,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p < 1,
    }
    return [rule for rule, applied in rules.items() if applied]


def experiences_in(rollouts: Sequence[Rollout | None]) -> list[Experience]:
    return [experience for rollout in rollouts if rollout for experience in rollout.experiences]
