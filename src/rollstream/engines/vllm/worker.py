"""The extension that runs inside vLLM's worker processes.

To use it in a server, pass the value of `EXTENSION` to `--worker-extension-cls`.
"""

from typing import Any

EXTENSION = "rollstream.engines.vllm_worker.Extension"
"""The released import path of `Extension`, which users' servers are started with."""


class Extension:
    """Methods that vLLM mixes into its worker, so that `collective_rpc` can call them."""

    def reload_published(self: Any, weights_path: str) -> str | None:
        """Load the weights in a folder. Returns None, or the reason why the old weights were left in place.

        The folder is checked first, since a reload that fails halfway ruins the model.
        """
        from pathlib import Path

        import torch
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        if not any(Path(weights_path).glob("*.safetensors")):
            return f"vLLM's worker finds no safetensors in {weights_path}"
        self.reload_weights(weights_path=weights_path)
        if self.device.type == "cpu":
            # The CPU build multiplies by a packed copy of each matrix, and does not refresh a tied output layer's.
            with torch.no_grad():
                for layer in self.model_runner.get_model().modules():
                    if isinstance(layer, ParallelLMHead) and self.model_config.hf_text_config.tie_word_embeddings:
                        layer.quant_method.process_weights_after_loading(layer)
        return None
