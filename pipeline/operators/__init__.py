"""Operators filter or change a scored group: the built-in ones, the advantage estimators, and the chain of them."""

from rollstream.pipeline.operators.built_in import (
    invalid_reward,
    mask_truncated,
    pass_rate,
    shape,
    threshold,
    zero_variance,
)

__all__ = ["invalid_reward", "mask_truncated", "pass_rate", "shape", "threshold", "zero_variance"]
