"""Weights [S, T] that reduce per-token values to one loss.

Compute them on the whole optimiser batch. Micro-batches then add up to the same loss, however they
are cut. A sequence with no token in the mask is not counted, and an empty mask gives zeros.
"""

import jax
import jax.numpy as jnp

from rljax.batch import Array


def token_mean(mask: Array) -> jax.Array:
    """1 / (tokens in the batch): every token counts alike."""
    return jnp.asarray(mask, jnp.float32) / jnp.maximum(mask.sum(), 1)


def sequence_sum(mask: Array) -> jax.Array:
    """1 / sequences: the mean over sequences of each one's sum."""
    return jnp.asarray(mask, jnp.float32) / jnp.maximum(mask.any(1).sum(), 1)


def sequence_mean(mask: Array) -> jax.Array:
    """1 / (sequences * own length): the mean over sequences of each one's mean."""
    return sequence_sum(mask) / jnp.maximum(mask.sum(1, keepdims=True), 1)
