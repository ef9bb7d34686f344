"""A KV cache that sequences join and leave, with room to spare so that none of it is copied for each token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_SPARE_COLUMNS = 64


class _Grid:
    """Keys or values as [row, head, position, feature]. Rows end in the same column and are padded on the left."""

    def __init__(self, like: Tensor) -> None:
        self._buffer = like.new_zeros(0, like.shape[1], 0, like.shape[3])
        self._rows = self._start = self._end = 0

    @property
    def used(self) -> Tensor:
        return self._buffer[: self._rows, :, self._start : self._end]

    def add_column(self, states: Tensor) -> None:
        if self._end == self._buffer.shape[2]:
            self._move(self._rows, self._end - self._start)
        self._buffer[: self._rows, :, self._end] = states[:, :, 0]
        self._end += 1

    def add_rows(self, states: Tensor, copies: int) -> None:
        rows, width = self._rows + copies, states.shape[2]
        if rows > len(self._buffer) or width > self._end:
            self._move(rows, max(width, self._end - self._start))
        self._buffer[self._rows : rows, :, self._end - width : self._end] = states
        self._rows, self._start = rows, min(self._start, self._end - width)

    def keep(self, order: Sequence[int], width: int) -> None:
        self._rows, self._start = len(order), self._end - width
        for row, source in enumerate(order):
            if row != source:
                self._buffer[row] = self._buffer[source]

    def _move(self, rows: int, width: int) -> None:
        old = self.used
        # Zeros, since attention multiplies what is masked by 0, and 0 times garbage may be NaN.
        self._buffer = old.new_zeros(rows + rows // 4, old.shape[1], width + _SPARE_COLUMNS, old.shape[3])
        self._start, self._end = width - old.shape[2], width
        self.used.copy_(old)


class SharedLayer(DynamicLayer):  # type: ignore[misc]
    """One layer's part of the cache."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self._grids = _Grid(like.keys), _Grid(like.values)
        self.device, self.dtype, self.is_initialized = like.keys.device, like.keys.dtype, True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for grid, states in zip(self._grids, (keys, values), strict=True):
            grid.add_column(states)
        return self._show()

    def add(self, prefilled: Any, copies: int) -> None:
        for grid, states in zip(self._grids, (prefilled.keys, prefilled.values), strict=True):
            grid.add_rows(states, copies)
        self._show()

    def keep(self, order: Sequence[int], width: int) -> None:
        """Row i becomes what row `order[i]` was, which is itself or one past the new end."""
        for grid in self._grids:
            grid.keep(order, width)
        self._show()

    def _show(self) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._grids[0].used, self._grids[1].used
        return self.keys, self.values


def padding_mask(lengths: Tensor) -> Tensor:
    width = int(lengths.max())
    return torch.arange(width, device=lengths.device) >= width - lengths[:, None]
