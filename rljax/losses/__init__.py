"""Losses on plain [sequence, token] arrays.

A loss is `(values * weights).sum()`: the objectives give per-token values, and the reductions give
weights. Whatever lies outside the mask, NaN included, changes neither a value nor a gradient.
"""

from rljax.losses.divergence import k1, k2, k3
from rljax.losses.policy import cispo, clipped_surrogate, gspo, rloo
from rljax.losses.reductions import sequence_mean, sequence_sum, token_mean

__all__ = [
    "cispo",
    "clipped_surrogate",
    "gspo",
    "k1",
    "k2",
    "k3",
    "rloo",
    "sequence_mean",
    "sequence_sum",
    "token_mean",
]
