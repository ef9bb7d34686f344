"""A step's metrics as one flat dict of floats, which wandb and TensorBoard accept as it is."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from rollstream.monitoring.reduce import by_sample, reduce, summarize
from rollstream.wire import Group
from rollstream.wire.journal import DROPPED, RECOVERY, StepCounts


def of_step(
    groups: Sequence[Group], staleness: int, counts: StepCounts | None = None, replayed: bool = False
) -> dict[str, float]:
    """Return the metrics of a step's groups. A metric with no data to compute it from is left out, and never NaN."""
    summaries = [summarize(group) for group in groups]
    rewards = [reward for summary in summaries for reward in summary.rewards]
    lengths = [sum(len(turn.response_ids) for turn in turns) for group in groups for turns in by_sample(group)]
    sampled = [e.logprobs[e.action_mask] for group in groups for e in group.experiences]
    actions = sum(map(len, sampled))

    metrics = reduce(summary.metrics for summary in summaries)
    metrics |= {name: metrics.pop(f"{name}:sum", 0) for name in RECOVERY}
    metrics |= {"groups": len(groups), "samples": len(lengths), "action_tokens": actions, "staleness": staleness}
    metrics["replayed"] = replayed
    if counts:
        metrics |= {f"groups_{outcome}": getattr(counts, outcome) for outcome in DROPPED}
        if counts.reward is not None:
            metrics["reward_before_filtering"] = counts.reward
    if rewards:
        metrics |= {"reward_std": pstdev(rewards), "reward_min": min(rewards), "reward_max": max(rewards)}
        metrics["zero_variance_groups"] = fmean(len(set(s.rewards)) == 1 for s in summaries if s.rewards)
    if groups:
        metrics["response_tokens_max"] = max(lengths, default=0)
        metrics["version_min"] = min(summary.oldest_version for summary in summaries)
        metrics["version_max"] = max(summary.newest_version for summary in summaries)
    if actions:
        metrics["logprob"] = sum(float(logprobs.sum(dtype=float)) for logprobs in sampled) / actions
    return {f"rollout/{name}": float(value) for name, value in sorted(metrics.items())}
