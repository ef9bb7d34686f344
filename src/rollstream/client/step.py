"""One rank's share of a step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rollstream.client.collate import Arrays, pad
from rollstream.wire import Experience, Group

if TYPE_CHECKING:
    import torch


@dataclass
class Step:
    number: int
    groups: list[Group] = field(repr=False)
    ack: Callable[[], Any] = field(repr=False)
    """Call when the step is trained on; from an asyncio reader, await it. It covers the steps before too."""

    @property
    def experiences(self) -> list[Experience]:
        return [experience for group in self.groups for experience in group.experiences]

    def to_numpy(self, pad_id: int = 0) -> Arrays:
        return pad(self.experiences, pad_id)

    def to_torch(self, pad_id: int = 0, device: "torch.device | str | None" = None) -> dict[str, "torch.Tensor"]:
        import torch

        return {name: torch.from_numpy(array).to(device) for name, array in self.to_numpy(pad_id).items()}
