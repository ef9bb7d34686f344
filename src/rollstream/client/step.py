"""One rank's share of a step, and its micro-batches."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rollstream.client.collate import Arrays, length_of, pack, pad, split
from rollstream.monitoring.step import of_step
from rollstream.wire import Experience, Group

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


def _tensors(arrays: Arrays, device: "torch.device | str | None") -> dict[str, "torch.Tensor"]:
    import torch

    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


@dataclass
class MicroBatch:
    experiences: list[Experience] = field(repr=False)
    """Empty where this rank has run out before others. Its arrays then hold one short row with no action."""
    packed: bool
    _like: Experience | None = field(default=None, repr=False)

    def to_numpy(self, pad_id: int = 0) -> Arrays:
        experiences = self.experiences or [_filler(pad_id, self._like)]
        return pack(experiences) if self.packed else pad(experiences, pad_id)

    def to_torch(self, pad_id: int = 0, device: "torch.device | str | None" = None) -> dict[str, "torch.Tensor"]:
        return _tensors(self.to_numpy(pad_id), device)


def _filler(token: int, like: Experience | None) -> Experience:
    """A sharded model needs every rank in every forward and backward pass."""
    ids = np.array([token], np.int32)
    arrays = {name: np.zeros((1, *a.shape[1:]), a.dtype) for name, a in (like.arrays if like else {}).items()}
    zero = np.zeros(1, np.float32)
    return Experience(prompt_ids=ids, response_ids=ids, logprobs=zero, mask=np.zeros(1, np.bool_), arrays=arrays)


@dataclass
class Step:
    number: int
    groups: list[Group] = field(repr=False)
    ack: Callable[[], Any] = field(repr=False)
    """Call when the step is trained on; from an asyncio reader, await it. It covers the steps before too."""
    total_tokens: int = 0
    """The tokens to train on, over all ranks: what to divide a summed loss by."""
    staleness: int = 0
    """Over all ranks, the most steps that were trained between a token's weights and this step: 0 is on-policy."""
    _lengths: list[list[int]] = field(default_factory=lambda: [[]], repr=False)
    _rank: int = field(default=0, repr=False)

    @property
    def experiences(self) -> list[Experience]:
        return [experience for group in self.groups for experience in group.experiences]

    @property
    def metrics(self) -> dict[str, float]:
        """Of this rank's groups, flat and ready for wandb or TensorBoard."""
        return of_step(self.groups, self.staleness)

    def to_numpy(self, pad_id: int = 0, *, packed: bool = False) -> Arrays:
        # No filler row here: under a loss that is a mean, it would turn every rank's gradients into NaN.
        if not self.groups and any(self._lengths):
            log.warning(
                "rank %d has no rows of step %d, and others have: `micro_batches` keeps all ranks in step",
                self._rank,
                self.number,
            )
        return pack(self.experiences) if packed else pad(self.experiences, pad_id)

    def to_torch(
        self, pad_id: int = 0, device: "torch.device | str | None" = None, *, packed: bool = False
    ) -> dict[str, "torch.Tensor"]:
        return _tensors(self.to_numpy(pad_id, packed=packed), device)

    def micro_batches(self, max_tokens: int, *, packed: bool = False) -> list[MicroBatch]:
        """This rank's experiences in parts of at most `max_tokens`, padding included. Every rank gets as many."""
        experiences = self.experiences
        lengths = list(self._lengths)
        lengths[self._rank] = [length_of(experience) for experience in experiences]
        parts = split(lengths, self._rank, max_tokens, packed)
        like = experiences[0] if experiences else None
        return [MicroBatch([experiences[index] for index in part], packed, like) for part in parts]
