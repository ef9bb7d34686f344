"""Checks and settings that the engines share. Nothing here imports torch."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from pydantic import ValidationError

from rollstream.config.engine import EngineConfig
from rollstream.config.section import Section, explain
from rollstream.engines.protocol import Engine, Request
from rollstream.errors import InputError, PermanentError, describe
from rollstream.wire import Floats, Ids
from rollstream.wire.experience import TOP_IDS, TOP_LOGPROBS
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens

S = TypeVar("S", bound=Section)

NO_LOGPROB = -9999
"""The logprob that OpenAI-compatible servers write where they have none."""


def read_args(section: type[S], config: EngineConfig) -> S:
    """Validate `engine.args` as the given section, and raise InputError if they do not fit it."""
    try:
        return section.model_validate(config.args)
    except ValidationError as error:
        raise InputError(explain(error, "engine.args")) from None


def check_model(config: EngineConfig) -> None:
    """Raise unless the model and `engine.tokenizer` are folders, are in the Hugging Face cache, or can be fetched."""
    if config.tokenizer:
        _check_source("tokenizer", config.tokenizer, "tokenizer_config.json", config.tokenizer_source[1])
    if config.kind == "sim" or config.is_plugin or (config.kind == "openai" and config.tokenizer):
        return  # Nothing is loaded from `engine.model` here, or only the user's code knows what.
    if config.kind == "vllm" and ("://" in config.model or config.args.keys() & {"config_format", "hf_config_path"}):
        return  # vLLM can load from places and formats that this check does not know.
    file = "tokenizer_config.json" if config.kind == "openai" else "config.json"
    _check_source("model", config.model, file, config.args.get("revision"))


def _check_source(what: str, name: str, file: str, revision: str | None) -> None:
    if (path := Path(name)).is_absolute() or path.exists():
        if not path.exists():
            raise InputError(f"unknown {what}: there is no folder {name}")
        if path.is_dir() and not (path / file).is_file():
            raise InputError(f"unknown {what}: the folder {name} has no {file}")
        return
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if not isinstance(try_to_load_from_cache(name, file, revision=revision), str):
            hf_hub_download(name, file, revision=revision)
    except errors.GatedRepoError:
        raise InputError(f"the {what} {name} is gated: accept its terms on Hugging Face and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"unknown {what} {name!r}: it is no folder, and no model on Hugging Face (a private one needs HF_TOKEN)"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise InputError(
            f"unknown {what} {name!r}: it is no folder, it is not in the cache, and Hugging Face did not supply it"
        ) from None
    except Exception as error:
        raise InputError(f"cannot fetch {file} of the {what} {name!r}: {describe(error).splitlines()[0]}") from None


def check_ids(tokens: Ids, vocab_size: int) -> None:
    """Raise PermanentError if there are no tokens, or if an id is not in the vocabulary.

    Such an id would fail the whole batch, and on a GPU the whole process.
    """
    if not len(tokens):
        raise PermanentError("the prompt has no tokens")
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise PermanentError(f"token id {unknown[0]} is outside the model's vocabulary of {vocab_size}")


def check_top_logprobs(count: int, vocab_size: int) -> None:
    if count > vocab_size:
        raise PermanentError(f"top_logprobs is {count}, and the model's vocabulary has {vocab_size} tokens")


def route_dtype(num_experts: int) -> type[np.integer[Any]]:
    """Return the smallest type for the index of an expert that torch can compute with."""
    return np.uint8 if num_experts <= 256 else np.int16


def stop_ids_of(request: Request) -> list[int]:
    """Return the request's stop tokens, which `ignore_eos` turns off as it does the model's own."""
    return [] if request.sampling.ignore_eos else [int(token) for token in request.stop_ids]


async def score_with(engine: Engine, tokens: Ids, top_logprobs: int, media: tuple[Media, ...]) -> Floats | Scores:
    """Call `score` with only the options that are in use, since an engine need not take those that it lacks."""
    options: dict[str, Any] = {"top_logprobs": top_logprobs, "media": media}
    return await engine.score(tokens, **{name: value for name, value in options.items() if value})


def reply_fault(request: Request, tokens: Tokens, *, whole: bool = True) -> str | None:
    """Describe what is wrong with a reply from code that is not ours, or return None. `whole` is false for a chunk."""
    sampling, ids, logprobs = request.sampling, tokens.ids, tokens.logprobs
    if ids.ndim != 1 or not 1 <= len(ids) <= sampling.max_tokens:
        return f"token ids of shape {ids.shape}, where max_tokens is {sampling.max_tokens}"
    if logprobs.shape != ids.shape or not np.isfinite(logprobs).all():
        return "a reply without a logprob for each token"
    # Rounding can put the logprob of a certain token just above 0.
    if len(impossible := logprobs[(logprobs <= NO_LOGPROB) | (logprobs > 1e-3)]):
        return f"the logprob {impossible[0]:g}, which no sampled token can have"
    for name, array in tokens.arrays.items():
        if array.shape[:1] != ids.shape:
            return f"{len(ids)} tokens, and an array {name!r} of shape {array.shape}"
    for name in (TOP_IDS, TOP_LOGPROBS) if sampling.top_logprobs else ():
        if name not in tokens.arrays or tokens.arrays[name].shape[1:] != (sampling.top_logprobs,):
            return f"no array {name!r} with {sampling.top_logprobs} entries for each token"
    for name, array in tokens.input_arrays.items() if whole else ():
        if len(array) != (inputs := len(request.prompt) - request.input_start + len(ids) - 1):
            return f"an input array {name!r} of shape {array.shape}, where the model has read {inputs} new tokens"
    starts, ends = [start for start, _, _ in tokens.spans], [end for _, end, _ in tokens.spans]
    if [*starts, len(ids)] != [0, *ends] or starts != sorted(starts):
        return f"{len(ids)} tokens, and version spans {tokens.spans} that do not cover them"
    if tokens.finish_reason not in (("stop", "length") if whole else ("",)):
        return f"a {'reply' if whole else 'chunk'} with the finish_reason {tokens.finish_reason!r}"
    if np.isin(ids[:-1] if tokens.finish_reason == "stop" else ids, stop_ids_of(request)).any():
        return "a reply that does not stop at one of the request's stop tokens"
    if tokens.finish_reason == "stop" and sampling.ignore_eos and not sampling.stop:
        return "a reply that stops at an end token, though `ignore_eos` is set"
    return None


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
