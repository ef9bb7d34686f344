"""Maps the tensors of a transformers model to those of a checkpoint that it can be loaded from.

transformers renames tensors as it loads them, and for some models also fuses or transposes them. `save_pretrained`
undoes that by the architecture's defaults, which are often not what the engines' checkpoint has. So this module follows
the checkpoint's own names through the loading rules, and reverses only the rules that they match.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class Conversion:
    """Some tensors of a checkpoint, and the tensors of the model that they are loaded into."""

    in_model: dict[str, str]
    """Each tensor's name in the model, with its name as the converter gives it."""
    on_disk: dict[str, str] = field(default_factory=dict)
    """Each tensor's name in the checkpoint, with its name as the converter takes it."""
    converter: Any = None
    """transformers' `WeightConverter`, or None if one tensor is only renamed."""

    def revert(self, read: Callable[[str], Any], model: Any, shapes: Shapes) -> dict[str, Any]:
        """Read the model's tensors, and return the checkpoint's. `shapes` are those of the checkpoint."""
        if not self.converter:
            return dict.fromkeys(self.on_disk, read(next(iter(self.in_model))))
        reverse, keys = self.converter.reverse_transform(), []
        for name, converted in self.in_model.items():
            key, pattern = reverse.rename_source_key(converted)
            reverse.add_tensor(key, converted, pattern, tensor := read(name))
            keys.append(key)
        for operation in reverse.operations:
            # This transposition happens only where the shapes differ, which its reverse cannot see.
            if getattr(operation, "check_dims", False):
                operation.check_dims = tuple(tensor.shape) == shapes[next(iter(self.on_disk))]
        made = reverse.convert(keys[0], model=model, config=model.config)
        made = {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
        on_disk = {key: name for name, key in self.on_disk.items()}
        return {on_disk.get(key, key): tensor for key, tensor in made.items()}


def conversions(model: Any, names: Collection[str], on_disk: Collection[str]) -> list[Conversion]:
    """Return how the tensors `on_disk` are loaded into those `names` of the model, leaving out any that are not."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules, prefix, known = get_model_conversion_mapping(model), model.base_model_prefix, dict.fromkeys(names, True)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]

    def with_prefix(key: str) -> str:
        return str(rename_source_key(key, [], [], prefix, known)[0])

    found: dict[str, Conversion] = {}
    for name in sorted(on_disk, key=dot_natural_key):
        renamed = rename_source_key(name, renamings, [])[0]
        converted, pattern = rename_source_key(renamed, [], converters)
        if with_prefix(converted) not in known:
            converted, pattern = name, None
        if (target := with_prefix(converted)) not in known:
            continue
        if target not in found:
            converter = pattern and next(rule for rule in converters if rule.rename_source_key(renamed)[1])
            parts = converter.target_patterns if converter else [""]
            targets = [converted.replace(parts[0], part) for part in parts]
            found[target] = Conversion({with_prefix(key): key for key in targets}, converter=converter)
        found[target].on_disk[name] = renamed
    return list(found.values())


def renamed(found: Collection[Conversion]) -> dict[str, str]:
    """Return the checkpoint's name for each of the model's tensors that is loaded as it is stored."""
    return {next(iter(each.in_model)): next(iter(each.on_disk)) for each in found if not each.converter}
