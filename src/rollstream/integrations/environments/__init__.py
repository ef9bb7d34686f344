"""The `env` workflow, which plays anything with `reset` and `step`. The core loads it by name."""
