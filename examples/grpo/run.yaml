# Teaches a small model to name the bigger of two digits, with no preamble. See docs/training.md. In this folder:
#
#   rollstream up run.yaml       # stays up until Ctrl-C; the rest goes in another terminal
#   python produce.py run.yaml
#   python train.py run.yaml     # or train_trl.py
#   python consume.py run.yaml   # optional, beside the trainer: prints each group
#
# Run again, train.py resumes, and train_trl.py trains from step 1 on new rollouts. To start everything over, as for the
# other trainer or another learning rate: rollstream up run.yaml --fresh
# Each checkpoint takes 1.6 GB in runs/, and a run that is set aside keeps its own.
name: bigger
# The engine and the trainer take turns, so one GPU is enough. docs/gpus.md has recipes for more.
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct, colocate: true}
sampling: {max_tokens: 1, temperature: 1.0}
reward: reward.py:answers_first
runners: {count: 1, slots: 64}
training: {groups_per_step: 2, max_staleness: 0}
