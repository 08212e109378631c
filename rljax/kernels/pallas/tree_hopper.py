"""Tree attention on Hopper. Each block of output streams in the blocks that the mask leaves it.

Arrays come cut as [n, K, r b, d], and are used as lists of blocks [n K r, b, d].
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from rljax.kernels.pallas import hopper
from rljax.kernels.pallas.hopper import ROWS, across, added, spread
from rljax.kernels.softmax import MASKED, cap, cap_slope
from rljax.kernels.tree_attention import Blocks, Rule


def _sweep(
    visit: Callable[..., Any],
    start: Callable[[], Any],
    finish: Callable[[Any], Sequence[jax.Array]],
    rule: Rule,
    blocks: Blocks,
    by_key: bool,
    of_queries: Sequence[jax.Array],
    of_keys: Sequence[jax.Array],
    like: Sequence[jax.Array | jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """For each block, folds `visit(carry, seen, query blocks, key blocks)` over its pairs.

    The outputs belong to key blocks if `by_key`, and `seen` is then [keys, queries].
    """
    count, heads = of_keys[0].shape[:2]
    repeats, axis = of_queries[0].shape[2] // ROWS, int(by_key)
    pairs = blocks.by_key if by_key else blocks.by_query
    owners = jnp.where(jnp.arange(len(pairs)) < blocks.used, pairs // count, count)
    starts = jnp.searchsorted(owners, jnp.arange(count + 1), method="scan_unrolled")
    # A key head meets each of its query heads, and a query head its one key head.
    own_heads, met = (heads, repeats) if by_key else (heads * repeats, 1)
    sides = [
        [x.reshape(-1, ROWS, *x.shape[3:]) for x in arrays] for arrays in (of_queries, of_keys)
    ]
    masks = [[blocks.pos], [blocks.pos, blocks.end]]
    held, streamed = ([*sides[i], *masks[i]] for i in (axis, 1 - axis))

    def body(starts: Any, partners: Any, *refs: Any) -> None:
        taken = iter(refs)
        mine, theirs, outputs, shared = (
            [next(taken) for _ in x] for x in (held, streamed, like, held)
        )
        arrived = next(taken)
        block, head = jax.lax.axis_index("block"), jax.lax.axis_index("head")
        place, first = block * own_heads + head, starts[block]
        for i, (source, target) in enumerate(zip(mine, shared, strict=True)):
            index = place if i < len(sides[axis]) else block
            plgpu.copy_gmem_to_smem(source.at[index], target, arrived)

        def partner(step: Any) -> Any:
            return partners[first + jax.lax.div(step, met)]

        def partner_head(step: Any) -> Any:
            if by_key:
                return (partner(step) * heads + head) * repeats + jax.lax.rem(step, repeats)
            return partner(step) * heads + jax.lax.div(head, repeats)

        def step(step: Any, *given: Any) -> Any:
            both = [(block, shared), (partner(step), given[:-1])]
            (i, (*queries, query_pos)), (j, (*keys, key_pos, end)) = both[axis], both[1 - axis]
            query = hopper.counting(i * ROWS, axis)
            seen = (hopper.counting(j * ROWS, 1 - axis) <= query) & (
                query < spread(end[...], 1 - axis)
            )
            if rule.window is not None:
                seen &= spread(query_pos[...], axis) - spread(key_pos[...], 1 - axis) < rule.window
            return visit(given[-1], seen, queries, keys)

        indices = [partner_head] * len(sides[1 - axis]) + [partner] * len(masks[1 - axis])
        steps = (starts[block + 1] - first) * met
        plgpu.barrier_wait(arrived)
        found = hopper.stream(step, steps, start(), *zip(theirs, indices, strict=True))
        for values, output in zip(finish(found), outputs, strict=True):
            if values.ndim == 1:
                output[place] = values
            else:
                hopper.store(values, output.at[place])

    found = hopper.launch(
        body,
        [jax.ShapeDtypeStruct((count * own_heads, ROWS, *x.shape[3:]), x.dtype) for x in like],
        [*(plgpu.SMEM(x.shape[1:], x.dtype) for x in held), plgpu.Barrier(num_arrivals=len(held))],
        {"block": count, "head": own_heads},
        rule.soft_cap,
        rule.kernel.interpret,
    )(starts, pairs % count, *held, *streamed)
    return [x.reshape(y.shape) for x, y in zip(found, like, strict=True)]


def forward(
    rule: Rule, blocks: Blocks, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The values, and each query's log sum exp of scores [n, K, r b]."""
    depth = q.shape[3]

    def visit(state: Any, seen: jax.Array, queries: Any, keys: Any) -> Any:
        return hopper.with_keys(state, queries[0], keys[0], keys[1], seen, rule.soft_cap)

    def finish(state: Any) -> tuple[jax.Array, jax.Array]:
        total = jnp.maximum(state[1], 1.0)
        return state[2] * spread(1 / total, 0, depth), state[0] + jnp.log(total)

    like = (q, jax.ShapeDtypeStruct(q.shape[:3], jnp.float32))
    out, log_total = _sweep(
        visit, lambda: hopper.no_keys(depth), finish, rule, blocks, False, [q], [k, v], like
    )
    return out, log_total


def backward(rule: Rule, blocks: Blocks, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The gradients in q, k and v, from one sweep by queries and one by keys."""
    q, k, v, *more = arrays

    def weights(seen: jax.Array, queries: Any, keys: Any, axis: int) -> tuple[jax.Array, jax.Array]:
        (q, d_out, log_total, baseline), (k, v) = queries, keys
        scores = cap(across(k, q) if axis else across(q, k), rule.soft_cap)
        p = jnp.exp(jnp.where(seen, scores - spread(log_total[...], axis), MASKED))
        d_p = across(v, d_out) if axis else across(d_out, v)
        return p, p * (d_p - spread(baseline[...], axis)) * cap_slope(scores, rule.soft_cap)

    def by_query(grads: Any, seen: jax.Array, queries: Any, keys: Any) -> Any:
        return [added(grads[0], weights(seen, queries, keys, 0)[1], keys[0])]

    def by_key(grads: Any, seen: jax.Array, queries: Any, keys: Any) -> Any:
        p, d_scores = weights(seen, queries, keys, 1)
        return [added(grads[0], d_scores, queries[0]), added(grads[1], p, queries[1])]

    def sweep(visit: Callable[..., Any], *like: jax.Array) -> list[jax.Array]:
        def zeros() -> list[jax.Array]:
            return [jnp.zeros((ROWS, q.shape[3]), jnp.float32) for _ in like]

        return _sweep(visit, zeros, list, rule, blocks, visit is by_key, [q, *more], [k, v], like)

    return *sweep(by_query, q), *sweep(by_key, k, v)
