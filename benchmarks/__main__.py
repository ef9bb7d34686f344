"""Runs the benchmarks one after another, each in a process of its own, and prints medians and verdicts."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import footprint, large_groups, occupancy, scale, targets, throughput, weight_updates
from benchmarks.agents import measures as agents
from benchmarks.harness import Figures

OURS = {
    measure.__name__: measure
    for measure in (
        throughput.memory,
        throughput.durable,
        throughput.through_engine,
        throughput.tasks_at_gpu_speed,
        throughput.latency,
        throughput.latency_through_engine,
        throughput.backlog,
        agents.agent_load,
        agents.agent_load_generating,
        agents.turns_at_gpu_speed,
        agents.turn_cost,
        agents.gateway_turn,
        occupancy.short_tasks,
        occupancy.short_tasks_through_engine,
        occupancy.long_tail,
        occupancy.staleness,
        footprint.in_flight,
        footprint.wire,
        footprint.start_up,
        footprint.first_group,
        footprint.idle,
        footprint.million,
        large_groups.large_group,
        large_groups.groups_of_100_mb,
        scale.many_runners,
        scale.busy_runners,
        weight_updates.full_weights,
        weight_updates.delta_weights,
        weight_updates.sharded_weights,
        weight_updates.optimiser_step,
    )
}
_PYTHON = [sys.executable, "-m"]
_VLLM = [".venv-vllm/bin/python", "-m", "benchmarks.engines.vllm_share"]
TRINITY = {f"trinity_{n}": [*_PYTHON, "benchmarks.baselines.trinity", f"--runners={n}"] for n in (2, 4, 8, 16)}
COMMANDS = {
    "bare_memory": [*_PYTHON, "benchmarks.baselines.bare"],
    "bare_durable": [*_PYTHON, "benchmarks.baselines.bare", "--durable"],
    "rq_jobs": [*_PYTHON, "benchmarks.baselines.rq_jobs"],
    **TRINITY,
    **{name: [*_PYTHON, "benchmarks", "--one", name] for name in OURS},
    "idle_ray": [*_PYTHON, "benchmarks.baselines.idle_ray"],
    "demo": [*_PYTHON, "benchmarks.engines.demo"],
    "vllm": _VLLM,
    "vllm_spare": [*_VLLM, "--spare-core"],
}
# A machine's speed drifts, so the benchmarks that are compared are interleaved, and their repeats are pooled.
_INTERLEAVED = [
    name for peer in TRINITY for name in ("bare_memory", "memory", peer, "durable", "bare_durable", "through_engine")
]
EVERYTHING = [*_INTERLEAVED, *(name for name in COMMANDS if name not in _INTERLEAVED)]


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
    names = options.names or EVERYTHING
    if any(name.startswith("vllm") for name in names) and not Path(_VLLM[0]).exists():
        parser.error("`vllm` needs the environment that `make bench` sets up")

    figures: Figures = {}
    failed = []
    for name in names:
        ran = subprocess.run(COMMANDS[name], stdout=subprocess.PIPE, text=True)
        if ran.returncode:
            failed.append(name)
            continue
        for key, values in json.loads(ran.stdout.splitlines()[-1]).items():
            figures.setdefault(label := f"{name}.{key}", []).extend(values)
            each = " ".join(f"{value:.4g}" for value in values)
            print(f"{label:<44}{statistics.median(values):>10.4g}   {each}", flush=True)
        if options.out:
            options.out.write_text(json.dumps(figures, indent=1))
    print("", *targets.verdicts(figures), sep="\n")
    if failed:
        sys.exit(f"these did not finish, so a verdict that needs them is missing or unsound: {', '.join(failed)}")


if __name__ == "__main__":
    main()
