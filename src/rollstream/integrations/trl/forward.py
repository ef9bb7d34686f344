"""The trainer's forward pass over the experiences behind TRL's rows.

Each experience runs as the engine saw it: behind its own prompt, with its images and its expert routes. Its logprobs
then go to their places in the joined completion of its row.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.client.collate import MEDIA, length_of
from rollstream.client.forward.logprob_gap import mismatch
from rollstream.client.forward.route_replay import replay_routes
from rollstream.client.step import MicroBatch
from rollstream.integrations.trl.rollouts import Rollout, experiences_in, reshaped_by
from rollstream.wire import Experience
from rollstream.wire.experience import ROUTED_EXPERTS, TOP_IDS, TOP_LOGPROBS

_IGNORED_LABEL = -100
_COVERED = 0.999
"""The share of the sampler's probability that the top k must have, to count as all the tokens that it kept."""


class SamplerSupport(NamedTuple):
    """How the trainer can reproduce the distribution behind each of an experience's response tokens."""

    ids: NDArray[np.int32] | None
    """The tokens that the sampler kept, padded with -1. A row with none is normalised over the whole vocabulary."""
    known: NDArray[np.bool_]
    """Whether that gives the sampler's distribution."""


def support_of(experience: Experience) -> SamplerSupport:
    """Return the sampler's support, which is known if nothing narrowed it or if the delivered top k cover it."""
    rules, sampled = reshaped_by(experience), experience.action_mask
    narrowed = sampled & (experience.constrained | any(rule != "a constraint" for rule in rules))
    if not narrowed.any() or TOP_IDS not in experience.arrays or "repetition_penalty" in rules:
        return SamplerSupport(None, ~narrowed)
    top = experience.arrays[TOP_LOGPROBS]
    ids = np.where(np.isfinite(top), experience.arrays[TOP_IDS], -1)
    covered = (np.exp(top).sum(-1) > _COVERED) & (ids == experience.response_ids[:, None]).any(-1)
    return SamplerSupport(np.where((narrowed & covered)[:, None], ids, -1), ~narrowed | covered)


def forward(
    trainer: Any,
    model: Any,
    rollouts: Sequence[Rollout | None],
    width: int,
    *,
    like: Experience | None,
    aux_loss: bool,
    version: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the logprobs and entropies of rows, each `[rows, width]`, and a mixture of experts' auxiliary loss.

    `like` is any experience of the step, which shapes a batch of padding. With the `version` that the model has, a gap
    to the engine's logprobs of that version is warned of.
    """
    experiences, pad_id = experiences_in(rollouts), trainer._tokenizer.pad_token_id
    processor = trainer.processing_class if trainer.args.trust_remote_code and trainer._is_vlm else None
    batch = MicroBatch(experiences, False, like, version).to_torch(
        pad_id, trainer.accelerator.device, processor=processor
    )
    if multiple := trainer.pad_to_multiple_of:
        _pad(batch, multiple, pad_id)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")} | batch[MEDIA]
    inputs["labels"] = batch["input_ids"].masked_fill(~batch["action_mask"], _IGNORED_LABEL)
    if aux_loss:
        inputs["output_router_logits"] = True
    support = _support_ids(experiences, batch["input_ids"]) if trainer.vllm_importance_sampling_correction else None
    routing = replay_routes(model, batch) if ROUTED_EXPERTS in batch else nullcontext()
    with routing, trainer.accelerator.autocast():
        outputs = model(**inputs, score_ids=support, fused_lm_head=True)
    logprobs = outputs.log_probs
    if support is not None:
        kept = support[:, 1:] >= 0
        # The finite filler keeps NaN out of the gradient of a token that has no support.
        mass = outputs.score_log_probs.masked_fill(~kept, torch.finfo(torch.float32).min).logsumexp(-1)
        logprobs = logprobs - torch.where(kept.any(-1), mass, 0)
    if version is not None:
        mismatch(batch, logprobs)
    places = torch.from_numpy(_places(rollouts, width, logprobs.shape[1])).to(logprobs.device)
    joined = [values.flatten()[places].masked_fill(places < 0, 0) for values in (logprobs, _entropy(outputs))]
    return joined[0], joined[1], outputs.aux_loss


def _entropy(outputs: Any) -> Tensor:
    """Return the entropies, which the head of TRL's reference model does not compute."""
    entropy: Tensor = torch.zeros_like(outputs.log_probs) if outputs.entropy is None else outputs.entropy
    return entropy


def _pad(batch: Mapping[str, Any], multiple: int, pad_id: int) -> None:
    """Widen a batch's per-token tensors in place, so that kernels which are compiled for each shape see few."""
    shape = batch["input_ids"].shape
    per_token = [(batch, name) for name in batch if name != MEDIA]
    per_token += [(batch[MEDIA], name) for name in batch[MEDIA] if name.endswith("token_type_ids")]
    for holder, name in per_token:
        if (tensor := holder[name]).shape[:2] == shape:
            extra = (shape[0], -shape[1] % multiple, *tensor.shape[2:])
            holder[name] = torch.cat([tensor, tensor.new_full(extra, pad_id if name == "input_ids" else 0)], 1)  # type: ignore[index]


def _support_ids(experiences: Sequence[Experience], input_ids: Tensor) -> Tensor | None:
    supports = {row: ids for row, one in enumerate(experiences) if (ids := support_of(one).ids) is not None}
    if not supports:
        return None
    padded = np.full((*input_ids.shape, max(ids.shape[1] for ids in supports.values())), -1, np.int64)
    for row, ids in supports.items():
        padded[row, experiences[row].prompt_length : length_of(experiences[row]), : ids.shape[1]] = ids
    return torch.from_numpy(padded).to(input_ids.device)


def _places(rollouts: Sequence[Rollout | None], width: int, stride: int) -> NDArray[np.int64]:
    """Return where each token of the rows' completions is in the flattened outputs, or -1 for padding."""
    places, sequence = np.full((len(rollouts), width), -1, np.int64), 0
    for row, rollout in enumerate(rollouts):
        spans = [np.empty(0, np.int64)]
        for experience in rollout.experiences if rollout else ():
            # The output at one position is about the next token.
            spans.append(sequence * stride + np.arange(experience.prompt_length, length_of(experience)) - 1)
            sequence += 1
        joined = np.concatenate(spans)[:width]
        places[row, : len(joined)] = joined
    return places
