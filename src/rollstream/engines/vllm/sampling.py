"""A request in vLLM's terms, which are the same for its Python API and its server. Nothing here imports vLLM."""

from typing import Any

from rollstream.engines.common import stop_ids_of
from rollstream.engines.protocol import Constraint, Request
from rollstream.errors import PermanentError
from rollstream.wire import Sampling


def check_temperature(sampling: Sampling) -> None:
    """Raise PermanentError for a temperature so low that vLLM would replace it."""
    if 0 < sampling.temperature < 0.01:
        raise PermanentError(f"vLLM would sample at temperature 0.01, not {sampling.temperature:g}: use that, or 0")


def vllm_settings(request: Request) -> dict[str, Any]:
    """Return the sampling parameters of a request, but for its constraint.

    Defaults are spelled out, since a server would take a missing setting from the model's generation_config.json.
    """
    sampling = request.sampling
    settings: dict[str, Any] = {
        "seed": request.seed,
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "ignore_eos": sampling.ignore_eos,
        "logprobs": sampling.top_logprobs,
    }
    if stop_ids := stop_ids_of(request):
        settings["stop_token_ids"] = stop_ids
    if sampling.stop:
        settings |= {"stop": list(sampling.stop), "skip_special_tokens": False, "spaces_between_special_tokens": False}
    return settings


def vllm_constraint(constraint: Constraint) -> dict[str, Any]:
    """Return a constraint as the fields of `StructuredOutputsParams`."""
    if constraint.grammar is not None:
        return {"grammar": constraint.grammar}
    if constraint.choices:
        return {"choice": list(constraint.choices)}
    return {"json": constraint.schema} if constraint.regex is None else {"regex": constraint.regex}
