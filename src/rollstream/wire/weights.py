"""The records about weights: the tensors that the engines take, each version's state, and which engine serves it."""

from typing import Literal

import msgspec


class Layout(msgspec.Struct, omit_defaults=True):
    """The tensors of a checkpoint of the model, under the names that they have on disk."""

    shapes: dict[str, tuple[int, ...]]
    tied: dict[str, str] = {}
    """The name of each tied tensor, such as the output layer, with the one that it equals. They may be left out."""


class ModelSpec(msgspec.Struct, omit_defaults=True):
    """The engines' description of their model, by which a publisher refuses bad weights before announcing them."""

    kind: str
    model: str
    engines: int
    layout: Layout | None = None
    """The model's tensors, or None if there is no model to compare with."""


class Version(msgspec.Struct, omit_defaults=True):
    """The state of one version of the weights. This small record outlives the publication's files."""

    step: int
    name: str = ""
    state: Literal["loading", "loaded", "refused"] = "loaded"
    error: str = ""
    abandoned: bool = False
    """Whether the trainer has since gone back to an earlier step."""


class Pacing(msgspec.Struct):
    """The settings that pace a run, stored so that a trainer with no config can read them."""

    trainer: str | None = None
    """The name of the trainer's reader, or None if the run declares no trainer."""
    max_staleness: int | None = None
    groups_per_step: int | None = None
    sync_every: int = 1


class Serving(msgspec.Struct, omit_defaults=True):
    """The leading scheduler's latest report on the engines."""

    versions: dict[str, int] = {}
    """The version on each live engine, by the engine's index."""
    colocated: bool = False
    asleep: bool = False
    lost: str = ""
    """Why some engine cannot get the weights that it should have, and so serves nothing."""
