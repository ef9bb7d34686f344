"""Settings of the trainer that the run is paced for."""

from typing import Literal

from pydantic import Field

from rollstream.config.section import Section


class TrainingConfig(Section):
    """The `training` section: how groups form steps, and how far generation may run ahead of the trainer."""

    groups_per_step: int | None = Field(None, ge=1)
    """Groups in a step. With null, a step is one submitted batch."""
    sync_every: int = Field(1, ge=1)
    """Steps between the trainer's publications of weights."""
    max_staleness: int | None = Field(None, ge=0)
    """Steps by which generation may run ahead of the weights: 0 is synchronous, null is no bound."""
    stragglers: Literal["wait", "drop"] = "wait"
    """What a step does about slow groups under `max_staleness`.

    `wait` waits for them. `drop` takes the first groups to finish, and drops those that become too stale.
    """
    reader: str = "trainer"
    """The name of the reader whose acknowledgements pace the run."""
    transport: Literal["folder", "ray"] = "folder"
    """How weights reach the engines: through the run's folder, or through Ray where nodes share no disk."""
    weights: Literal["full", "delta", "adapter"] = "full"
    """[What a publication sends](weights.md): all the weights, only what changed, or a LoRA adapter."""
