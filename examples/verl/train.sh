#!/usr/bin/env bash
# GRPO under verl's own entry point. Run it in verl's environment, from this folder. Arguments go to verl.
set -euo pipefail

# What makes verl train from the run.
export VERL_USE_EXTERNAL_MODULES=${VERL_USE_EXTERNAL_MODULES:+$VERL_USE_EXTERNAL_MODULES,}rollstream.integrations.verl
rollstream=(
  trainer.v1.trainer_mode=rollstream
  +trainer.v1.rollstream.run="$PWD/run.yaml"
  algorithm.rollout_correction.rollout_is=token
)

# verl starts a Ray of its own. Left alone, that listens beyond this machine and asks cloud metadata addresses who
# hosts it. These lines prevent both, and give verl's workers the real HOME back.
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_ENABLE_UV_RUN_RUNTIME_ENV=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token HF_HUB_DISABLE_TELEMETRY=1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
private=$PWD/runs/verl-home
mkdir -p "$private"
rm -f "$private/ranks"
echo 'provider: {type: local}' >"$private/ray_bootstrap_config.yaml"
# torch.distributed's ranks meet in a file, since its TCP store would listen on every interface.
export DIST_INIT_METHOD=file://$private/ranks
one_machine=(
  +ray_kwargs.ray_init.address=local
  +ray_kwargs.ray_init.include_dashboard=false
  +ray_kwargs.ray_init.runtime_env.env_vars.HOME="$HOME"
)

HOME=$private exec python -m verl.trainer.main_ppo "${rollstream[@]}" "${one_machine[@]}" \
  algorithm.adv_estimator=grpo \
  data.train_files=train.parquet \
  data.val_files=test.parquet \
  data.train_batch_size=4 \
  data.max_prompt_length=64 \
  data.max_response_length=4 \
  reward.custom_reward_function.path=reward.py \
  actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
  actor_rollout_ref.actor.strategy=fsdp2 \
  actor_rollout_ref.actor.optim.lr=1e-5 \
  actor_rollout_ref.actor.ppo_mini_batch_size=4 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32 \
  actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=32 \
  trainer.n_gpus_per_node=1 \
  trainer.total_epochs=2 \
  trainer.save_freq=10 \
  trainer.test_freq=20 \
  trainer.logger=[console] \
  trainer.default_local_dir=runs/checkpoints \
  hydra.run.dir=runs/hydra \
  "$@"
