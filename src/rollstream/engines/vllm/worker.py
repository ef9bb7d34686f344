"""The extension that runs inside vLLM's worker processes.

To use it in a server, pass the value of `EXTENSION` to `--worker-extension-cls`. A method returns its refusal, since an
exception in one of several workers would leave the others' answers unread.
"""

from pathlib import Path
from typing import Any

from rollstream.errors import describe

EXTENSION = "rollstream.engines.vllm_worker.Extension"
"""The released import path of `Extension`, which users' servers are started with."""

_RELOADABLE_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")


class Extension:
    """Methods that vLLM mixes into its worker, so that `collective_rpc` can call them."""

    def check_published(self: Any, weights_path: str) -> str | None:
        """Return the reason why this worker cannot load a folder, or None. The worker may be asleep."""
        eplb = self.parallel_config.enable_eplb
        if obstacle := reload_obstacle(self.model_config.quantization, self.load_config.load_format, eplb):
            return obstacle
        if not any(Path(weights_path).glob("*.safetensors")):
            return f"vLLM's worker finds no safetensors in {weights_path}: it must see that folder at the same path"
        if any(len(_embeddings_in(weights_path, head)) != 1 for head in _heads_left_out(self, weights_path)):
            return f"vLLM has untied this model's output layer, and {weights_path} has no one tensor to fill it with"
        return None

    def reload_published(self: Any, weights_path: str) -> str | None:
        """Load the weights in a folder. Returns None, or the reason why the old weights were left in place.

        The folder is checked first, since a reload that fails halfway ruins the model.
        """
        if refusal := Extension.check_published(self, weights_path):
            return refusal
        _reload(self, weights_path)
        return None

    def reload_initial(self: Any) -> None:
        """Load the model's own checkpoint again. After `reload_published`, vLLM no longer knows where that is."""
        _reload(self, None)

    def use_cpu_expert_kernels(self: Any) -> None:
        """Give unadapted experts the CPU's own kernel. With `enable_lora`, vLLM picks Triton's even for a CPU."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

        with set_current_vllm_config(self.vllm_config):
            for layer in self.model_runner.get_model().modules():
                if isinstance(getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod):
                    layer.moe_config.is_lora_enabled = False
                    layer.quant_method = UnquantizedFusedMoEMethod(layer.moe_config)
                    layer.quant_method.process_weights_after_loading(layer)

    def expert_layers(self: Any) -> list[int]:
        """Return the indices of the layers that have experts. These are the modules whose routes vLLM captures."""
        from vllm.model_executor.layers.fused_moe.layer import MoERunner
        from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCaptureSource

        modules = self.model_runner.get_model().modules()
        return [module.layer_id for module in modules if isinstance(module, MoERunner | RoutedExpertsCaptureSource)]

    def unadapted_layers(self: Any, keys: list[str]) -> list[str]:
        """Return those of an adapter's tensors that this worker would not apply. vLLM skips most without a word."""
        from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
        from vllm.lora.utils import parse_fine_tuned_lora_name

        manager = self.model_runner.lora_manager._adapter_manager
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        mapper = mapper and mapper.get_rename_mapper()
        linear = [name for name, layer in manager.modules.items() if isinstance(layer, BaseLinearLayerWithLoRA)]
        adapted = {part for name in linear for part in (name, *manager.packed_modules.get(name, ()))}
        if self.model_config.use_mla:
            # While it decodes, latent attention multiplies by its own copy of this matrix.
            adapted = {name for name in adapted if not name.endswith(".kv_b_proj")}
        return [key for key in keys if parse_fine_tuned_lora_name(key, mapper)[0] not in adapted]

    def add_published_adapter(self: Any, name: str, number: int, path: str) -> str | None:
        """Load an adapter under this name and id. Returns None, or vLLM's reason for refusing it."""
        from vllm.lora.request import LoRARequest

        try:
            self.add_lora(LoRARequest(name, number, path))
        except Exception as error:
            return describe(error)
        return None


def reload_obstacle(quantization: str | None, load_format: str, eplb: bool) -> str | None:
    """Return the reason why a vLLM of these settings cannot reload weights correctly, or None."""
    if quantization:
        return (
            f"vLLM runs this model quantised ({quantization}), and new weights would not get the right scales: start "
            "it on a 16-bit checkpoint with no `quantization`, or set `training.weights: adapter` on the `vllm` engine"
        )
    if load_format not in _RELOADABLE_FORMATS:
        return f"vLLM cannot reload with load_format {load_format!r}: start it on a 16-bit checkpoint without that"
    if eplb:
        return "vLLM would reload experts into the places that `enable_eplb` has moved them from: start it without that"
    return None


def _reload(worker: Any, weights_path: str | None) -> None:
    import torch

    if worker.device.type == "cpu":
        _reset_expert_kernels(worker.model_runner.get_model())
    worker.reload_weights(weights_path=weights_path)
    with torch.no_grad():
        repair_tied_head(worker, weights_path)


def _reset_expert_kernels(model: Any) -> None:
    """Make the next reload pack the experts' matrices.

    The CPU's kernel reads them in a packed layout, and vLLM packs them only when it creates the kernel.
    """
    for layer in model.modules():
        if getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            layer.quant_method.moe_kernel = None


def repair_tied_head(worker: Any, weights_path: str | None) -> None:
    """Bring a tied output layer up to date after a reload, which skips it."""
    from safetensors import safe_open

    if weights_path:
        for head in _heads_left_out(worker, weights_path):
            ((file, name),) = _embeddings_in(weights_path, head)
            head.weight_loader(head.weight, safe_open(file, "pt").get_tensor(name))
    if worker.device.type == "cpu":
        # The CPU build multiplies by a packed copy of each matrix.
        for head in _heads(worker):
            head.quant_method.process_weights_after_loading(head)


def _heads(worker: Any) -> list[Any]:
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    return [layer for layer in worker.model_runner.get_model().modules() if isinstance(layer, ParallelLMHead)]


def _heads_left_out(worker: Any, weights_path: str) -> list[Any]:
    """Return the tied output layers that have a matrix of their own, which this folder does not fill.

    vLLM unties a model whose checkpoint holds `lm_head.weight`. It ties it again only if that equals the embeddings,
    and both are in one stage of the pipeline.
    """
    if not worker.model_config.word_embeddings_untied_by_checkpoint:
        return []
    if any(name.endswith("lm_head.weight") for _, name in _shapes_in(weights_path)):
        return []
    tensors = [tensor for _, tensor in worker.model_runner.get_model().named_parameters(remove_duplicate=False)]
    return [head for head in _heads(worker) if sum(tensor is head.weight for tensor in tensors) == 1]


def _embeddings_in(weights_path: str, head: Any) -> list[tuple[Path, str]]:
    """Return the file and name of each tensor that may be the embeddings of this output layer."""
    wanted = [head.org_vocab_size, head.embedding_dim]
    return [place for place, shape in _shapes_in(weights_path).items() if shape == wanted and "embed" in place[1]]


def _shapes_in(weights_path: str) -> dict[tuple[Path, str], list[int]]:
    from safetensors import safe_open

    files = {path: safe_open(path, "pt") for path in Path(weights_path).glob("*.safetensors")}
    return {(path, name): file.get_slice(name).get_shape() for path, file in files.items() for name in file.keys()}  # noqa: SIM118
