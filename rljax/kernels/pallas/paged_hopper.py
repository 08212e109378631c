"""Attention over pages on Hopper. Pages go straight to shared memory, with no gathered copy."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rljax.kernels.paged_attention import Pages, Span
from rljax.kernels.pallas import hopper
from rljax.kernels.pallas.hopper import ROWS
from rljax.kernels.softmax import Partial
from rljax.kernels.tree_attention import Rule


def attend(
    q: jax.Array,
    positions: jax.Array,
    pages: Pages,
    span: Span,
    first: jax.Array,
    last: jax.Array,
    rule: Rule,
) -> Partial:
    """Attention of q [K, B, Q, d] over entries `first` to `last` [B] of each reader's table."""
    (heads, readers, asked, depth), pooled = q.shape, pages.keys.shape[1]
    chex.assert_shape(pages.keys, (heads, pooled, ROWS, depth))
    # A product takes ROWS queries. Where there are fewer, the rest are neither read nor written.
    rows = min(asked + -asked % 8, ROWS)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -asked % rows), (0, 0)))
    positions = jnp.pad(positions, ((0, 0), (0, -asked % ROWS)))
    count = jnp.where(span.stop > span.start, last - first + 1, 0)
    bounds = jnp.stack([first, count, span.start + first * ROWS, span.stop], 1)

    def body(q: Any, positions: Any, keys: Any, values: Any, table: Any, *refs: Any) -> None:
        bounds, peaks, totals, out, own_q, own_positions, arrived = refs
        reader, head, i = map(jax.lax.axis_index, ("reader", "head", "queries"))
        some, whole = pl.ds(i * rows, rows), pl.ds(i * ROWS, ROWS)
        plgpu.copy_gmem_to_smem(q.at[head, reader, some], own_q.at[:rows], arrived)
        plgpu.copy_gmem_to_smem(positions.at[reader, whole], own_positions, arrived)
        first, count, start, stop = (bounds[reader, n] for n in range(4))
        plgpu.barrier_wait(arrived)
        position = own_positions[...]

        def page(step: Any) -> Any:
            return head * pooled + table[reader, first + step]

        def visit(step: Any, k: Any, v: Any, state: Any) -> Any:
            at, asking = hopper.counting(start + step * ROWS, 1), hopper.spread(position, 0)
            seen = (at < stop) & (at <= asking)
            if rule.window is not None:
                seen &= asking - at < rule.window
            return hopper.with_keys(state, own_q, k, v, seen, rule.soft_cap)

        found = hopper.stream(visit, count, hopper.no_keys(depth), (keys, page), (values, page))
        peaks[head, reader, whole], totals[head, reader, whole] = found[:2]
        hopper.store(found[2], out.at[head, reader, some])

    per_query = jax.ShapeDtypeStruct((heads, *positions.shape), jnp.float32)
    peak, total, values = hopper.launch(
        body,
        (per_query, per_query, jax.ShapeDtypeStruct(q.shape, jnp.float32)),
        [
            plgpu.SMEM((ROWS, depth), q.dtype),
            plgpu.SMEM((ROWS,), jnp.int32),
            plgpu.Barrier(num_arrivals=2),
        ],
        {"reader": readers, "head": heads, "queries": q.shape[2] // rows},
        rule.soft_cap,
        rule.kernel.interpret,
    )(q, positions, *(x.reshape(-1, ROWS, depth) for x in pages), span.table, bounds)
    return Partial(peak[:, :, :asked, None], total[:, :, :asked, None], values[:, :, :asked])
