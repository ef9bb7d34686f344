"""The GPUs of this process. Nothing here imports torch or initialises CUDA."""

import gc
import sys


def free_gpu_cache() -> None:
    """Give the GPU memory that torch has cached back to the driver, so that another process can use it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()  # Tensors in reference cycles, such as those of an autograd graph, still hold their memory.
        torch.cuda.empty_cache()
