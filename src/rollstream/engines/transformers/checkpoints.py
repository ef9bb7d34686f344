"""Reads a checkpoint into the names and layout that a loaded transformers model has in memory."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from rollstream.errors import InputError, describe
from rollstream.weights.architecture import MODEL_BUILD_LOCK
from rollstream.weights.conversion import conversions, renamed


def memory_names(model: Any, names: Collection[str]) -> dict[str, str | None]:
    """Map the names in the model's own checkpoint to those in its `state_dict`.

    The value is None for a tensor that the model lacks, or that transformers fuses or rearranges as it loads it.
    """
    in_model = {on_disk: name for name, on_disk in renamed(conversions(model, model.state_dict(), names)).items()}
    return {name: in_model.get(name) for name in names}


def read_checkpoint(model: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Return the tensors in `folder` by their in-memory names. Raises InputError at once if they do not fit."""
    files = [safe_open(path, "pt") for path in sorted(folder.glob("*.safetensors"))]
    if not files:
        raise InputError(f"{folder} holds no safetensors")
    holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118
    names, state = memory_names(model, holders), model.state_dict()
    if not all(names.values()):
        return iter(_converted(model, folder).items())
    for name, file in holders.items():
        if (shape := tuple(file.get_slice(name).get_shape())) != state[names[name]].shape:
            raise InputError(f"{name} in {folder} has shape {shape}, unlike the model's")
    sources = {target: name for name, target in names.items() if target}
    # transformers unties a pair whose two tensors differ in the model's own checkpoint, and both must be replaced.
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if target not in sources and source in sources and state[target].data_ptr() != state[source].data_ptr():
            sources[target] = sources[source]
    return ((target, holders[name].get_tensor(name)) for target, name in sources.items())


def _converted(model: Any, folder: Path) -> dict[str, Tensor]:
    """Load `folder` as a second model on the CPU, and return its tensors.

    Some models, such as mixtures of experts, have a different layout on disk than in memory.
    """
    try:
        with MODEL_BUILD_LOCK:
            second, found = type(model).from_pretrained(
                folder,
                config=model.config,
                generation_config=model.generation_config,
                dtype=model.dtype,
                output_loading_info=True,
            )
    except RuntimeError as error:
        raise InputError(f"transformers cannot load {folder}: {describe(error)}") from error
    if missing := sorted(found["missing_keys"]):
        raise InputError(f"{folder} lacks {missing[0]}")
    return dict(second.state_dict())
