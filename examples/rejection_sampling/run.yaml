# Rejection sampling: sample each problem many times, and keep the right answers as fine-tuning data. In this folder:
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
sampling: {max_tokens: 48, temperature: 0.8}
# A reply that comes near max_tokens scores under 1, so none that was cut off is exported.
reward: [math, length]
runners: {count: 1, slots: 32}
