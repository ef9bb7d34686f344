"""`rs.sampler_logprobs`: a trainer's logprobs under the distribution that the sampler drew from.

A logprob is `z[token] - logsumexp(z + w)`, where `z` are the logits over the temperature. `w` has no gradient, and is 0
for a token that the sampler kept and -inf for one that it dropped. Which those are is known in one of three ways:

- The top-k logprobs cover the kept tokens. They are then the kept tokens, at any weights.
- They do not, or there are none, under `min_p`, `top_k` or `top_p`. The rest are those that the same rule keeps of the
  trainer's logits. Scaling them to the sampler's tail mass would hide from the ratio any mass that moves into the tail.
- They do not, under a constraint, whose grammar the trainer lacks. Only there is the tail scaled to its known mass.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollstream.client.collate import MEDIA
from rollstream.errors import InputError
from rollstream.wire.experience import CONSTRAINED, TOP_IDS, TOP_LOGPROBS
from rollstream.wire.task import DISTRIBUTION_SETTINGS

_CHUNK_LOGITS = 1 << 24
"""How many logits are in float32 at once."""
_NO_TAIL = 1e-5
"""The mass outside the top k that is only the rounding of their logprobs."""


class _Draws(NamedTuple):
    """How action tokens were sampled. Each field has an entry for each token."""

    token: Tensor
    temperature: Tensor
    min_p: Tensor
    top_k: Tensor
    top_p: Tensor
    truncated: Tensor
    constrained: Tensor
    top_ids: Tensor
    top_logprobs: Tensor

    def select(self, index: Tensor | slice) -> "_Draws":
        return _Draws(*(field[index] for field in self))


def sampler_logprobs(logits: Tensor, batch: Mapping[str, Any], *, image_token_id: int | None = None) -> Tensor:
    """Return the trainer's logprob of each action token, [renormalised as the sampler did](top-k.md#renormalising).

    At the weights that sampled a token this is `batch["logprobs"]`, so the importance ratio is 1. This needs torch.

    Args:
        logits: The model's output for `batch["input_ids"]`, as it is: not shifted, and not divided by a temperature.
        batch: What `to_torch` or `to_numpy` returned, padded or packed.
        image_token_id: A vision model's image token, which is never sampled. A batch that has images knows it.

    Returns:
        A float32 tensor in the shape of `input_ids`, with gradients. Entry `[i, t]` is about token `[i, t]`, and is 0
        outside `action_mask`.

    Raises:
        InputError: A token was sampled under `repetition_penalty`, or under a constraint without `top_logprobs`; or the
            logits do not fit the batch.
    """
    acted = _tensor(batch, "action_mask", logits.device).bool()
    if logits.shape[:-1] != acted.shape:
        raise InputError(
            f"rs.sampler_logprobs takes the logits of all the batch's {tuple(acted.shape)} tokens, and these have the "
            f"shape {tuple(logits.shape)}: it shifts them itself"
        )
    rows, columns = acted.nonzero(as_tuple=True)
    if (columns == 0).any():
        raise InputError("a row starts with an action token, which no logits predict: its experience has no prompt")
    draws = _draws(batch, rows, columns)
    if image_token_id is None:
        image_token_id = getattr(batch.get(MEDIA), "image_token_id", None)
    size = max(1, _CHUNK_LOGITS // logits.shape[-1])
    # Each chunk's float32 values are computed again in the backward pass, so that none are kept until then.
    parts = [
        checkpoint(_logprobs, chunk, draws.select(slice(n * size, (n + 1) * size)), image_token_id, use_reentrant=False)
        for n, chunk in enumerate(logits[rows, columns - 1].split(size))
    ]
    return torch.zeros_like(acted, dtype=torch.float32).index_put((rows, columns), torch.cat(parts))


def _tensor(batch: Mapping[str, Any], name: str, device: torch.device) -> Tensor:
    if name not in batch:
        raise InputError(f"the batch has no {name!r}: keep that array of `to_torch`")
    return torch.as_tensor(batch[name], device=device)


def _draws(batch: Mapping[str, Any], rows: Tensor, columns: Tensor) -> _Draws:
    """Look up how the tokens at these places were sampled, and refuse what cannot be reproduced."""

    def per_token(name: str) -> Tensor:
        return _tensor(batch, name, rows.device)[rows, columns]

    experience = rows
    if "cu_seqlens" in batch:
        experience = torch.bucketize(columns, _tensor(batch, "cu_seqlens", rows.device), right=True) - 1
    settings = {name: _tensor(batch, name, rows.device)[experience] for name in DISTRIBUTION_SETTINGS}
    for name in (name for name, values in settings.items() if values.ndim != 1):
        raise InputError(f"the experiences' own array {name!r} hides the batch's sampling setting: rename the array")
    temperature, min_p, top_k, top_p, penalty = settings.values()
    if (penalty != 1).any():
        raise InputError("rs.sampler_logprobs cannot reproduce a repetition_penalty: sample training tasks without one")
    if TOP_LOGPROBS in batch:
        top_ids, top_logprobs = per_token(TOP_IDS).long(), per_token(TOP_LOGPROBS).float()
    else:
        top_ids, top_logprobs = torch.zeros_like(rows)[:, None], torch.full_like(temperature, torch.nan)[:, None]
    sampled, constrained = temperature > 0, per_token(CONSTRAINED).bool()
    if (constrained & top_logprobs[:, 0].isnan()).any():
        raise InputError(
            "tokens were sampled under a constraint without top_logprobs, so the batch does not say which tokens the "
            "sampler kept: set sampling.top_logprobs, or clear their action_mask"
        )
    truncated = sampled & ((min_p > 0) | (top_k > 0) | (top_p < 1))
    temperature = temperature.where(sampled, 1)  # Greedy decoding reports the logprobs of temperature 1.
    token = per_token("input_ids").long()
    return _Draws(token, temperature, min_p, top_k.long(), top_p, truncated, constrained, top_ids, top_logprobs)


def _logprobs(logits: Tensor, draws: _Draws, image_token_id: int | None) -> Tensor:
    scaled = logits.float() / draws.temperature[:, None]
    if image_token_id is not None:
        scaled[:, image_token_id] = -torch.inf
    # At a low temperature the values are so large that their sum would round away a logprob.
    scaled = scaled - scaled.detach().amax(-1, keepdim=True)
    chosen = scaled.gather(-1, draws.token[:, None])[:, 0]
    if (reshaped := draws.truncated | draws.constrained).any():
        weights = torch.zeros_like(scaled)
        weights[reshaped] = _log_weights(scaled.detach()[reshaped], draws.select(reshaped))
        scaled = scaled + weights
    return chosen - scaled.logsumexp(-1)


def _log_weights(scaled: Tensor, draws: _Draws) -> Tensor:
    """Return the log of each token's weight in the sampler's normaliser."""
    listed = draws.top_logprobs.isfinite()
    top_ids = draws.top_ids.where(listed, draws.top_ids[:, :1].where(listed[:, :1], draws.token[:, None]))
    mass = draws.top_logprobs.exp().nansum(-1)
    has_tail = (mass < 1 - _NO_TAIL) & ~draws.top_logprobs.isneginf().any(-1)
    # The sampled token always counts, also once the weights have moved so far that the rule would drop it.
    weights = torch.full_like(scaled, -torch.inf).scatter_(-1, draws.token[:, None], 0)
    if (rows := has_tail & ~draws.constrained).any():
        weights[rows] = weights[rows].masked_fill(_kept_by_rule(scaled[rows], draws.select(rows)), 0)
    if (rows := has_tail & draws.constrained).any():
        weights[rows] = _scaled_tail(scaled[rows], draws.token[rows], top_ids[rows], mass[rows])
    return weights.scatter_(-1, top_ids, 0)


def _kept_by_rule(scaled: Tensor, draws: _Draws) -> Tensor:
    """Return the mask of the tokens that `min_p`, `top_k` and `top_p` keep, in that order. The largest logit is 0."""
    ordered, order = scaled.sort(descending=True)
    count = draws.top_k.where(draws.top_k > 0, ordered.shape[-1]).clamp(max=ordered.shape[-1])
    kept = (ordered >= draws.min_p.log()[:, None]) & (ordered >= ordered.gather(-1, count[:, None] - 1))
    probabilities, top_p = ordered.masked_fill(~kept, -torch.inf).softmax(-1), draws.top_p[:, None]
    kept &= (probabilities.cumsum(-1) - probabilities < top_p) | (top_p >= 1)
    return kept.scatter(-1, order, kept)


def _scaled_tail(scaled: Tensor, token: Tensor, top_ids: Tensor, mass: Tensor) -> Tensor:
    """Return the log weights that give the tokens outside the top k the mass that they had for the sampler."""
    top = torch.zeros_like(scaled, dtype=torch.bool).scatter_(-1, top_ids, True)
    # A token that is likelier than one of the top k, and is not among them, must have been forbidden.
    unlikelier = scaled <= scaled.gather(-1, top_ids).amin(-1, keepdim=True)
    tail = unlikelier.scatter_(-1, token[:, None], True) & ~top & scaled.isfinite()
    top_total, tail_total = (scaled.masked_fill(~part, -torch.inf).logsumexp(-1) for part in (top, tail))
    return torch.where(tail, (top_total - tail_total - mass.logit())[:, None], -torch.inf)
