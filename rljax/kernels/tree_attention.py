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

from rljax.kernels.softmax import MASKED, Partial, cap, cap_slope, product


class Blocks(NamedTuple):
    """A row's mask, cut into n blocks of b tokens.

    Attributes:
      pos, end: [n, b].
      pairs: [n * n] query block * n + key block, the first `used` being those not empty.
    """

    pos: jax.Array
    end: jax.Array
    pairs: jax.Array
    used: jax.Array


def block_size(length: int) -> int:
    """Tokens per block for a row of about this length."""
    largest = 64 if jax.default_backend() == "cpu" else 512
    return min(largest, max(8, 1 << max((length // 4).bit_length() - 1, 0)))


def plan(pos: jax.Array, end: jax.Array, window: int | None, size: int) -> Blocks:
    """Finds the pairs of blocks to visit, from `pos` and `end` [L]. Padding has end 0."""
    pos, end = (jnp.pad(x, (0, -len(x) % size)).reshape(-1, size) for x in (pos, end))
    index = jnp.arange(len(pos))
    reaches = (index[:, None] >= index) & (end.max(1) > index[:, None] * size)
    if window is not None:
        shallowest = jnp.where(end > 0, pos, jnp.iinfo(jnp.int32).max).min(1)
        reaches &= shallowest[:, None] - pos.max(1) < window
    return Blocks(pos, end, jnp.flatnonzero(reaches, size=reaches.size), reaches.sum())


@functools.partial(jax.jit, static_argnums=(4, 5))
def tree_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    blocks: Blocks,
    window: int | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    """softmax(cap(q k^T)) v under the mask: scaled q [L, H, d], k and v [L, K, d] to [L, H, d]."""
    length, size, kv_heads = len(q), blocks.pos.shape[1], k.shape[1]

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, -length % size), (0, 0), (0, 0)))
        return einops.rearrange(x, "(n b) (k r) d -> n k (r b) d", b=size, k=kv_heads)

    out = _attend(window, soft_cap, cut(q), cut(k), cut(v), blocks)
    return einops.rearrange(out, "n k (r b) d -> (n b) (k r) d", b=size)[:length]


def _over_pairs(
    window: int | None,
    soft_cap: float | None,
    q: jax.Array,
    k: jax.Array,
    blocks: Blocks,
    visit: Callable[..., Any],
    carry: Any,
) -> Any:
    """Folds `visit(carry, query block, key block, scores, seen)` over the pairs."""
    count, size = blocks.pos.shape
    within = jnp.arange(q.shape[2]) % size

    def step(pair: jax.Array, carry: Any) -> Any:
        i, j = jnp.divmod(blocks.pairs[pair], count)
        query, key = (i * size + within)[:, None], j * size + jnp.arange(size)
        seen = (key <= query) & (query < blocks.end[j])
        if window is not None:
            seen &= blocks.pos[i][within][:, None] - blocks.pos[j] < window
        return visit(carry, i, j, cap(product("kqd,knd->kqn", q[i], k[j]), soft_cap), seen)

    return jax.lax.fori_loop(0, blocks.used, step, carry)


def _set(x: jax.Array, i: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, block, i, 0)


def _forward(
    window: int | None,
    soft_cap: float | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    blocks: Blocks,
) -> tuple[jax.Array, Any]:
    def visit(
        state: Partial, i: jax.Array, j: jax.Array, scores: jax.Array, seen: jax.Array
    ) -> Partial:
        new = Partial(*(x[i] for x in state)).add(scores, seen, v[j])
        return Partial(*(_set(x, i, block) for x, block in zip(state, new, strict=True)))

    state = _over_pairs(window, soft_cap, q, k, blocks, visit, Partial.empty(q.shape))
    out = state.result().astype(q.dtype)
    return out, (q, k, v, blocks, out, state.peak + jnp.log(jnp.maximum(state.total, 1.0)))


def _backward(
    window: int | None, soft_cap: float | None, saved: Any, d_out: jax.Array
) -> tuple[Any, ...]:
    q, k, v, blocks, out, log_total = saved
    baseline = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)

    def visit(
        grads: tuple[jax.Array, ...], i: jax.Array, j: jax.Array, scores: jax.Array, seen: jax.Array
    ) -> tuple[jax.Array, ...]:
        d_q, d_k, d_v = grads
        p = jnp.exp(jnp.where(seen, scores - log_total[i], MASKED))
        d_scores = p * (product("kqd,knd->kqn", d_out[i], v[j]) - baseline[i])
        d_scores *= cap_slope(scores, soft_cap)
        return (
            _set(d_q, i, d_q[i] + product("kqn,knd->kqd", d_scores, k[j])),
            _set(d_k, j, d_k[j] + product("kqn,kqd->knd", d_scores, q[i])),
            _set(d_v, j, d_v[j] + product("kqn,kqd->knd", p, d_out[i])),
        )

    zeros = tuple(jnp.zeros(x.shape) for x in (q, k, v))
    grads = _over_pairs(window, soft_cap, q, k, blocks, visit, zeros)
    return *(grad.astype(q.dtype) for grad in grads), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(window: int | None, soft_cap: float | None, *inputs: Any) -> jax.Array:
    return _forward(window, soft_cap, *inputs)[0]


_attend.defvjp(_forward, _backward)
