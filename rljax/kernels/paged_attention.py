"""Attention over pages of cached keys and values."""

from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp

from rljax.kernels.softmax import Partial, cap, product


class Pages(NamedTuple):
    """One layer's pool: keys and values [K, pages, page size, d]."""

    keys: jax.Array
    values: jax.Array

    def write(self, page: jax.Array, offset: jax.Array, k: jax.Array, v: jax.Array) -> "Pages":
        """Stores k and v [N, K, d] at `page` and `offset` [N]."""
        return Pages(
            *(
                pool.at[:, page, offset].set(new.swapaxes(0, 1))
                for pool, new in zip(self, (k, v), strict=True)
            )
        )

    def copy(self, source: jax.Array, target: jax.Array) -> "Pages":
        """Copies whole pages."""
        return Pages(*(pool.at[:, target].set(pool[:, source]) for pool in self))


class Span(NamedTuple):
    """What each of B readers attends to: positions `start` to `stop`, held in pages `table`.

    Attributes:
      table: [B, P] page numbers in order; the first page begins at position `start`.
      start, stop: [B].
    """

    table: jax.Array
    start: jax.Array
    stop: jax.Array


def attend_pages(
    state: Partial,
    q: jax.Array,
    positions: jax.Array,
    pages: Pages,
    span: Span,
    stride: int,
    window: int | None,
    soft_cap: float | None,
) -> Partial:
    """Adds a span of the cache to `state`, causally, `stride` pages at a time up to the longest.

    Args:
      state: Attention so far, shaped like `q`.
      q: [K, B, Q, d] scaled queries. All Q queries of a reader share one read of its pages.
      positions: [B, Q] of the queries.
    """
    tokens = stride * pages.keys.shape[2]
    table = jnp.pad(span.table, ((0, 0), (0, -span.table.shape[1] % stride)))

    def step(i: jax.Array, state: Partial) -> Partial:
        numbers = jax.lax.dynamic_slice_in_dim(table, i * stride, stride, axis=1)
        k, v = (
            einops.rearrange(jnp.take(pool, numbers, 1, mode="clip"), "k b n p d -> k b (n p) d")
            for pool in pages
        )
        at = span.start[:, None, None] + i * tokens + jnp.arange(tokens)
        seen = (at < span.stop[:, None, None]) & (at <= positions[..., None])
        if window is not None:
            seen &= positions[..., None] - at < window
        return state.add(cap(product("kbqd,kbnd->kbqn", q, k), soft_cap), seen, v)

    return jax.lax.fori_loop(0, -(-(span.stop - span.start).max() // tokens), step, state)
