"""Whether a checkpoint fits the model. An engine that is handed one that does not may die of it."""

import logging
import threading
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, describe
from rollstream.wire.weights import Layout

log = logging.getLogger(__name__)

BUILDING = threading.Lock()
"""transformers patches its own classes while it builds a model, so two at once in a process spoil each other."""

Shapes = Mapping[str, tuple[int, ...]]


def model_layout(config: EngineConfig) -> Layout | None:
    """Read from a copy of the model that has no storage. None for `sim`, and for a model unknown to transformers."""
    if config.kind == "sim":
        return None
    try:
        import torch
        import transformers
        from transformers.core_model_loading import revert_weight_conversion

        trust = bool(config.args.get("trust_remote_code"))
        described = transformers.AutoConfig.from_pretrained(
            config.model, trust_remote_code=trust, revision=config.args.get("revision")
        )
        with BUILDING, torch.device("meta"):
            if known := getattr(transformers, (described.architectures or ["?"])[0], None):
                model = known(described)
            else:
                model = transformers.AutoModelForCausalLM.from_config(described, trust_remote_code=trust)
        tied = dict(model.all_tied_weights_keys)
        tensors = revert_weight_conversion(model, model.state_dict())
    except Exception as error:
        log.warning("published weights cannot be compared with %s: %s", config.model, describe(error))
        return None
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return Layout(shapes, {name: source for name, source in tied.items() if name in shapes and source in shapes})


def shapes_in(folder: Path) -> Shapes:
    """From the files' headers. Raises for a file that is cut short, and for a tensor that two files hold."""
    shapes: dict[str, tuple[int, ...]] = {}
    paths = sorted(folder.glob("*.safetensors"))
    if not paths:
        raise InputError(f"there is no .safetensors file in {folder}")
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                found = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        if twice := found.keys() & shapes.keys():
            raise InputError(f"{min(twice)} is in {path} and in another file there: is one left from an earlier save?")
        shapes |= found
    return shapes


def check_fit(shapes: Shapes, layout: Layout | None) -> None:
    if layout is None:
        return
    wanted = layout.shapes
    faults = {
        "missing": [name for name in wanted if name not in shapes and name not in layout.tied],
        "not in the model": [name for name in shapes if name not in wanted],
        "of the wrong shape": [
            f"{name} is {list(shape)}, not {list(wanted[name])}"
            for name, shape in shapes.items()
            if wanted.get(name, shape) != shape
        ],
    }
    said = [f"{len(names)} {fault} ({_some(names)})" for fault, names in faults.items() if names]
    if said:
        raise InputError(f"these weights do not fit the engines' model. Tensors: {'; '.join(said)}")


def _some(names: list[str]) -> str:
    return "; ".join(names[:2]) + ("; …" if len(names) > 2 else "")
