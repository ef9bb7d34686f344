# Teaches a small model to name the bigger of two digits, with no preamble. See docs/training.md. In this folder:
#
#   rollstream up run.yaml       # stays up until Ctrl-C; the rest goes in another terminal
#   python produce.py run.yaml
#   python train.py run.yaml     # or train_trl.py
#   python consume.py run.yaml   # optional, beside the trainer: prints each group
#
# Checkpoint and weights take about 3 GB in runs/. To start afresh, as for the other trainer, stop `up` and delete it.
name: bigger
# The engine and the trainer take turns, so one GPU is enough. docs/gpus.md has recipes for more.
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct, colocate: true}
sampling: {max_tokens: 1, temperature: 1.0}
reward: reward.py:answers_first
runners: {count: 1, slots: 64}
training: {groups_per_step: 2, max_staleness: 0}
