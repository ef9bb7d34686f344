"""Trains with TRL on a run's rollouts. docs/trl.md describes it."""

from rollstream.integrations.trl.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
