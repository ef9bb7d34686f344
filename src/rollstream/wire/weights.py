"""The records about weights: the tensors that the engines take, each version's state, and which engine serves it."""

from typing import Literal

import msgspec


class Layout(msgspec.Struct, omit_defaults=True):
    """The tensors that the engines take, under the names that they have in the model's own checkpoint."""

    shapes: dict[str, tuple[int, ...]]
    tied: dict[str, str] = {}
    """The name of each tied tensor, such as the output layer, with the one that it equals. They may be left out."""
    optional: list[list[str]] = []
    """The sets of tensors, such as a vision tower, that may be left out whole. The engines then use the model's own."""
    unused: list[str] = []
    """The model's buffers that its checkpoint lacks, and that are therefore not sent."""
    dtype: str | None = None
    """The dtype of the engines' weights, if they say."""
    uncast: list[str] = []
    """The matrices that the engines may hold in a wider dtype than the rest, such as a router's."""
    quantization: str | None = None
    """How the engines' model is quantised, if it is."""
    samples: dict[str, list[float]] = {}
    """The first values of a few matrices, which show whether an adapter was trained on this model."""


class ModelSpec(msgspec.Struct, omit_defaults=True):
    """The engines' description of their model, by which a publisher refuses bad weights before announcing them."""

    kind: str
    model: str
    engines: int
    layout: Layout | None = None
    """The model's tensors, or None if there is no model to compare with."""
    weights: Literal["full", "delta", "adapter"] = "full"
    """The run's `training.weights`."""
    images: bool = False
    """Whether the engines take images, and so never sample the image token."""


class Version(msgspec.Struct, omit_defaults=True):
    """The state of one version of the weights. This small record outlives the publication's files."""

    step: int
    name: str = ""
    state: Literal["loading", "loaded", "refused"] = "loaded"
    error: str = ""
    abandoned: bool = False
    """Whether the trainer has since gone back to an earlier step."""
    count: int | None = None
    """How many publications have advanced the step up to this one. It is None with no trainer, and before format 5."""


class Pacing(msgspec.Struct):
    """The settings that pace a run, stored so that a trainer with no config can read them."""

    trainer: str | None = None
    """The name of the trainer's reader, or None if the run declares no trainer."""
    max_staleness: int | None = None
    groups_per_step: int | None = None
    sync_every: int = 1
    colocated_engines: int = 0
    """How many engines take turns with the trainer on its GPUs."""


class Serving(msgspec.Struct, omit_defaults=True):
    """The leading scheduler's latest report on the engines."""

    versions: dict[str, int] = {}
    """The version on each live engine, by the engine's index."""
    colocated: bool = False
    asleep: bool = False
    lost: str = ""
    """Why some engine cannot get the weights that it should have, and so serves nothing."""
