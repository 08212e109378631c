"""Per-token estimators of KL(policy || reference) on the policy's samples (Schulman 2020).

Each takes [S, T] arrays and returns [S, T], with d = logprobs - sg(reference_logprobs).
"""

import jax
import jax.numpy as jnp

from rljax.batch import Array
from rljax.losses.ratios import bounded, log_ratio


def k1(logprobs: Array, reference_logprobs: Array, mask: Array) -> jax.Array:
    """d. Unbiased, but its expected gradient is 0, so it belongs in a reward and not in a loss."""
    return log_ratio(logprobs, reference_logprobs, mask)


def k2(logprobs: Array, reference_logprobs: Array, mask: Array) -> jax.Array:
    """d^2 / 2. Biased, but its expected gradient is that of KL(policy || reference)."""
    return jnp.square(log_ratio(logprobs, reference_logprobs, mask)) / 2


def k3(logprobs: Array, reference_logprobs: Array, mask: Array) -> jax.Array:
    """exp(-d) - 1 + d. Unbiased; its expected gradient is that of KL(reference || policy)."""
    d = bounded(log_ratio(logprobs, reference_logprobs, mask))
    return jnp.expm1(-d) + d
