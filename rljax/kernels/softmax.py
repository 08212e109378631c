"""The arithmetic that every blockwise softmax shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# Finite, so that a row with nothing to look at gives zeros and not NaN.
MASKED = -1e30


def cap(scores: jax.Array, limit: float | None) -> jax.Array:
    """limit * tanh(scores / limit), or the scores if there is no limit."""
    return scores if limit is None else limit * jnp.tanh(scores / limit)


def cap_slope(capped: jax.Array, limit: float | None) -> jax.Array | float:
    """The derivative of `cap`, from its result."""
    return 1.0 if limit is None else 1 - jnp.square(capped / limit)


def precision(x: jax.Array) -> jax.lax.Precision | None:
    """Keeps float32 products in float32, which accelerators would otherwise round."""
    exact = x.dtype == jnp.float32 and jax.default_backend() != "cpu"
    return jax.lax.Precision.HIGHEST if exact else None


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum in b's precision that accumulates in float32."""
    return jnp.einsum(
        subscripts, a.astype(b.dtype), b, precision=precision(b), preferred_element_type=jnp.float32
    )


def weights_first(weights: jax.Array, x: jax.Array) -> jax.Array:
    """x W^T in float32, from W [out, in] and x [..., in], computed as (W x^T)^T.

    A CPU's product lays its right operand out anew. For a few tokens, that should not be W.
    """
    # The barriers keep XLA from folding the transposes back into the product.
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    found = jax.lax.optimization_barrier(product("oi,in->on", weights, columns))
    return found.T.reshape(*x.shape[:-1], -1)


class Partial(NamedTuple):
    """Attention over some of the keys (Milakov and Gimelshein 2018, arXiv 1805.02867).

    Attributes:
      peak: [..., Q, 1] the largest score so far.
      total: [..., Q, 1] sum of exp(score - peak).
      values: [..., Q, d] sum of exp(score - peak) * value.
    """

    peak: jax.Array
    total: jax.Array
    values: jax.Array

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "Partial":
        """No keys yet, for queries of this shape."""
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return Partial(column + MASKED, column, jnp.zeros(shape, jnp.float32))

    def add(self, scores: jax.Array, seen: jax.Array, v: jax.Array) -> "Partial":
        """Takes in a block of scores [..., Q, N] where `seen`, with values [..., N, d]."""
        scores = jnp.where(seen, scores, MASKED)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.where(seen, jnp.exp(scores - peak), 0.0), jnp.exp(self.peak - peak)
        total = self.total * decay + weights.sum(-1, keepdims=True)
        return Partial(peak, total, self.values * decay + product("...qn,...nd->...qd", weights, v))

    def merge(self, other: "Partial") -> "Partial":
        """Attention over the keys of both."""
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Partial(peak, a * self.total + b * other.total, a * self.values + b * other.values)

    def result(self) -> jax.Array:
        """[..., Q, d]. The total is at least 1 unless no key was seen."""
        return self.values / jnp.maximum(self.total, 1.0)
