# Teaches a small model to name the bigger of two digits, with no preamble. See docs/training.md.
name: bigger
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sampling: {max_tokens: 1, temperature: 1.0}
reward: reward.py:answers_first
runners: {count: 1, slots: 64}
training: {groups_per_step: 2, max_staleness: 0}
