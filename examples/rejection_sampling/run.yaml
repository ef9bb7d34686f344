# Rejection sampling: sample each problem many times, and keep the right answers as fine-tuning data.
#
#   rollstream run run.yaml
#   rollstream export run.yaml sft.jsonl --chat --min-reward 1 --best 2 --unique
#
# sft.jsonl has a `messages` column, which TRL's SFTTrainer takes as it is, and the source's `topic`.
name: rejection-sampling
tasks:
  path: problems.csv
  n: 8
  template: "{prompt} Give the answer as a number."
engine: {kind: auto, model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 32, temperature: 0.8}
reward: math
runners: {count: 1, slots: 32}
