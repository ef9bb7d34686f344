"""Trains with TRL on a run's rollouts. docs/trl.md describes it."""

from trl import GRPOConfig

from rollstream.integrations.trl.trainer import GRPOTrainer

# Scripts import both names on one line, which is then all that changes.
__all__ = ["GRPOConfig", "GRPOTrainer"]
