"""reasoning-gym's datasets as task sources, and their scorers as a reward. The core loads both by name."""
