"""A KV cache that sequences join and leave. It has spare capacity, so that it is not copied for each new token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_SPARE_COLUMNS = 64


class _KVBuffer:
    """Keys or values as [row, head, position, feature]. Rows end in the same column and are padded on the left."""

    def __init__(self, like: Tensor) -> None:
        self._storage = like.new_zeros(0, like.shape[1], 0, like.shape[3])
        self._rows = self._start = self._end = 0

    @property
    def used(self) -> Tensor:
        return self._storage[: self._rows, :, self._start : self._end]

    def add_column(self, states: Tensor) -> None:
        """Append one position to every row."""
        if self._end == self._storage.shape[2]:
            self._reallocate(self._rows, self._end - self._start)
        self._storage[: self._rows, :, self._end] = states[:, :, 0]
        self._end += 1

    def add_rows(self, states: Tensor, copies: int) -> None:
        """Append `copies` rows that each have the states of one prefilled prompt."""
        rows, width = self._rows + copies, states.shape[2]
        if rows > len(self._storage) or width > self._end:
            self._reallocate(rows, max(width, self._end - self._start))
        self._storage[self._rows : rows, :, self._end - width : self._end] = states
        self._rows, self._start = rows, min(self._start, self._end - width)

    def keep(self, order: Sequence[int], width: int) -> None:
        self._rows, self._start = len(order), self._end - width
        for row, source in enumerate(order):
            if row != source:
                self._storage[row] = self._storage[source]

    def _reallocate(self, rows: int, width: int) -> None:
        old = self.used
        # The padding must be zeros: attention multiplies masked positions by 0, and 0 times garbage may be NaN.
        self._storage = old.new_zeros(rows + rows // 4, old.shape[1], width + _SPARE_COLUMNS, old.shape[3])
        self._start, self._end = width - old.shape[2], width
        self.used.copy_(old)


class SharedLayer(DynamicLayer):  # type: ignore[misc]
    """One layer of the KV cache that all running sequences share."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self._kv = _KVBuffer(like.keys), _KVBuffer(like.values)
        self.device, self.dtype, self.is_initialized = like.keys.device, like.keys.dtype, True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for buffer, states in zip(self._kv, (keys, values), strict=True):
            buffer.add_column(states)
        return self._update_views()

    def add(self, prefilled: Any, copies: int) -> None:
        """Add `copies` sequences that start from a prefilled prompt's layer."""
        for buffer, states in zip(self._kv, (prefilled.keys, prefilled.values), strict=True):
            buffer.add_rows(states, copies)
        self._update_views()

    def keep(self, order: Sequence[int], width: int) -> None:
        """Keep only the rows in `order`, and their last `width` positions.

        Row i becomes what row `order[i]` was, which must be row i itself or a row beyond the new end.
        """
        for buffer in self._kv:
            buffer.keep(order, width)
        self._update_views()

    def _update_views(self) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._kv[0].used, self._kv[1].used
        return self.keys, self.values


def padding_mask(lengths: Tensor) -> Tensor:
    """Return the attention mask for left-padded rows of these lengths."""
    width = int(lengths.max())
    return torch.arange(width, device=lengths.device) >= width - lengths[:, None]
