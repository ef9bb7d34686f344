# DAPO on small sums: dynamic sampling, a soft length penalty, clip-higher and a token-level loss. In this folder:
#
#   rollstream debug run.yaml                            # one group, with its rewards before and after the operators
#   rollstream up run.yaml                               # stays up until Ctrl-C; the trainer goes in another terminal
#   python ../grpo/train.py run.yaml --clip-high 0.28    # its loss is a mean over all the tokens of a step
#
# Both resume when they are run again. To start over: rollstream up run.yaml --fresh
name: dapo
tasks: {path: tasks.jsonl, n: 8}
steps: 8
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct, colocate: true}
sampling: {max_tokens: 24, temperature: 1.0}
reward:
  - math
  # At weight 0 the penalty is only measured, so the reward, pass@k and the filter below are about accuracy alone. Added
  # here, it would make all-wrong groups differ in reward, and would count a long right answer as a miss.
  - {use: length, weight: 0, args: {free: 16}}
pipeline:
  operators:
    - pass_rate
    - zero_variance  # Dynamic sampling: a group that is all right or all wrong gives its place to another task.
    - {use: shape, args: {key: length}}  # The penalty reaches the advantages only now.
runners: {count: 1, slots: 64}
training: {groups_per_step: 2, max_staleness: 0}
