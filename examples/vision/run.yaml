# Teaches a small vision model to answer a question about a picture with a number. See docs/images.md. In this folder:
#
#   rollstream up run.yaml             # stays up until Ctrl-C; the rest goes in another terminal
#   python produce.py run.yaml         # draws the pictures
#   python ../grpo/train.py run.yaml   # passes batch["media"] to the model. On a CPU, add --max-tokens 256
#
# The trainer resumes when it is run again. To start over: rollstream up run.yaml --fresh
name: vision
engine:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: {do_image_splitting: false}  # A picture is then 64 image tokens, instead of over a thousand.
  colocate: true
sampling: {max_tokens: 2, temperature: 1.0}  # This model starts its reply with a space.
reward: ../grpo/reward.py:answers_first
runners: {count: 1, slots: 64}
training: {groups_per_step: 4, max_staleness: 0}
