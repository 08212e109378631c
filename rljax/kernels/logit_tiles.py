"""What the fused log-softmax does with one tile of logits, on every back end.

A back end multiplies hidden states [T, D] by weights [W, D] tile by tile, and hands each tile to
these functions before it leaves the chip's fast memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax.kernels.softmax import MASKED, cap, cap_slope, product


class Given(NamedTuple):
    """Float32 values per token, stacked [4, T] in the forward pass and [8, T] in the backward.

    Attributes:
      target, low, high: Rows of the weights: the token's, and the range that has probability.
      scale: 1 / temperature.
      log_total: log sum exp(z) over the whole vocabulary.
      base, slope, d_target: dL/dz = p (base + slope log p) + d_target [word is the target].
    """

    target: Any
    low: Any
    high: Any
    scale: Any
    log_total: Any = None
    base: Any = None
    slope: Any = None
    d_target: Any = None


class Tile(NamedTuple):
    """Raw products, with words along `axis` from row `first` on, and a vector for each `Given`."""

    products: jax.Array
    axis: int
    first: Any
    given: Sequence[jax.Array]
    soft_cap: float | None

    def statistics(self) -> tuple[jax.Array, ...]:
        """Per token: the peak of z, sums of e = exp(z - peak) and e (z - peak), the target's z."""
        given, capped, live, is_target = self._parts()
        z = jnp.where(live, capped * given.scale, MASKED)
        peak = z.max(self.axis)
        # Sums of z - peak, not of z, keep the entropy's precision when logits are large.
        shifted = z - self._spread(peak)
        mass = jnp.where(live, jnp.exp(shifted), 0.0)
        sums = (mass, mass * shifted, jnp.where(is_target, z, 0.0))
        return peak, *(x.sum(self.axis) for x in sums)

    def gradient(self) -> jax.Array:
        """The loss's derivative in the products."""
        given, capped, live, is_target = self._parts()
        log_p = capped * given.scale - given.log_total
        d_z = jnp.where(live, jnp.exp(log_p) * (given.base + given.slope * log_p), 0.0)
        d_z = jnp.where(is_target, d_z + given.d_target, d_z)
        return d_z * given.scale * cap_slope(capped, self.soft_cap)

    def _spread(self, vector: jax.Array) -> jax.Array:
        return jax.lax.broadcast_in_dim(vector, self.products.shape, (1 - self.axis,))

    def _parts(self) -> tuple[Given, jax.Array, jax.Array, jax.Array]:
        given = Given(*map(self._spread, self.given))
        words = jax.lax.broadcasted_iota(jnp.int32, self.products.shape, self.axis) + self.first
        words = words.astype(jnp.float32)
        live = (words >= given.low) & (words < given.high)
        return given, cap(self.products, self.soft_cap), live, live & (words == given.target)


class Backend(NamedTuple):
    """Functions of (hidden [T, D], weights [W, D], given, soft_cap, interpret), and their sizes.

    Attributes:
      statistics: Gives `Tile.statistics` for each tile of words, [tiles, 4, T].
      gradient: Gives `Tile.gradient` [T, W].
      multiples: Of which T, W and D must be multiples.
    """

    statistics: Callable[..., jax.Array]
    gradient: Callable[..., jax.Array]
    multiples: tuple[int, int, int]


def result_like(hidden: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """A kernel's result, which inside a `jax.shard_map` varies over the axes that `hidden` does."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(hidden).manual_axis_type)


def _whole(hidden: jax.Array, weights: jax.Array, given: jax.Array, soft_cap: Any, _: bool) -> Tile:
    return Tile(product("nd,vd->nv", hidden, weights), 1, 0, list(given), soft_cap)


XLA = Backend(
    lambda *inputs: jnp.stack(_whole(*inputs).statistics())[None],
    lambda *inputs: _whole(*inputs).gradient(),
    multiples=(8, 8, 1),
)
