# The trainer supplies the prompts, the sampling settings and the rewards.
name: trl
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}  # Only `rollstream up` and `check` need this line.
training: {max_staleness: 1}
