"""`rs.mismatch`: the gap between a trainer's logprobs and the engine's."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.client.collate import MEDIA, ON_POLICY
from rollstream.errors import InputError
from rollstream.wire.experience import ROUTED_EXPERTS

log = logging.getLogger(__name__)

_MIN_TOKENS_FOR_SHIFT = 16
_LOGITS_NOT_SHIFTED = 3.0
"""The mean gap, in nats, above which the likeliest cause is that tokens were looked up in the wrong logits."""
_QUIET_SECONDS = 3600.0
"""The time for which a warning is not repeated."""
_warned_at: dict[str, float] = {}


def mismatch(
    batch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    trainer_logprobs: Any,
    *,
    on_policy: bool | None = None,
    tolerance: float = 0.06,
) -> dict[str, float]:
    """Measure the gap between a trainer's logprobs and the engine's, and log a warning if it is more than rounding.

    Only on-policy tokens are held to the tolerance. Each kind of warning is logged at most once an hour.

    Args:
        batch: What `to_torch` or `to_numpy` returned, padded or packed, or a list of a step's micro-batches.
        trainer_logprobs: The logprobs of the batch's tokens at their sampling temperature, from before the step's first
            update. Give a tensor or an array: in the shape of `input_ids`; or one column shorter, as `logits[:, :-1]`
            gives; or flat, with a value for each token of `action_mask`. For a list of batches, give a list.
        on_policy: Whether to count all of the action tokens as on-policy, or none. By default `batch["on_policy"]`
            decides for each. Pass False once the weights have been updated within the step.
        tolerance: The mean absolute gap, in nats, that counts as rounding. The default suits bfloat16. It is widened
            for a batch of few tokens.

    Returns:
        A flat dict of [metrics](monitoring.md#logprob-mismatch). One with nothing to compute it from is left out.

    Raises:
        InputError: The logprobs have none of those shapes, or the batch lacks an array.
    """
    if not tolerance > 0:
        raise InputError(f"the tolerance must be above 0, not {tolerance!r}")
    engine, trainer, acted, judged = _joined(batch, trainer_logprobs, on_policy)
    finite = acted & np.isfinite(trainer) & np.isfinite(engine)
    metrics = {"tokens": acted.sum(), "on_policy_tokens": judged.sum(), "non_finite_tokens": (acted & ~finite).sum()}
    for prefix, chosen in (("", finite), ("on_policy_", finite & judged)):
        if len(log_ratio := trainer[chosen] - engine[chosen]):
            metrics[f"{prefix}abs_mean"] = np.abs(log_ratio).mean()
            metrics[f"{prefix}abs_max"] = np.abs(log_ratio).max()
            # The cap keeps the estimate finite in float32, to which loggers convert it.
            metrics[f"{prefix}kl"] = (np.expm1(np.minimum(log_ratio, 50)) - log_ratio).mean()
    # A trainer that applies top_p to newer weights rightly gives some stale tokens -inf.
    invalid = acted & ~finite & (judged | ~np.isneginf(trainer))
    problems = {
        "shift": _shift(engine, trainer, finite, acted, tolerance),
        "invalid": f"{invalid.sum()} of {acted.sum()} action tokens have no finite logprob" if invalid.any() else None,
        "gap": _gap(engine[finite & judged], trainer[finite & judged], tolerance, batch),
    }
    if cause := next((cause for cause, text in problems.items() if text), None):
        now = time.monotonic()
        if now - _warned_at.get(cause, -math.inf) >= _QUIET_SECONDS:
            _warned_at[cause] = now
            log.warning("rs.mismatch: %s", problems[cause])
    return {f"mismatch/{name}": float(value) for name, value in (metrics | {"warning": bool(cause)}).items()}


def _gap(engine: NDArray[Any], trainer: NDArray[Any], tolerance: float, batch: Any) -> str | None:
    """Return a warning if the logprobs of these on-policy tokens differ by more than rounding."""
    if not len(engine):
        return None
    # Samples that repeat each other repeat their rounding errors too, so only different logprobs average out.
    allowed = tolerance * (1 + 5 / math.sqrt(len(np.unique(engine))))
    if (gap := np.abs(trainer - engine).mean()) <= allowed:
        return None
    causes = (
        "Is each token looked up in the logits of the position before it? Are these logprobs, and of the same model?"
        if gap > _LOGITS_NOT_SHIFTED
        else "Check that the trainer divides the logits by the temperature, has no dropout, keeps packed sequences "
        "apart, and has not updated its weights since it published them."
    )
    return (
        f"the trainer's logprobs of {len(engine)} on-policy tokens differ from the engine's by {gap:.3f} on average, "
        f"and rounding explains {allowed:.3f}. {_likely_causes(batch)}{causes} "
        "`rollstream check --engine` tests the engine's side."
    )


def _likely_causes(batch: Any) -> str:
    """Return a sentence for each thing in the batch that a plain forward pass would leave out."""
    parts = [batch] if isinstance(batch, Mapping) else batch
    causes = {
        'The batch has images: does the model get `**batch["media"]`? ': any(
            isinstance(part.get(MEDIA), Mapping) and part[MEDIA] for part in parts
        ),
        "The batch has expert routes: does the forward pass run under `rs.replay_routes`? ": any(
            ROUTED_EXPERTS in part for part in parts
        ),
    }
    return "".join(text for text, applies in causes.items() if applies)


def _shift(
    engine: NDArray[Any], trainer: NDArray[Any], finite: NDArray[Any], acted: NDArray[Any], tolerance: float
) -> str | None:
    """Return a warning if the trainer's logprobs fit the engine's far better when they are moved by one token.

    Stale tokens count too, since newer weights do not have that effect.
    """
    for by, where, about in ((1, "early", "t + 1"), (-1, "late", "t - 1")):
        moved = np.roll(trainer, by)
        both = finite & np.isfinite(moved)
        if both.sum() < max(_MIN_TOKENS_FOR_SHIFT, acted.sum() / 2) or len(np.unique(engine[both])) < 8:
            continue
        gap, moved_gap = (np.abs(each[both] - engine[both]).mean() for each in (trainer, moved))
        # Without this bound, zeros in masked positions would fit an engine that is sure of every token.
        spread = np.abs(engine[both] - np.median(engine[both])).mean()
        if gap > tolerance and moved_gap < min(gap, spread) / 3:
            return (
                f"the trainer's logprobs are off by one: they are one position {where}, so that the entry for token t "
                f"is about token {about}. They differ from the engine's by {gap:.3f} on average, and by "
                f"{moved_gap:.3f} once moved. Entry t of a batch's arrays is about token t, which the logits at t - 1 "
                'predict: compare `logits[:, :-1]` with `batch["logprobs"][:, 1:]`.'
            )
    return None


def _joined(batch: Any, trainer_logprobs: Any, on_policy: bool | None) -> list[NDArray[Any]]:
    """Return the engine's and the trainer's logprobs, the action mask and the on-policy mask, each as one flat row."""
    if isinstance(batch, Mapping):
        batch, trainer_logprobs = [batch], [trainer_logprobs]
    elif not isinstance(batch, Sequence) or not all(isinstance(part, Mapping) for part in batch):
        raise InputError(f"rs.mismatch takes what `to_torch` or `to_numpy` returns, not a {type(batch).__name__}")
    elif not isinstance(trainer_logprobs, Sequence) or len(trainer_logprobs) != len(batch):
        raise InputError(f"rs.mismatch was given a list of {len(batch)} batches, and needs as long a list of logprobs")
    parts = [(np.empty(0), np.empty(0), np.empty(0, np.bool_), np.empty(0, np.bool_))]
    for part, given in zip(batch, trainer_logprobs, strict=True):
        for name in ("logprobs", "action_mask", *([ON_POLICY] if on_policy is None else [])):
            if name not in part:
                remedy = ", or pass on_policy=True or False" if name == ON_POLICY else ""
                raise InputError(f"the batch has no {name!r}: keep that array of `to_torch`{remedy}")
        acted = _to_numpy(part["action_mask"]).astype(np.bool_)
        engine = _to_numpy(part["logprobs"]).astype(np.float64)
        judged = _to_numpy(part[ON_POLICY]).astype(np.bool_) if on_policy is None else np.full(acted.shape, on_policy)
        if not acted.shape == engine.shape == judged.shape:
            raise InputError(f"the batch's logprobs, action_mask and {ON_POLICY} differ in shape: cut all or none")
        parts.append((engine, _aligned(_to_numpy(given), acted), acted, judged & acted))
    return [np.concatenate([array.ravel() for array in arrays]) for arrays in zip(*parts, strict=True)]


def _aligned(given: NDArray[Any], acted: NDArray[Any]) -> NDArray[Any]:
    """Return the trainer's logprobs in the shape of the batch, with NaN where it gave none."""
    aligned = np.full(acted.shape, np.nan)
    if not acted.size and not given.size:
        return aligned
    if given.shape == (acted.sum(),):
        aligned[acted] = given
        return aligned
    shape = (1, *given.shape) if given.ndim == 1 and acted.shape[:-1] == (1,) else given.shape
    if shape == acted.shape:
        aligned[...] = given
    elif shape == aligned[..., 1:].shape and not acted[..., 0].any():
        aligned[..., 1:] = given
    else:
        raise InputError(
            f"the trainer's logprobs have the shape {given.shape}. For this batch give {acted.shape}, with entry t "
            f"about token t; or {aligned[..., 1:].shape}, without the first token; or ({acted.sum()},), for the action "
            "tokens alone"
        )
    return aligned


def _to_numpy(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        # numpy has no bfloat16.
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.asarray(values)
