# Trains a small model on reasoning-gym's sums and differences of two-digit numbers, and scores it on questions that
# are held out. docs/training.md has the curve. It needs rollstream[reasoning-gym]. In this folder:
#
#   rollstream up run.yaml       # stays up until Ctrl-C; the rest goes in another terminal
#   python ../grpo/train.py run.yaml --max-tokens 512
#   rollstream eval run.yaml --past
#
# This model is too small to think and then answer in tags, so it only continues "... 28 + 35 =". For a larger one,
# leave out `system`, `chat_template`, `sampling` and the reward's `args`, to get reasoning-gym's own prompt and tags.
name: sums
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: raw}
tasks:
  path: reasoning_gym:chain_sum
  args: &two_numbers {min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2}
  system: ""
  n: 8
reward: {use: reasoning_gym, args: {tag: null}}
eval:
  tasks: {path: "reasoning_gym:chain_sum", args: *two_numbers, system: "", limit: 150}
  every_steps: 2
sampling: {max_tokens: 5, temperature: 1.0, stop: [".", "\n"]}
steps: 6
runners: {count: 1, slots: 64}
training: {groups_per_step: 8, max_staleness: 1}
