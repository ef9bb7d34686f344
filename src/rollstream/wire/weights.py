"""What is known of the weights: which tensors the engines take, what became of each version, and who serves which."""

from typing import Literal

import msgspec


class Layout(msgspec.Struct, omit_defaults=True):
    """The tensors of a checkpoint of the model, under the names that they have on disk."""

    shapes: dict[str, tuple[int, ...]]
    tied: dict[str, str] = {}
    """Tensors that are another one under a second name, such as the output layer. They need not be given."""


class ModelSpec(msgspec.Struct, omit_defaults=True):
    """What the engines tell a publisher, so that it can refuse a checkpoint before anyone hears of it."""

    kind: str
    model: str
    engines: int
    layout: Layout | None = None
    """None where there is no model to compare with."""


class Version(msgspec.Struct, omit_defaults=True):
    """The small record that outlives a publication's files."""

    step: int
    name: str = ""
    state: Literal["loading", "loaded", "refused"] = "loaded"
    error: str = ""
    abandoned: bool = False
    """The trainer has since gone back to an earlier step."""


class Pacing(msgspec.Struct):
    """What a trainer needs to know of how the run is paced."""

    trainer: str | None = None
    """The name of its reader."""
    max_staleness: int | None = None
    groups_per_step: int | None = None
    sync_every: int = 1


class Serving(msgspec.Struct, omit_defaults=True):
    """The leading scheduler's last word on the engines."""

    versions: dict[str, int] = {}
    """The version on each engine that is there, by its index."""
    colocated: bool = False
    asleep: bool = False
    lost: str = ""
    """Why some engine cannot get the weights that it should have, and so serves nothing."""
