"""LoRA adapters that are applied beside a model's weights, so that the weights stay as they are."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from rollstream.engines.adapters import read_adapter
from rollstream.engines.transformers.checkpoints import memory_names
from rollstream.errors import InputError
from rollstream.weights.sources.lora import ADAPTER_FILE


class Adapter:
    """The two matrices for each adapted layer. They stay in float32, as peft keeps them in a trainer."""

    def __init__(self, model: Any, folder: Path) -> None:
        """Raises InputError unless every layer that the adapter in `folder` names is a linear layer of `model`."""
        layers = read_adapter(folder)
        names, tensors = memory_names(model, [f"{name}.weight" for name in layers]), load_file(folder / ADAPTER_FILE)
        self._matrices: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for name, layer in layers.items():
            found = names[f"{name}.weight"]
            module = found and model.get_submodule(found.removesuffix(".weight"))
            if not module or not (features := _features(module)):
                raise InputError(
                    f"the adapter is on {name}, which is not a linear layer of the engine's {type(model).__name__}: "
                    "take it out of the adapter's target_modules"
                )
            if features != (layer.inputs, layer.outputs):
                raise InputError(f"the adapter's {name} has another shape than the model's: is it for another model?")
            self._matrices[module] = tensors[layer.a], tensors[layer.b]
        self.move(model.device)

    def move(self, device: Any) -> None:
        self._matrices = {module: (a.to(device), b.to(device)) for module, (a, b) in self._matrices.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Add the adapter to the model's forward passes for the length of the block."""
        with ExitStack() as hooks:
            for module, matrices in self._matrices.items():
                hooks.enter_context(module.register_forward_hook(partial(_add_update, *matrices)))
            yield


def _features(module: Any) -> tuple[int, int] | None:
    """Return the sizes of a linear layer's input and output. GPT-2's `Conv1D` is one, under other names."""
    for inputs, outputs in (("in_features", "out_features"), ("nx", "nf")):
        if hasattr(module, inputs) and hasattr(module, outputs):
            return getattr(module, inputs), getattr(module, outputs)
    return None


def _add_update(a: Tensor, b: Tensor, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return (output + linear(linear(inputs[0].to(a.dtype), a), b)).to(output.dtype)
