"""Tree attention on a TPU. The grid is the list of pairs of blocks that the mask leaves.

Scores are [keys, queries], so that a value per query is a row of lanes. The r query heads that
share a key head share its blocks and the mask too. Arrays are cut as [n, K, r b, d].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rljax.kernels.pallas.products import dot
from rljax.kernels.softmax import MASKED, cap, cap_slope
from rljax.kernels.tree_attention import Blocks, Rule

Shape = jax.ShapeDtypeStruct


class _Step(NamedTuple):
    """The mask [b, b] of one pair, and whether the pair opens or closes its block of output."""

    seen: jax.Array
    opens: jax.Array
    closes: jax.Array


def _sweep(
    body: Callable[..., None],
    rule: Rule,
    blocks: Blocks,
    by_key: bool,
    of_queries: Sequence[jax.Array],
    of_keys: Sequence[jax.Array],
    outputs: Sequence[Shape],
    scratch: Sequence[tuple[int, ...]],
) -> list[jax.Array]:
    """Calls `body(step, *blocks)` for each key head and pair. Arrays are [n, K, ...].

    The outputs belong to key blocks if `by_key`, and otherwise to query blocks.
    """
    (count, size), used = blocks.pos.shape, jnp.maximum(blocks.used, 1)
    pairs = blocks.by_key if by_key else blocks.by_query
    outer, inner = jnp.where(jnp.arange(len(pairs)) < used, pairs // count, -1), pairs % count
    query, key = (1, 0) if by_key else (0, 1)

    def spec(x: Any, side: int, per_head: bool = True) -> pl.BlockSpec:
        def index(head: Any, pair: Any, *sides: Any) -> tuple[Any, ...]:
            return sides[side][pair], head if per_head else 0, *[0] * (x.ndim - 2)

        return pl.BlockSpec((None, None, *x.shape[2:]), index)

    def kernel(outer: Any, inner: Any, query_pos: Any, key_mask: Any, *refs: Any) -> None:
        pair = pl.program_id(1)
        i, j = ((outer, inner)[side][pair] for side in (query, key))
        keys = j * size + jax.lax.broadcasted_iota(jnp.int32, (size, size), 0)
        queries = i * size + jax.lax.broadcasted_iota(jnp.int32, (size, size), 1)
        seen = (keys <= queries) & (queries < key_mask[:, :1])
        if rule.window is not None:
            seen &= query_pos[...] - key_mask[:, 1:] < rule.window
        opens = (pair == 0) | (outer[jnp.maximum(pair - 1, 0)] != outer[pair])
        body(_Step(seen, opens, outer[pair + 1] != outer[pair]), *refs)

    masks = blocks.pos[:, None, None], jnp.stack([blocks.end, blocks.pos], -1)[:, None]
    found = pl.pallas_call(
        kernel,
        list(outputs),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(of_keys[0].shape[1], used),
            in_specs=[
                spec(masks[0], query, per_head=False),
                spec(masks[1], key, per_head=False),
                *(spec(x, query) for x in of_queries),
                *(spec(x, key) for x in of_keys),
            ],
            out_specs=[spec(x, 0) for x in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=rule.kernel.interpret,
        name=f"tree_{body.__name__}",
    )(jnp.append(outer, -1), inner, *masks, *of_queries, *of_keys)
    # A block that is all padding is in no pair, and its output was never written.
    written = blocks.end.max(1) > 0
    return [jnp.where(written.reshape(-1, *[1] * (x.ndim - 1)), x, 0) for x in found]


def _clear(when: jax.Array, *refs: Any, value: float = 0.0) -> None:
    @pl.when(when)
    def _() -> None:
        for ref in refs:
            ref[...] = jnp.full(ref.shape, value, ref.dtype)


def _flush(when: jax.Array, source: Any, target: Any) -> None:
    @pl.when(when)
    def _() -> None:
        target[...] = source[...].astype(target.dtype)


def forward(
    rule: Rule, blocks: Blocks, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The values, and each query's log sum exp of scores [n, K, r b]."""
    count, heads, size, depth = k.shape
    repeats = q.shape[2] // size

    def attention(step: _Step, *refs: Any) -> None:
        q, k, v, out, log_total, values, total, peak = refs
        _clear(step.opens, values, total)
        _clear(step.opens, peak, value=MASKED)

        @pl.loop(0, repeats)
        def _(r: jax.Array) -> None:
            scores = jnp.where(step.seen, cap(dot(k[...], q[r], 1, 1), rule.soft_cap), MASKED)
            highest = jnp.maximum(peak[r], scores.max(0, keepdims=True))
            p, decay = (
                jnp.where(step.seen, jnp.exp(scores - highest), 0.0),
                jnp.exp(peak[r] - highest),
            )
            peak[r], total[r] = highest, total[r] * decay + p.sum(0, keepdims=True)
            values[r] = values[r] * decay + dot(v[...], p.astype(v.dtype), 0, 0)

        @pl.when(step.closes)
        def _() -> None:
            mass = jnp.maximum(total[...], 1.0)
            out[...] = (values[...] / mass).astype(out.dtype)
            log_total[...] = peak[...] + jnp.log(mass)

    wide, thin = (repeats, depth, size), (repeats, 1, size)
    outputs = Shape((count, heads, *wide), q.dtype), Shape((count, heads, *thin), jnp.float32)
    queries = [q.reshape(count, heads, repeats, size, depth)]
    out, log_total = _sweep(
        attention, rule, blocks, False, queries, (k, v), outputs, (wide, thin, thin)
    )
    return out.swapaxes(3, 4).reshape(q.shape), log_total.reshape(q.shape[:3])


def backward(rule: Rule, blocks: Blocks, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Gradients of q, k and v from (q, k, v, d_out, log_total, sum(out * d_out)), in two sweeps."""
    q, k, v, d_out, log_total, baseline = arrays
    count, heads, size, depth = k.shape
    repeats = q.shape[2] // size
    queries = [x.reshape(count, heads, repeats, size, depth) for x in (q, d_out)]
    queries += [x.reshape(count, heads, repeats, 1, size) for x in (log_total, baseline)]

    def weights(step: _Step, refs: Sequence[Any], r: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One head's attention weights, and the derivative in its scores."""
        q, d_out, log_total, baseline, k, v = refs
        scores = cap(dot(k[...], q[r], 1, 1), rule.soft_cap)
        p = jnp.exp(jnp.where(step.seen, scores - log_total[r], MASKED))
        d_scores = (
            p * (dot(v[...], d_out[r], 1, 1) - baseline[r]) * cap_slope(scores, rule.soft_cap)
        )
        return p.astype(q.dtype), d_scores.astype(q.dtype)

    def query_gradients(step: _Step, *refs: Any) -> None:
        *inputs, out, d_q = refs
        _clear(step.opens, d_q)

        @pl.loop(0, repeats)
        def _(r: jax.Array) -> None:
            d_q[r] += dot(inputs[4][...], weights(step, inputs, r)[1], 0, 0)

        _flush(step.closes, d_q, out)

    def key_gradients(step: _Step, *refs: Any) -> None:
        *inputs, out_k, out_v, d_k, d_v = refs
        _clear(step.opens, d_k, d_v)

        @pl.loop(0, repeats)
        def _(r: jax.Array) -> None:
            p, d_scores = weights(step, inputs, r)
            d_k[...] += dot(d_scores, inputs[0][r], 1, 0)
            d_v[...] += dot(p, inputs[1][r], 1, 0)

        _flush(step.closes, d_k, out_k)
        _flush(step.closes, d_v, out_v)

    wide = (repeats, depth, size)
    outputs = [Shape((count, heads, *wide), q.dtype)]
    [d_q] = _sweep(query_gradients, rule, blocks, False, queries, (k, v), outputs, [wide])
    outputs, scratch = [Shape(k.shape, k.dtype)] * 2, [(size, depth)] * 2
    d_k, d_v = _sweep(key_gradients, rule, blocks, True, queries, (k, v), outputs, scratch)
    return d_q.swapaxes(3, 4).reshape(q.shape), d_k, d_v
