# The run has no tasks, sampling or reward of its own: verl brings those. See README.md.
name: verl
engine: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
training: {max_staleness: 1}
