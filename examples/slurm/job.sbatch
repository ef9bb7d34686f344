#!/usr/bin/env bash
#SBATCH --job-name=rollstream
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#
#   sbatch job.sbatch run.yaml python train.py
#
# The first node trains. It also keeps Redis and the scheduler, with no GPU, so that the engines go to the other nodes.
# Set engine.count in run.yaml to the number of engines that they should hold: it is 1 by default.
# The engine's kind is vllm, since `auto` would start on the CPU before those nodes have joined.
# The trainer calls rs.connect("run.yaml", timeout=600). A job that is requeued resumes, on whichever nodes it gets.
set -euo pipefail
config=$1
shift

stop() {
  # The run first, so that it can finish what the other nodes hold.
  for pid in "$up" "$nodes"; do
    kill -TERM "$pid" 2>/dev/null && wait "$pid" || true
  done
}

CUDA_VISIBLE_DEVICES="" rollstream up "$config" engine.kind=vllm --listen &
up=$!
others=$((SLURM_JOB_NUM_NODES - 1))
srun --relative=1 --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_ON_NODE" rollstream join "$config" &
nodes=$!
trap stop EXIT

"$@"
