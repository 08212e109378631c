"""Log-ratios that are safe to exponentiate."""

import chex
import jax
import jax.numpy as jnp

from rljax.batch import Array

_LIMIT = 20.0


def log_ratio(logprobs: Array, anchor: Array, mask: Array) -> jax.Array:
    """logprobs - sg(anchor) [S, T], and 0 outside the mask."""
    chex.assert_rank(logprobs, 2)
    chex.assert_equal_shape([logprobs, anchor, mask])
    return jnp.where(mask, logprobs - jax.lax.stop_gradient(anchor), 0.0)


def bounded(log_ratios: jax.Array) -> jax.Array:
    """Limits to [-20, 20]. An overflow that is clipped afterwards still has a NaN gradient."""
    return jnp.clip(log_ratios, -_LIMIT, _LIMIT)
