"""Checks and settings that the engines share. Nothing here imports torch."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
from pydantic import ValidationError

from rollstream.config.engine import EngineConfig
from rollstream.config.section import Section, explain
from rollstream.errors import InputError, PermanentError, describe
from rollstream.wire import Ids, Sampling

S = TypeVar("S", bound=Section)


def read_args(section: type[S], config: EngineConfig) -> S:
    """Validate `engine.args` as the given section, and raise InputError if they do not fit it."""
    try:
        return section.model_validate(config.args)
    except ValidationError as error:
        raise InputError(explain(error, "engine.args")) from None


def check_model(config: EngineConfig) -> None:
    """Raise unless the model is a folder, is in the Hugging Face cache, or can be fetched into it."""
    name, revision = config.model, config.args.get("revision")
    if config.kind == "vllm" and ("://" in name or config.args.keys() & {"config_format", "hf_config_path"}):
        return  # vLLM can load from places and formats that this check does not know.
    file = "tokenizer_config.json" if config.kind == "openai" else "config.json"
    if (path := Path(name)).is_absolute() or path.exists():
        if not path.exists():
            raise InputError(f"unknown model: there is no folder {name}")
        if path.is_dir() and not (path / file).is_file():
            raise InputError(f"unknown model: the folder {name} has no {file}")
        return
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if not isinstance(try_to_load_from_cache(name, file, revision=revision), str):
            hf_hub_download(name, file, revision=revision)
    except errors.GatedRepoError:
        raise InputError(f"the model {name} is gated: accept its terms on Hugging Face and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"unknown model {name!r}: it is no folder, and no model on Hugging Face (a private one needs HF_TOKEN)"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise InputError(
            f"unknown model {name!r}: it is no folder, it is not in the cache, and Hugging Face did not supply it"
        ) from None
    except Exception as error:
        raise InputError(f"cannot fetch {file} of the model {name!r}: {describe(error).splitlines()[0]}") from None


def check_ids(tokens: Ids, vocab_size: int) -> None:
    """Raise PermanentError if there are no tokens, or if an id is not in the vocabulary.

    Such an id would fail the whole batch, and on a GPU the whole process.
    """
    if not len(tokens):
        raise PermanentError("the prompt has no tokens")
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise PermanentError(f"token id {unknown[0]} is outside the model's vocabulary of {vocab_size}")


def check_temperature(sampling: Sampling) -> None:
    """Raise PermanentError for a temperature so low that vLLM would replace it."""
    if 0 < sampling.temperature < 0.01:
        raise PermanentError(f"vLLM would sample at temperature 0.01, not {sampling.temperature:g}: use that, or 0")


def cpu_threads(config: EngineConfig) -> int:
    """Return the user's OMP_NUM_THREADS, or else this engine's share of the cores that the process may use."""
    # Ray sets the variable to 1 in an actor that reserves no CPU. The environment that the process started with has
    # only the user's value.
    with suppress(psutil.Error, KeyError, ValueError):
        return max(1, int(psutil.Process().environ()["OMP_NUM_THREADS"]))
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(1, cores // config.count)
