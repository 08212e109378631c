"""Blockwise attention over one row of trees laid out depth first.

Token i sees token j when j <= i < end[j] and, in a window, pos[i] - pos[j] < window. One loop
visits only the pairs of blocks that this leaves anything in. The backward pass computes the scores
again, as in FlashAttention (Dao et al. 2022, arXiv 2205.14135), so memory is linear in the length.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rljax.kernels.choice import Kernel, only_where_it_runs
from rljax.kernels.softmax import MASKED, Partial, cap, cap_slope, product


class Blocks(NamedTuple):
    """A row's mask, cut into n blocks of b tokens.

    Attributes:
      pos, end: [n, b].
      by_query: [n * n] query block * n + key block, the first `used` being those not empty.
      by_key: The same pairs as key block * n + query block. Both are in rising order.
    """

    pos: jax.Array
    end: jax.Array
    by_query: jax.Array
    by_key: jax.Array
    used: jax.Array


class Rule(NamedTuple):
    """What is static about one layer's attention."""

    window: int | None = None
    soft_cap: float | None = None
    kernel: Kernel = Kernel()


def block_size(length: int, kernel: Kernel, query_bytes: int) -> int:
    """Tokens per block for a row of about this length.

    Args:
      query_bytes: Of one token's queries for one key head. A block's must fit a TPU's VMEM.
    """
    if kernel.name == "mosaic_gpu":
        return 64
    least, most = (8, 64) if kernel.platform == "cpu" else (128, 512)
    while kernel.platform == "tpu" and most > least and most * query_bytes > 1 << 20:
        most //= 2
    return min(most, max(least, 1 << max((length // 4).bit_length() - 1, 0)))


def plan(pos: jax.Array, end: jax.Array, window: int | None, size: int) -> Blocks:
    """Finds the pairs of blocks to visit, from `pos` and `end` [L]. Padding has end 0."""
    pos, end = (jnp.pad(x, (0, -len(x) % size)).reshape(-1, size) for x in (pos, end))
    index = jnp.arange(len(pos))
    reaches = (index[:, None] >= index) & (end.max(1) > index[:, None] * size)
    if window is not None:
        shallowest = jnp.where(end > 0, pos, jnp.iinfo(jnp.int32).max).min(1)
        reaches &= shallowest[:, None] - pos.max(1) < window
    by_query, by_key = (jnp.flatnonzero(x, size=x.size) for x in (reaches, reaches.T))
    return Blocks(pos, end, by_query, by_key, reaches.sum())


@functools.partial(jax.jit, static_argnums=4)
def tree_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, rule: Rule
) -> jax.Array:
    """softmax(cap(q k^T)) v under the mask: scaled q [L, H, d], k and v [L, K, d] to [L, H, d]."""
    length, size, kv_heads = len(q), blocks.pos.shape[1], k.shape[1]

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, -length % size), (0, 0), (0, 0)))
        return einops.rearrange(x, "(n b) (k r) d -> n k (r b) d", b=size, k=kv_heads)

    out = _attend(rule, cut(q), cut(k), cut(v), blocks)
    return einops.rearrange(out, "n k (r b) d -> (n b) (k r) d", b=size)[:length]


def probe(kernel: Kernel, repeats: int, head_dim: int, dtype: DTypeLike, cap: float | None) -> Any:
    """Values and gradients for a prompt with two replies and padding, in the largest blocks."""
    index = np.arange(1400)
    pos = jnp.asarray(np.where(index < 900, index, index - 300))
    end = jnp.asarray(np.select([index < 600, index < 900, index < 1300], [1300, 900, 1300]))
    query_bytes = repeats * head_dim * jnp.dtype(dtype).itemsize
    blocks = plan(pos, end, 800, block_size(1 << 20, kernel, query_bytes))
    random = np.random.default_rng(0)
    q, k, v, d_out = (
        jnp.asarray(random.normal(0, head_dim**-0.25, (1400, heads, head_dim)), dtype)
        for heads in (2 * repeats, 2, 2, 2 * repeats)
    )
    out, pull = jax.vjp(lambda *x: tree_attention(*x, blocks, Rule(800, cap, kernel)), q, k, v)
    return out, pull(d_out)


def _over_pairs(
    rule: Rule, q: jax.Array, k: jax.Array, blocks: Blocks, visit: Callable[..., Any], carry: Any
) -> Any:
    """Folds `visit(carry, query block, key block, scores, seen)` over the pairs."""
    count, size = blocks.pos.shape
    within = jnp.arange(q.shape[2]) % size

    def step(pair: jax.Array, carry: Any) -> Any:
        i, j = jnp.divmod(blocks.by_query[pair], count)
        query, key = (i * size + within)[:, None], j * size + jnp.arange(size)
        seen = (key <= query) & (query < blocks.end[j])
        if rule.window is not None:
            seen &= blocks.pos[i][within][:, None] - blocks.pos[j] < rule.window
        return visit(carry, i, j, cap(product("kqd,knd->kqn", q[i], k[j]), rule.soft_cap), seen)

    return jax.lax.fori_loop(0, blocks.used, step, carry)


def _set(x: jax.Array, i: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, block, i, 0)


def _xla_forward(
    rule: Rule, blocks: Blocks, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The values, and each query's log sum exp of scores [n, K, r b]."""

    def visit(
        state: Partial, i: jax.Array, j: jax.Array, scores: jax.Array, seen: jax.Array
    ) -> Partial:
        new = Partial(*(x[i] for x in state)).add(scores, seen, v[j])
        return Partial(*(_set(x, i, block) for x, block in zip(state, new, strict=True)))

    state = _over_pairs(rule, q, k, blocks, visit, Partial.empty(q.shape))
    log_total = state.peak + jnp.log(jnp.maximum(state.total, 1.0))
    return state.result().astype(q.dtype), log_total[..., 0]


def _xla_backward(rule: Rule, blocks: Blocks, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v, d_out, log_total, baseline = arrays

    def visit(
        grads: tuple[jax.Array, ...], i: jax.Array, j: jax.Array, scores: jax.Array, seen: jax.Array
    ) -> tuple[jax.Array, ...]:
        d_q, d_k, d_v = grads
        p = jnp.exp(jnp.where(seen, scores - log_total[i][..., None], MASKED))
        d_scores = p * (product("kqd,knd->kqn", d_out[i], v[j]) - baseline[i][..., None])
        d_scores *= cap_slope(scores, rule.soft_cap)
        return (
            _set(d_q, i, d_q[i] + product("kqn,knd->kqd", d_scores, k[j])),
            _set(d_k, j, d_k[j] + product("kqn,kqd->knd", d_scores, q[i])),
            _set(d_v, j, d_v[j] + product("kqn,kqd->knd", p, d_out[i])),
        )

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v))
    return tuple(x.astype(q.dtype) for x in _over_pairs(rule, q, k, blocks, visit, zeros))


def _passes(kernel: Kernel) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if kernel.name == "xla":
        return _xla_forward, _xla_backward
    return kernel.module("tree").forward, kernel.module("tree").backward


def _forward(
    rule: Rule, q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks
) -> tuple[jax.Array, Any]:
    out, log_total = _passes(rule.kernel)[0](rule, blocks, only_where_it_runs(rule.kernel, q), k, v)
    return out, (q, k, v, blocks, out, log_total)


def _backward(rule: Rule, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, blocks, out, log_total = saved
    baseline = (out.astype(jnp.float32) * d_out).sum(-1)
    return *_passes(rule.kernel)[1](rule, blocks, q, k, v, d_out, log_total, baseline), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(rule: Rule, *inputs: Any) -> jax.Array:
    return _forward(rule, *inputs)[0]


_attend.defvjp(_forward, _backward)
