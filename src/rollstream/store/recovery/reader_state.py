"""The state of a reader, which trainers store in their checkpoints."""

from typing import Any

import msgspec


class ReaderState(msgspec.Struct):
    """A reader's position, as `state_dict` returns it."""

    format: int
    step: int
    sealed_at: float | None = None
    """The time at which `step` was sealed, which tells it from the step of the same number in another run."""
    offset: int = 0
    """The offset of the last group that `groups` has passed."""
    share: tuple[int, int] | None = None
    """The rank and world size that read `groups` up to `offset`."""

    def as_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain

    def as_checkpoint(self) -> dict[str, Any]:
        """Return the run's `trainer` checkpoint for a trainer that has saved this state."""
        return {"latest_iteration": self.step, "sample_strategy_state": self.as_dict()}
