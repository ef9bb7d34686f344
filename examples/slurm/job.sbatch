#!/usr/bin/env bash
#SBATCH --job-name=rollstream
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#
#   sbatch job.sbatch run.yaml torchrun --nproc-per-node 8 train.py run.yaml
#
# docs/gpus.md has a run.yaml for these three nodes, and the driver that they need. Before the first job, run
# `rollstream check run.yaml --engine` on one of them.
# The first node trains. It also keeps Redis and the scheduler, but offers the engines none of its GPUs.
# Set engine.count in run.yaml to the number of engines that the other nodes should hold: it is 1 by default.
# The engine's kind is vllm, since `auto` would start on the CPU before those nodes have joined.
# The trainer calls rs.connect("run.yaml", timeout=600). A job that is requeued resumes, on whichever nodes it gets.
# So does one that is submitted again. For another experiment, pass another config: --fresh here would make every
# requeue start over.
set -euo pipefail
config=$1
shift

stop() {
  # The run first, so that it can finish what the other nodes hold.
  for pid in "$up" "$nodes"; do
    kill -TERM "$pid" 2>/dev/null && wait "$pid" || true
  done
}

rollstream up "$config" engine.kind=vllm 'engine.devices=[]' --listen &
up=$!
others=$((SLURM_JOB_NUM_NODES - 1))
srun --relative=1 --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_ON_NODE" rollstream join "$config" &
nodes=$!
trap stop EXIT

"$@"
