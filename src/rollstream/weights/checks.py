"""Checks that a checkpoint fits the model, since loading one that does not may kill an engine."""

import logging
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, describe
from rollstream.weights.architecture import MODEL_BUILD_LOCK
from rollstream.wire.weights import Layout

log = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]


def model_layout(config: EngineConfig) -> Layout | None:
    """Return the names and shapes of the model's tensors on disk, read from a copy of it on the meta device.

    Returns None for an engine with no model, and for a model that transformers does not know.
    """
    if config.kind == "sim" or not config.model:
        return None
    try:
        import torch
        import transformers
        from transformers.core_model_loading import revert_weight_conversion

        trust = bool(config.args.get("trust_remote_code"))
        model_config = transformers.AutoConfig.from_pretrained(
            config.model, trust_remote_code=trust, revision=config.args.get("revision")
        )
        with MODEL_BUILD_LOCK, torch.device("meta"):
            if known := getattr(transformers, (model_config.architectures or ["?"])[0], None):
                model = known(model_config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(model_config, trust_remote_code=trust)
        tied = dict(model.all_tied_weights_keys)
        tensors = revert_weight_conversion(model, model.state_dict())
    except Exception as error:
        log.warning("published weights cannot be compared with %s: %s", config.model, describe(error))
        return None
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return Layout(shapes, {name: source for name, source in tied.items() if name in shapes and source in shapes})


def shapes_in(folder: Path) -> Shapes:
    """Return the shape of each tensor in a folder of safetensors, read from the files' headers.

    Raises InputError if there is no file, if a file is truncated, or if a tensor is in two files.
    """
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
    """Raise InputError if a tensor is missing, unexpected or of the wrong shape. Without a layout, anything fits."""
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
    problems = [f"{len(names)} {fault} ({_examples(names)})" for fault, names in faults.items() if names]
    if problems:
        raise InputError(f"these weights do not fit the engines' model. Tensors: {'; '.join(problems)}")


def _examples(names: list[str]) -> str:
    return "; ".join(names[:2]) + ("; …" if len(names) > 2 else "")
