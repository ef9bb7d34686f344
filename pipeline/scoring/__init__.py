"""Rewards that run after generation: in the pipeline's process, or on RQ scorers."""
