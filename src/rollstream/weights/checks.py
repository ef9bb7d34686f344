"""Checks that weights fit the engines' model, since loading others may kill an engine or go unnoticed."""

from typing import Any

import numpy as np

from rollstream.errors import InputError
from rollstream.weights.conversion import Shapes
from rollstream.wire.weights import Layout


def misfits(shapes: Shapes, layout: Layout | None) -> list[str]:
    """Describe the tensors that are missing, unexpected or of the wrong shape. Without a layout, anything fits."""
    if layout is None:
        return []
    wanted, excused = layout.shapes, {*layout.tied, *left_out(shapes, layout)}
    faults = {
        "missing": [name for name in wanted if name not in shapes and name not in excused],
        "not in the model": [name for name in shapes if name not in wanted],
        "of the wrong shape": [
            f"{name} is {list(shape)}, not {list(wanted[name])}"
            for name, shape in shapes.items()
            if wanted.get(name, shape) != shape
        ],
    }
    return [f"{len(names)} {fault} ({_examples(names)})" for fault, names in faults.items() if names]


def check_fit(shapes: Shapes, layout: Layout | None) -> None:
    """Raise InputError if there are any `misfits`."""
    if problems := misfits(shapes, layout):
        raise InputError(f"these weights do not fit the engines' model. Tensors: {'; '.join(problems)}")


def left_out(shapes: Shapes, layout: Layout) -> list[str]:
    """Return the tensors of the optional sets of which `shapes` has none."""
    return [name for names in layout.optional if not any(name in shapes for name in names) for name in names]


def check_reloadable(layout: Layout | None) -> None:
    """Raise InputError if the engines' model is quantised."""
    if layout and layout.quantization:
        raise InputError(
            f"the engines' model is quantised ({layout.quantization}), and new weights would leave its scales wrong: "
            "serve a 16-bit checkpoint, or train a LoRA adapter with `training.weights: adapter`"
        )


def check_values(name: str, tensor: Any) -> None:
    """Raise InputError for a tensor that has no data, or that holds NaN or infinity."""
    if isinstance(tensor, np.ndarray):
        finite = bool(np.isfinite(tensor).all())
    elif tensor.is_meta:
        raise InputError(f"{name} has no data here: it is on the meta device")
    elif not tensor.is_floating_point() or not tensor.numel():
        return
    else:
        # The extremes show NaN too, far faster than `isfinite` does. torch has neither for 8-bit floats.
        finite = all(end.isfinite() for end in (tensor.float() if tensor.element_size() == 1 else tensor).aminmax())
    if not finite:
        raise InputError(f"{name} holds NaN or infinity as {tensor.dtype}, so these weights are refused")


def sample_of(matrix: Any) -> list[float]:
    """Return the values of a matrix that `Layout.samples` has."""
    return list(matrix.flatten()[:64].float().tolist())


def _examples(names: list[str]) -> str:
    return "; ".join(names[:2]) + ("; …" if len(names) > 2 else "")
