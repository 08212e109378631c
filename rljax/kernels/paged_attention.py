"""Attention over pages of cached keys and values."""

import functools
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rljax.kernels.choice import Kernel, only_where_it_runs
from rljax.kernels.softmax import Partial, cap, product
from rljax.kernels.tree_attention import Rule

# For so few, a CPU's matrix product spends longer on laying the keys out than on multiplying.
_FEW_QUERIES = 8
# The numbers in the keys that a CPU's loop should take at a turn. With fewer, its own cost shows.
_TURN = 48 * 1024


class Pages(NamedTuple):
    """One layer's pool: keys and values [K, pages, page size, d], d perhaps padded."""

    keys: jax.Array
    values: jax.Array

    def write(self, page: jax.Array, offset: jax.Array, k: jax.Array, v: jax.Array) -> "Pages":
        """Stores k and v [N, K, d] at `page` and `offset` [N]."""
        heads, pages, size, lanes = self.keys.shape
        # As rows of a matrix: for any other scatter a TPU would lay the whole pool out anew.
        rows = ((jnp.arange(heads) * pages + page[:, None]) * size + offset[:, None]).ravel()

        def put(pool: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.pad(new.reshape(len(rows), -1), ((0, 0), (0, lanes - new.shape[2])))
            return pool.reshape(-1, lanes).at[rows].set(new).reshape(pool.shape)

        return Pages(put(self.keys, k), put(self.values, v))

    def fill(self, page: jax.Array, new: jax.Array, k: jax.Array, v: jax.Array) -> "Pages":
        """Stores k and v [N, page size, K, d] in the pages `page` [N], where `new` [N, size]."""

        def put(pool: jax.Array, x: jax.Array) -> jax.Array:
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, pool.shape[3] - x.shape[3])))
            x = jnp.where(new[..., None], x.transpose(2, 0, 1, 3), pool[:, page])
            return pool.at[:, page].set(x)

        return Pages(put(self.keys, k), put(self.values, v))

    def read(self, numbers: jax.Array) -> list[jax.Array]:
        """Keys and values [K, B, N * page size, d] from the pages `numbers` [B, N]."""
        heads, pages = self.keys.shape[:2]
        # Along the first axis: a gather along any other is followed by a transpose.
        places = jnp.arange(heads)[:, None, None] * pages + numbers
        found = (jnp.take(x.reshape(-1, *x.shape[2:]), places, 0, mode="clip") for x in self)
        return [einops.rearrange(x, "k b n p d -> k b (n p) d") for x in found]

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


@functools.partial(jax.jit, static_argnums=(5, 6))
def attend_pages(
    state: Partial,
    q: jax.Array,
    positions: jax.Array,
    pages: Pages,
    span: Span,
    stride: int,
    rule: Rule,
) -> Partial:
    """Adds a span of the cache to `state`, causally.

    A reader reads no page past the end of its span, and none that lies wholly before its window.

    Args:
      state: Attention so far, shaped like `q`.
      q: [K, B, Q, d] scaled queries. All Q queries of a reader share one read of its pages.
      positions: [B, Q] of the queries, or [B, 1] if a reader's all have the same.
      stride: The pages that the XLA path takes at a time.
    """
    size = pages.keys.shape[2]
    positions = jnp.broadcast_to(positions, q.shape[1:3])
    last = jnp.maximum(span.stop - span.start - 1, 0) // size
    first = jnp.zeros_like(last)
    if rule.window is not None:
        first = jnp.clip((positions.min(1) - rule.window + 1 - span.start) // size, 0, last)
    if rule.kernel.name != "xla":
        q, attend = only_where_it_runs(rule.kernel, q), rule.kernel.module("paged").attend
        return state.merge(attend(q, positions, pages, span, first, last, rule))

    steps = jnp.where(span.stop > span.start, (last - first) // stride + 1, 0)
    read = functools.partial(_read, pages, stride, rule)
    together = -(-_TURN // (len(q) * stride * size * q.shape[3]))
    if rule.kernel.platform != "cpu" or q.shape[2] > _FEW_QUERIES or len(steps) < 2 * together:
        return read(state, q, positions, span, first, last, steps)

    # Readers in one loop all wait for its longest span, so those of like length share one.
    order = jnp.argsort(-steps)
    order = jnp.pad(order, (0, -len(order) % together), mode="edge").reshape(-1, together)

    def some(own: jax.Array) -> Partial:
        by_head = jax.tree.map(lambda x: x[:, own], (state, q))
        by_reader = jax.tree.map(lambda x: x[own], (positions, span, first, last, steps))
        return read(*by_head, *by_reader)

    back = jnp.argsort(order.ravel()[: len(steps)])
    found = jax.lax.map(some, order)
    return Partial(*(einops.rearrange(x, "n k b q d -> k (n b) q d")[:, back] for x in found))


def _read(
    pages: Pages,
    stride: int,
    rule: Rule,
    state: Partial,
    q: jax.Array,
    positions: jax.Array,
    span: Span,
    first: jax.Array,
    last: jax.Array,
    steps: jax.Array,
) -> Partial:
    """The XLA path: each reader takes its pages `first` to `last` [B] in `steps` [B] strides."""
    size, head_dim = pages.keys.shape[2], q.shape[3]

    def step(i: jax.Array, state: Partial) -> Partial:
        page = (first + i * stride)[:, None]
        index = jnp.minimum(page + jnp.arange(stride), last[:, None])
        numbers = jnp.take_along_axis(span.table, index, 1)
        k, v = (x[..., :head_dim] for x in pages.read(numbers))
        at = (span.start[:, None] + page * size + jnp.arange(stride * size))[:, None]
        seen = (at < span.stop[:, None, None]) & (at <= positions[..., None])
        if rule.window is not None:
            seen &= positions[..., None] - at < rule.window
        if rule.kernel.platform == "cpu" and q.shape[2] <= _FEW_QUERIES:
            scores = (q[:, :, :, None].astype(jnp.float32) * k[:, :, None]).sum(-1)
        else:
            scores = product("kbqd,kbnd->kbqn", q, k)
        return state.add(cap(scores, rule.soft_cap), seen, v)

    return jax.lax.fori_loop(0, steps.max(), step, state)


def page_shape(platform: str, head_dim: int) -> tuple[int, int]:
    """Tokens in a page, and numbers stored per head: a TPU holds whole tiles of 128 lanes."""
    if platform == "tpu":
        return 128, head_dim + -head_dim % 128
    return 16 if platform == "cpu" else 64, head_dim


def probe(kernel: Kernel, repeats: int, head_dim: int, dtype: DTypeLike, cap: float | None) -> Any:
    """Attention of three readers with spans of different lengths, as in decoding and in prefill."""
    random = np.random.default_rng(0)
    size, lanes = page_shape(kernel.platform, head_dim)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.normal(0, head_dim**-0.25, shape), dtype)

    pages, stop = Pages(*normal(2, 2, 30, size, lanes)), jnp.array([1, 3, 10]) * size - 3
    span = Span(jnp.asarray(random.permutation(30).reshape(3, 10)), 0 * stop, stop)
    found = []
    for queries, places in ((repeats, 1), (repeats * size, repeats * size)):
        q, positions = normal(2, 3, queries, head_dim), stop[:, None] - jnp.arange(places) % 9
        rule = Rule(5 * size, cap, kernel)
        found.append(attend_pages(Partial.empty(q.shape), q, positions, pages, span, 2, rule))
    return [state.result().astype(dtype) for state in found]
