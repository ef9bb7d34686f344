# The trainer supplies the model, the prompts, the sampling settings and the rewards.
name: trl
training: {max_staleness: 1}
