"""The matrix product inside a kernel."""

import jax
import jax.numpy as jnp


def dot(a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
    """Contracts one axis of each and accumulates in float32. A third, leading axis is a batch."""
    # Always stated, since a kernel's compiler refuses a global "highest" for bfloat16.
    exact = a.dtype == jnp.float32
    precision = jax.lax.Precision.HIGHEST if exact else jax.lax.Precision.DEFAULT
    batch = tuple(range(a.ndim - 2))
    axes = (((a_axis,), (b_axis,)), (batch, batch))
    return jax.lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)
