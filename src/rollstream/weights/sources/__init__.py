"""Sources of weights: models, state dicts, checkpoint folders and LoRA adapters, as named tensors."""
