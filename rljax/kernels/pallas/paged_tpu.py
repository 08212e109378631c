"""Attention over pages on a TPU. Pages go from the pool straight to VMEM, with no gathered copy.

The grid is the list of every reader's steps of a few pages each, so a short reader costs little
beside a long one.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rljax.kernels.paged_attention import Pages, Span
from rljax.kernels.pallas.products import dot
from rljax.kernels.softmax import MASKED, Partial, cap
from rljax.kernels.tree_attention import Rule

# A step reads about this much of the keys, to outlast its own overhead, for this many queries.
_STEP_BYTES, _STEP_QUERIES = 1 << 19, 512
# The list of steps takes up to 12 bytes for each entry of a table, and SMEM has 1 MiB.
_MOST_ENTRIES = 1 << 16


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
    (heads, readers, asked, depth), (size, lanes) = q.shape, pages.keys.shape[2:]
    if readers > 1 and span.table.size > _MOST_ENTRIES:
        halves = []
        for part in (slice(readers // 2), slice(readers // 2, None)):
            some = Span(*(x[part] for x in span))
            halves.append(
                attend(q[:, part], positions[part], pages, some, first[part], last[part], rule)
            )
        return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *halves)
    queries = min(asked + -asked % 16, _STEP_QUERIES)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -asked % queries), (0, lanes - depth)))
    positions = jnp.pad(positions, ((0, 0), (0, -asked % queries)))[..., None]
    page_bytes = size * lanes * q.dtype.itemsize
    most = max(min(_STEP_QUERIES // queries, _STEP_BYTES // page_bytes), 1)
    together = max(n for n in range(1, most + 1) if heads % n == 0)
    stride = max(min(_STEP_BYTES // (together * page_bytes), 4), 1)

    # Every reader has a step, in which its output is written.
    ends = jnp.cumsum((last - first) // stride + 1)
    steps = jnp.arange(readers * -(-span.table.shape[1] // stride))
    reader = jnp.minimum(jnp.searchsorted(ends, steps, "right", method="compare_all"), readers - 1)
    entry = first[reader] + (steps - jnp.append(0, ends)[reader]) * stride
    index = jnp.minimum(entry[:, None] + jnp.arange(stride), last[reader, None])
    numbers = span.table[reader[:, None], index].ravel()
    scalars = (reader, numbers, span.start[reader] + entry * size, span.stop)

    def kernel(reader: Any, _: Any, starts: Any, stops: Any, *refs: Any) -> None:
        q, positions, *cached, peak, total, values = refs
        step = pl.program_id(2)

        @pl.when((step == 0) | (reader[jnp.maximum(step - 1, 0)] != reader[step]))
        def _open() -> None:
            for ref, value in zip((peak, total, values), (MASKED, 0.0, 0.0), strict=True):
                ref[...] = jnp.full(ref.shape, value, ref.dtype)

        k, v = (
            jnp.concatenate([page[...] for page in part], axis=1)
            for part in (cached[:stride], cached[stride:])
        )
        at = starts[step] + jax.lax.broadcasted_iota(jnp.int32, (queries, stride * size), 1)
        seen = (at < stops[reader[step]]) & (at <= positions[...])
        if rule.window is not None:
            seen &= positions[...] - at < rule.window
        scores = jnp.where(seen[None], cap(dot(q[...], k, 2, 2), rule.soft_cap), MASKED)
        highest = jnp.maximum(peak[...], scores.max(2, keepdims=True))
        p, decay = (
            jnp.where(seen[None], jnp.exp(scores - highest), 0.0),
            jnp.exp(peak[...] - highest),
        )
        peak[...], total[...] = highest, total[...] * decay + p.sum(2, keepdims=True)
        values[...] = values[...] * decay + dot(p.astype(v.dtype), v, 2, 1)

    def per_query(width: int) -> pl.BlockSpec:
        shape = (together, None, queries, width)
        return pl.BlockSpec(shape, lambda h, i, step, reader, *_: (h, reader[step], i, 0))

    def page(n: int) -> pl.BlockSpec:
        shape = (together, None, size, lanes)
        return pl.BlockSpec(shape, lambda h, i, step, *x: (h, x[1][step * stride + n], 0, 0))

    if not rule.kernel.interpret:
        # XLA takes a kernel to read all of its inputs, and would fetch a whole pool into VMEM.
        pages = Pages(*(pltpu.with_memory_space_constraint(x, pltpu.HBM) for x in pages))
    place = pl.BlockSpec((None, queries, 1), lambda h, i, step, reader, *_: (reader[step], i, 0))
    widths, semantics = (1, 1, lanes), (pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY)
    found = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((*q.shape[:3], width), jnp.float32) for width in widths],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(heads // together, q.shape[2] // queries, ends[-1]),
            in_specs=[per_query(lanes), place, *[page(n) for n in range(stride)] * 2],
            out_specs=[per_query(width) for width in widths],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        interpret=rule.kernel.interpret,
        name="paged_attention",
    )(*scalars, q, positions, *[pages.keys] * stride, *[pages.values] * stride)
    return Partial(*(x[:, :, :asked, :depth] for x in found))
