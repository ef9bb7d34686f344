"""Works out which tensors an engine takes, from the checkpoint that it loaded."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollstream.config.engine import EngineConfig
from rollstream.errors import describe
from rollstream.weights.architecture import Architecture
from rollstream.weights.checkpoint import INDEX, Stored, headers_of, tensors_of
from rollstream.weights.checks import sample_of
from rollstream.weights.conversion import conversions, renamed
from rollstream.wire.weights import Layout

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"\.\d+\.")


def own_checkpoint(config: EngineConfig) -> dict[str, Stored]:
    """Describe the tensors of the model's own checkpoint. It is empty unless this machine has them as safetensors."""

    def find(file: str) -> Path | None:
        if Path(config.model).is_dir():
            return path if (path := Path(config.model, file)).is_file() else None
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(
            config.model, file, config.args.get("download_dir"), config.args.get("revision")
        )
        return Path(cached) if isinstance(cached, str) else None

    index = find(INDEX)
    files = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else ["model.safetensors"]
    paths = [path for file in files if (path := find(file))]
    return headers_of(paths) if len(paths) == len(files) else {}


def model_layout(config: EngineConfig, dtype: str | None) -> Layout | None:
    """Return what an engine of this config and dtype takes, or None if it has no model that transformers knows."""
    if config.kind == "sim" or not config.model:
        return None
    try:
        *_, model = Architecture(config.model, config.args).on_meta()
        # A user's own engine may quantise what it is given.
        quantization = None if config.is_plugin else config.args.get("quantization") or quantization_of(model.config)
        layout = _layout(model, {} if quantization_of(model.config) else own_checkpoint(config))
    except Exception as error:
        log.warning("published weights cannot be compared with %s: %s", config.model, describe(error))
        return None
    layout.dtype, layout.quantization = dtype, quantization
    return layout


def quantization_of(hf_config: Any) -> str | None:
    """Return the method by which a model's checkpoint is quantised, or None if it is not."""
    for config in (hf_config, hf_config.get_text_config()):
        if settings := getattr(config, "quantization_config", None):
            return str(dict(settings).get("quant_method", "quantization_config"))
    return None


def _layout(model: Any, stored: Mapping[str, Stored]) -> Layout:
    """Return the layout of a checkpoint of a model on the meta device. With none, it is what transformers saves."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    saved = stored or revert_weight_conversion(model, dict(state))
    shapes = {name: tuple(tensor.shape) for name, tensor in saved.items()}
    found = conversions(model, state, shapes)
    in_model = {name: next(iter(each.in_model)) for each in found for name in each.on_disk}
    on_disk, loaded = renamed(found), {name for each in found for name in each.in_model}

    tied: dict[str, str] = {}
    for copy, source in model.all_tied_weights_keys.items():
        if source not in on_disk:
            copy, source = source, copy
        if source in on_disk:
            tied[on_disk.get(copy, copy)] = on_disk[source]
    shapes |= {copy: shapes[source] for copy, source in tied.items()}

    # Tensors that transformers does not load, such as a head for speculative decoding, are in no trainer's model.
    optional = [[name] for name in saved if name not in in_model]
    if model.config.get_text_config() is not model.config:
        text = (model.get_decoder(), model.get_output_embeddings())
        prefixes = tuple(f"{name}." if name else "" for name, module in model.named_modules() if module in text)
        optional += [[name for name, target in in_model.items() if not target.startswith(prefixes)]]

    kept_wide = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    usual = Counter(each.dtype for each in stored.values() if len(each.shape) > 1).most_common(1)
    uncast = [name for name, target in in_model.items() if any(part in target for part in kept_wide)]
    uncast += [name for name, each in stored.items() if len(each.shape) > 1 and each.dtype == "F32" != usual[0][0]]

    skipped = {*tied, *(name for names in optional for name in names)}
    # One matrix of each kind in the blocks is sampled, since an adapter that was merged in changed only some kinds.
    matrices = [name for name in on_disk.values() if name in stored and len(shapes[name]) == 2 and name not in skipped]
    of_kind = {_NUMBER.sub(".", name): name for name in matrices if _NUMBER.search(name)}
    sampled = tensors_of(stored).items(of_kind.values())
    return Layout(
        shapes,
        tied,
        [names for names in optional if names],
        unused=[name for name, _ in model.named_buffers() if name in state and name not in loaded],
        uncast=uncast,
        samples={name: sample_of(tensor) for name, tensor in sampled},
    )
