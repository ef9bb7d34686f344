"""The performance targets, and the check of measured figures against them."""

import statistics
from collections.abc import Iterator
from fnmatch import filter as matching
from math import inf, isnan, nan
from operator import sub, truediv

from benchmarks.harness import Figures

# Each target has a label, a lower and an upper bound, and either one figure or two with an operator between them.
_TARGETS = [
    ("in memory / Trinity's", 14, inf, "memory.tasks_per_s", truediv, "trinity_*.memory_tasks_per_s"),
    ("in memory / the bare path's", 0.7, inf, "memory.tasks_per_s", truediv, "bare_memory.tasks_per_s"),
    ("through the engine / bare path", 0.85, inf, "through_engine.tasks_per_s", truediv, "bare_durable.tasks_per_s"),
    ("durable / Trinity's default", 12, inf, "durable.tasks_per_s", truediv, "trinity_*.default_tasks_per_s"),
    ("agent turns/s / a bare loop's", 0.7, inf, "agent_load.ratio_to_bare"),
    ("the same, if that loop tokenizes", 0.7, inf, "agent_load.ratio_to_bare_text"),
    ("the first, if a reply takes 0.5 s", 0.7, inf, "agent_load_generating.ratio_to_bare"),
    ("runner CPU for a turn, at 200 / 20 turns", 0, 1.2, "turn_cost.runner_ratio"),
    ("ms that the gateway adds to a turn", -inf, 10, "gateway_turn.added_ms_*"),
    ("% of slots busy, short tasks", 97, inf, "short_tasks.percent"),
    ("the same, through the engine's actor", 97, inf, "short_tasks_through_engine.percent"),
    ("% of slots busy, long tail", 98, inf, "long_tail.percent"),
    ("tokens/s / AsyncLLM's", 0.95, inf, "vllm.ratio"),
    ("the same, with a core left free", 0.95, inf, "vllm_spare.ratio"),
    ("the demo's tokens/s / one generate's", 0.9, inf, "demo.ratio"),
    ("steps at staleness 2 / 0", 1.85, inf, "staleness.steps_per_hour_at_2", truediv, "staleness.steps_per_hour_at_0"),
    ("groups dropped or over the bound", 0, 0, "staleness.dropped"),
    ("ms for one task", 0, 20, "latency.ms"),
    ("the same, through the engine's actor", 0, 20, "latency_through_engine.ms"),
    ("runners' MiB for 10,000 samples", 0, 1024, "in_flight.runner_mib"),
    ("cost at a backlog of 1,000,000 / 10,000", 0, 1.2, "backlog.*_at_1000000", truediv, "backlog.*_at_10000"),
    # The halves are 500,000 tasks apart, so this much is 32 bytes a task.
    ("MiB that the services grew", -inf, 15, "million.processes_late_mib", sub, "million.processes_early_mib"),
    ("MiB that Redis grew", -inf, 15, "million.redis_late_mib", sub, "million.redis_early_mib"),
    ("scheduler's cost at 256 runners / 8", 0, 1.2, "many_runners.ms_at_256", truediv, "many_runners.ms_at_8"),
    ("the same, with all 256 busy", 0, 1.2, "busy_runners.ms_at_256", truediv, "busy_runners.ms_at_8"),
    ("groups of 100 MB / plain Redis", 0.5, inf, "*_100_mb.ours_mb_per_s", truediv, "*_100_mb.plain_mb_per_s"),
    ("a process's memory / a group of 1 GB", 0, 3, "large_group.*_peak"),
    ("ms of the longest command meanwhile", 0, 100, "large_group.longest_command_ms"),
    ("full publication / plain save and load", 0, 1.5, "full_weights.publish_s", truediv, "full_weights.plain_s"),
    ("% of the bytes in a delta of 2%", 0, 10, "delta_weights.percent_of_bytes"),
    ("the trainer's extra memory, in shards", 0, 2, "*_weights.*_shards"),
    ("wire size without text / raw arrays", 0, 1.05, "wire.ratio"),
    ("s to import", 0, 0.5, "start_up.import_s"),
    ("s for --help", 0, 0.5, "start_up.help_s"),
    ("s to the first group, less Ray's start", -inf, 3, "first_group.stack_s", sub, "first_group.ray_s"),
    ("% of a core when idle, less Ray's", -inf, 3, "idle.percent_of_a_core", sub, "idle_ray.percent_of_a_core"),
]


def best(figures: Figures, pattern: str) -> float:
    """Return the highest median among the figures whose names match `pattern`, or NaN if none does."""
    return max((statistics.median(figures[name]) for name in matching(figures, pattern)), default=nan)


def verdicts(figures: Figures) -> Iterator[str]:
    """Yield a line for each target whose figures were measured, saying whether it was met."""
    for label, least, most, pattern, *against in _TARGETS:
        value = best(figures, pattern)
        if against:
            combine, other = against
            value = combine(value, best(figures, other))
        if not isnan(value):
            goal = f"at least {least}" if most == inf else f"at most {most}"
            yield f"{label:<44}{value:>10.4g}   {'met' if least <= value <= most else 'MISSED'}: {goal}"
