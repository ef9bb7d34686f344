"""What runs inside vLLM's worker processes. For a server: `--worker-extension-cls` with the value of `EXTENSION`."""

from typing import Any

EXTENSION = "rollstream.engines.vllm_worker.Extension"
"""The released import path of `Extension`, which users' servers are started with."""


class Extension:
    """vLLM mixes this into its worker, so that `collective_rpc` can call these methods."""

    def reload_published(self: Any, weights_path: str) -> str | None:
        """Returns why the weights were left alone, if they were: a reload that fails halfway ruins the model."""
        from pathlib import Path

        import torch
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        if not any(Path(weights_path).glob("*.safetensors")):
            return f"vLLM's worker finds no safetensors in {weights_path}"
        self.reload_weights(weights_path=weights_path)
        if self.device.type == "cpu":
            # The CPU build multiplies by a packed copy of each matrix, and forgets to renew a tied output layer's.
            with torch.no_grad():
                for layer in self.model_runner.get_model().modules():
                    if isinstance(layer, ParallelLMHead) and self.model_config.hf_text_config.tie_word_embeddings:
                        layer.quant_method.process_weights_after_loading(layer)
        return None
