"""What a TRL checkpoint needs besides the reader's state, for a resume to be exact."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from rollstream.errors import InputError

MicroBatches = list[dict[str, Tensor]]


def last_complete(output_dir: str) -> str | None:
    """Return the newest checkpoint that no kill has cut short. The trainer's state is the last file written."""
    steps = {}
    for path in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"):
        with suppress(ValueError):
            steps[json.loads(path.read_bytes())["global_step"]] = str(path.parent)
    return steps[max(steps)] if steps else None


def save_micro_batches(folder: Path, args: Any, batches: MicroBatches) -> None:
    """Save a rank's scored micro-batches in the middle of a step.

    They could not be made again: their old logprobs are of weights that are gone, and a reward may be random.
    """
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"{index}/{name}": value for index, batch in enumerate(batches) for name, value in batch.items()}
    save_file(
        {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}, _path(folder, args)
    )


def load_micro_batches(folder: Path, args: Any) -> MicroBatches:
    """Return what `save_micro_batches` saved."""
    if not (path := _path(folder, args)).exists():
        raise InputError(
            f"{folder} is from the middle of a step, and lacks {path.name}: resume it with the number of processes and "
            "the batch sizes that saved it, or take a checkpoint from the end of a step"
        )
    batches: MicroBatches = [{} for _ in range(args.steps_per_generation)]
    for key, value in load_file(path).items():
        index, name = key.split("/")
        batches[int(index)][name] = value.to(args.device)
    return batches


def _path(folder: Path, args: Any) -> Path:
    shape = f"{args.steps_per_generation}x{args.per_device_train_batch_size}"
    return folder / f"rollstream-{shape}-rank-{args.process_index}-of-{args.world_size}.safetensors"
