"""Runs the benchmarks one after another, each in a process of its own, and prints medians and ratios."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import footprint, occupancy, throughput
from benchmarks.harness import Figures

OURS = {
    measure.__name__: measure
    for measure in (
        throughput.memory,
        throughput.durable,
        throughput.through_engine,
        throughput.latency,
        throughput.backlog,
        occupancy.short_tasks,
        occupancy.short_tasks_through_engine,
        occupancy.long_tail,
        occupancy.staleness,
        footprint.in_flight,
        footprint.wire,
        footprint.start_up,
        footprint.idle,
        footprint.million,
    )
}
_BASELINE = [sys.executable, "-m"]
COMMANDS = {
    "bare_memory": [*_BASELINE, "benchmarks.baselines.bare"],
    "bare_durable": [*_BASELINE, "benchmarks.baselines.bare", "--durable"],
    "rq_jobs": [*_BASELINE, "benchmarks.baselines.rq_jobs"],
    **{f"trinity_{count}": [*_BASELINE, "benchmarks.baselines.trinity", "--runners", str(count)] for count in (2, 8)},
    **{name: [*_BASELINE, "benchmarks", "--one", name] for name in OURS},
    "vllm": [".venv-vllm/bin/python", "-m", "benchmarks.vllm_share"],
}
# A name, then the figure above the line and the figures below it, of which the best counts.
RATIOS = [
    ("in memory, against the bare path", "memory.tasks_per_s", "bare_memory.tasks_per_s"),
    ("durable, against the bare path", "durable.tasks_per_s", "bare_durable.tasks_per_s"),
    ("in memory, against Trinity", "memory.tasks_per_s", *(f"trinity_{n}.memory_tasks_per_s" for n in (2, 8))),
    ("durable, against Trinity", "durable.tasks_per_s", *(f"trinity_{n}.default_tasks_per_s" for n in (2, 8))),
    ("max_staleness 2, against 0", "staleness.steps_per_hour_at_2", "staleness.steps_per_hour_at_0"),
    ("a backlog of 1,000,000", "backlog.cpu_s_per_1000_at_1000000", "backlog.cpu_s_per_1000_at_10000"),
    ("the stack, against AsyncLLM", "vllm.stack_tokens_per_s", "vllm.direct_tokens_per_s"),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(COMMANDS)}; by default, all")
    parser.add_argument("--out", type=Path, help="also write every repeat's value to this JSON file")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(asyncio.run(OURS[options.one]())))
    if unknown := set(options.names) - COMMANDS.keys():
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")

    figures: Figures = {}
    for name in options.names or COMMANDS:
        printed = subprocess.run(COMMANDS[name], stdout=subprocess.PIPE, text=True, check=True).stdout
        for key, values in json.loads(printed.splitlines()[-1]).items():
            figures[f"{name}.{key}"] = values
            print(f"{name + '.' + key:<44}{statistics.median(values):>10.4g}   {' '.join(f'{v:.4g}' for v in values)}")
        if options.out:
            options.out.write_text(json.dumps(figures, indent=1))
    for label, ours, *others in RATIOS:
        if ours in figures and (found := [statistics.median(figures[key]) for key in others if key in figures]):
            print(f"{label:<44}{statistics.median(figures[ours]) / max(found):>9.3g}x")


if __name__ == "__main__":
    main()
