"""One rank's share of a step, and its micro-batches."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rollstream.client.collate import length_of, split, to_arrays, to_tensors
from rollstream.monitoring.step import of_step
from rollstream.wire import Experience, Group
from rollstream.wire.journal import Sealed

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


@dataclass
class MicroBatch:
    """A part of a step that fits a token budget. `Step.micro_batches` returns these."""

    experiences: list[Experience] = field(repr=False)
    """The experiences. If a rank has none left, this is empty and the arrays have one fully masked padding row."""
    packed: bool
    """Whether the arrays are packed into one row instead of padded."""
    _like: Experience | None = field(default=None, repr=False)
    """An experience of the step, whose arrays give the names and shapes for a padding row."""
    _version: int | None = field(default=None, repr=False)
    """The version of the weights that the trainer has at the start of the step, if it has published those."""

    def to_numpy(self, pad_id: int = 0, *, processor: Any = None) -> dict[str, Any]:
        """Return the experiences as the arrays that `Step.to_numpy` describes.

        Args:
            pad_id: The token id to pad `input_ids` with.
            processor: As for `Step.to_numpy`.
        """
        experiences = self.experiences or [padding_row(pad_id, self._like)]
        return to_arrays(experiences, pad_id, self.packed, self._version, processor)

    def to_torch(
        self, pad_id: int = 0, device: "torch.device | str | None" = None, *, processor: Any = None
    ) -> dict[str, Any]:
        """Return the arrays of `to_numpy` as torch tensors.

        Args:
            pad_id: The token id to pad `input_ids` with.
            device: The device to put the tensors on. By default, the CPU.
            processor: As for `Step.to_numpy`.
        """
        return to_tensors(self.to_numpy(pad_id, processor=processor), device)


def padding_row(token: int, like: Experience | None = None) -> Experience:
    """Return a fully masked experience, since a sharded model needs every rank in every forward and backward pass."""
    ids = np.array([token], np.int32)
    row = Experience(prompt_ids=ids, response_ids=ids, logprobs=np.zeros(1, np.float32), mask=np.zeros(1, np.bool_))
    if like:
        row.arrays, row.input_arrays = (
            {name: np.zeros((1, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
            for arrays in (like.arrays, like.input_arrays)
        )
    return row


@dataclass
class Step:
    """One rank's share of the groups of one trainer update. `Reader.steps` yields these."""

    number: int
    """The step's number, from 1. It is the same on every rank."""
    groups: list[Group] = field(repr=False)
    """This rank's groups. A short step can leave a rank none."""
    ack: Callable[[], Any] = field(repr=False)
    """The function to call once the step is trained on. It acknowledges the earlier steps too.

    If the step came from an `AsyncReader`, await the call.
    """
    total_tokens: int = 0
    """The number of tokens to train on, over all ranks. Divide a summed loss by it."""
    staleness: int = 0
    """The most steps trained between any token's weights and this step, over all ranks. 0 is on-policy."""
    _lengths: list[list[int]] = field(default_factory=lambda: [[]], repr=False)
    """The lengths of each rank's experiences, from which all ranks work out the same number of micro-batches."""
    _rank: int = field(default=0, repr=False)
    lost: list[tuple[str, str]] = field(default_factory=list)
    """The batch and task id of each group, over all ranks, that the step had and that a repair found lost."""
    _version: int | None = field(default=None, repr=False)
    """The version of the weights that the trainer has at the start of the step, if it has published those."""
    replayed: bool = False
    """Whether the step is from before the trainer went back: it was handed out then, or sampled by weights since lost.

    Its rewards then say nothing about the trainer's present weights.
    """
    _sealed: Sealed | None = field(default=None, repr=False)
    _like: Experience | None = field(default=None, repr=False)
    """An experience of another rank, if this one has none, whose arrays give the names and shapes for a padding row."""

    @property
    def experiences(self) -> list[Experience]:
        """The experiences of this rank's groups, in order."""
        return [experience for group in self.groups for experience in group.experiences]

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of this rank's groups, flat and ready for wandb or TensorBoard. docs/monitoring.md lists them."""
        return of_step(self.groups, self.staleness, self._sealed.counts if self._sealed else None, self.replayed)

    def to_numpy(self, pad_id: int = 0, *, packed: bool = False, processor: Any = None) -> dict[str, Any]:
        """Return this rank's experiences as named arrays. On a rank with no groups they have no tokens.

        Args:
            pad_id: The token id to pad `input_ids` with, on the right.
            packed: Whether to join the experiences into one row with no padding, instead of a row for each.
            processor: The transformers processor to make the images' inputs with, under the run's `processor_kwargs`.
                By default the one that the experiences name is loaded, once, and without `trust_remote_code`.

        Returns:
            `input_ids`, `action_mask`, `logprobs`, `advantages`, `versions`, `constrained` and `on_policy` for each
            token, and `rewards` and the sampling settings for each experience. Padded arrays add `attention_mask`, and
            packed ones `position_ids` and `cu_seqlens`. `Experience.arrays` and `Experience.input_arrays` come too, and
            `media` has the model's keyword arguments for the images. Entry `[i, t]` is about token `[i, t]`, so compare
            it with the logits at `t - 1`. A missing reward or advantage is NaN. See [the batch](training.md#the-batch).

        Raises:
            InputError: Only some experiences have expert routes, or the images cannot be made into one model's inputs.
        """
        # No padding row is added here: under a loss that is a mean, it would turn every rank's gradients into NaN.
        if not self.groups and any(self._lengths):
            log.warning(
                "rank %d has no rows of step %d, and others have: `micro_batches` keeps all ranks in step",
                self._rank,
                self.number,
            )
        return to_arrays(self.experiences, pad_id, packed, self._version, processor)

    def to_torch(
        self,
        pad_id: int = 0,
        device: "torch.device | str | None" = None,
        *,
        packed: bool = False,
        processor: Any = None,
    ) -> dict[str, Any]:
        """Return the arrays of `to_numpy` as torch tensors.

        Args:
            pad_id: The token id to pad `input_ids` with, on the right.
            device: The device to put the tensors on. By default, the CPU.
            packed: Whether to join the experiences into one row with no padding, instead of a row for each.
            processor: As for `Step.to_numpy`.
        """
        return to_tensors(self.to_numpy(pad_id, packed=packed, processor=processor), device)

    def micro_batches(self, max_tokens: int, *, packed: bool = False) -> list[MicroBatch]:
        """Split this rank's experiences into micro-batches. Every rank gets the same number, as DDP and FSDP need.

        Args:
            max_tokens: The most tokens in one micro-batch, prompts and padding included.
            packed: Whether each micro-batch is one row with no padding.

        Raises:
            InputError: An experience of the step, on any rank, is longer than `max_tokens`.
        """
        experiences = self.experiences
        lengths = list(self._lengths)
        lengths[self._rank] = [length_of(experience) for experience in experiences]
        parts = split(lengths, self._rank, max_tokens, packed)
        like = experiences[0] if experiences else self._like
        return [MicroBatch([experiences[index] for index in part], packed, like, self._version) for part in parts]
