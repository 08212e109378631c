"""Moments of the logits and their gradients, one chunk of words and block of tokens at a time.

The loops here serve every back end. In the backward pass a kernel turns hidden states and weights
into a chunk of dL/dlogits, and XLA makes the two plain products that follow.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.kernels import logit_tiles
from rljax.kernels.choice import Kernel, only_where_it_runs
from rljax.kernels.softmax import MASKED, product


class Moments(NamedTuple):
    """Per token [N]: log sum exp(z), the target's z (0 if it is not here), and E[z]."""

    log_total: jax.Array
    target: jax.Array
    mean: jax.Array


class _Plan(NamedTuple):
    backend: logit_tiles.Backend
    kernel: Kernel
    tokens: int
    words: int
    soft_cap: float | None


class _Inputs(NamedTuple):
    targets: jax.Array
    blocks: jax.Array | None
    vocab: jax.Array
    scale: jax.Array


@functools.partial(jax.jit, static_argnums=(6, 7))
def moments(
    hidden: jax.Array,
    unembedding: jax.Array,
    targets: ArrayLike,
    count: ArrayLike | None,
    vocab: ArrayLike,
    temperature: ArrayLike,
    soft_cap: float | None,
    kernel: Kernel,
) -> Moments:
    """The moments over the first `vocab` rows, for all tokens or at least the first `count`.

    The moments of parts of a vocabulary combine into those of the whole.
    """
    backend = logit_tiles.XLA
    if kernel.name != "xla":
        backend = kernel.module("logits").BACKEND
    # A kernel that is not interpreted is being compiled for its chip, whatever is here.
    most = chunk_sizes(kernel.platform if kernel.name == "xla" or kernel.interpret else "")
    size, per_token, per_word, per_width = len(hidden), *backend.multiples
    tokens = _even_part(size, most[0], per_token)
    words = _even_part(len(unembedding), most[1], per_word)
    extra = -size % tokens
    inputs = _Inputs(
        jnp.pad(jnp.asarray(targets), (0, extra)),
        None if count is None else -(-jnp.asarray(count) // tokens),
        jnp.minimum(vocab, len(unembedding)),
        1 / jnp.asarray(temperature, jnp.float32),
    )
    hidden = jnp.pad(hidden, ((0, extra), (0, -hidden.shape[1] % per_width)))
    unembedding = jnp.pad(unembedding, ((0, max(words - len(unembedding), 0)), (0, 0)))
    plan = _Plan(backend, kernel, tokens, words, soft_cap)
    result = _moments(plan, *_varying_alike((hidden, unembedding, inputs)))
    return Moments(*(x[:size] for x in result))


def chunk_sizes(platform: str) -> tuple[int, int]:
    """Tokens and words. A CPU's chunk stays in its cache; an accelerator's hides each launch."""
    return (128, 512) if platform == "cpu" else (2048, 8192)


def _varying_alike(tree: Any) -> Any:
    """Inside a `jax.shard_map`, makes each leaf vary over all the axes that any of them does."""

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(cast, tree)


def _even_part(total: int, most: int, multiple: int) -> int:
    """The size that cuts `total` into the fewest nearly equal parts of about `most`."""
    parts = -(-total // most)
    return -(-total // (parts * multiple)) * multiple


def _rows(x: jax.Array, first: Any, size: int, axis: int = 0) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, first, size, axis)


def _put(x: jax.Array, rows: jax.Array, first: Any, axis: int = 0) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, rows.astype(x.dtype), first, axis)


def _over_chunks(
    plan: _Plan,
    hidden: jax.Array,
    unembedding: jax.Array,
    inputs: _Inputs,
    visit: Callable[..., Any],
    carry: Any,
) -> Any:
    """Folds `visit(carry, first row, weights, over_blocks)` over the chunks of words.

    `over_blocks(step, carry)` folds `step(carry, first token, hidden, given)` over the tokens.
    """
    chunks = -(-len(unembedding) // plan.words)
    blocks = len(hidden) // plan.tokens if inputs.blocks is None else inputs.blocks
    hidden = only_where_it_runs(plan.kernel, hidden)

    def chunk(i: jax.Array, carry: Any) -> Any:
        # Padding would copy V x D, so the last chunk moves back to fit and masks its overlap. It
        # comes first, and its neighbour overwrites the zeros that it gives there.
        start = (chunks - 1 - i) * plan.words
        first = jnp.minimum(start, len(unembedding) - plan.words)
        weights = _rows(unembedding, first, plan.words).astype(hidden.dtype)
        weights = jnp.pad(weights, ((0, 0), (0, hidden.shape[1] - weights.shape[1])))
        given = jnp.broadcast_arrays(
            inputs.targets - first, start - first, inputs.vocab - first, inputs.scale
        )
        table = jnp.stack([x.astype(jnp.float32) for x in given])

        def over_blocks(step: Callable[..., Any], carry: Any) -> Any:
            def block(j: jax.Array, carry: Any) -> Any:
                at, size = j * plan.tokens, plan.tokens
                return step(carry, at, _rows(hidden, at, size), _rows(table, at, size, 1))

            return jax.lax.fori_loop(0, blocks, block, carry)

        return visit(carry, first, weights, over_blocks)

    return jax.lax.fori_loop(0, chunks, chunk, carry)


def _merged(statistics: jax.Array) -> jax.Array:
    """`Tile.statistics` [tiles, 4, T] as those [4, T] of all the tiles together."""
    peaks, totals, weighted, targets = statistics.swapaxes(0, 1)
    drop = peaks - peaks.max(0)
    sums = (jnp.exp(drop) * totals, jnp.exp(drop) * (weighted + totals * drop), targets)
    return jnp.stack([peaks.max(0), *(x.sum(0) for x in sums)])


def _forward(plan: _Plan, hidden: jax.Array, unembedding: jax.Array, inputs: _Inputs) -> Moments:
    def visit(so_far: jax.Array, _: jax.Array, weights: jax.Array, over_blocks: Any) -> jax.Array:
        def step(so_far: jax.Array, at: jax.Array, h: jax.Array, given: jax.Array) -> jax.Array:
            new = plan.backend.statistics(h, weights, given, plan.soft_cap, plan.kernel.interpret)
            both = jnp.concatenate([_rows(so_far, at, plan.tokens, 1)[None], new])
            return _put(so_far, _merged(both), at, 1)

        return over_blocks(step, so_far)

    nothing = jnp.zeros_like(hidden, jnp.float32, (4, len(hidden))).at[0].set(MASKED)
    peak, total, weighted, target = _over_chunks(plan, hidden, unembedding, inputs, visit, nothing)
    total = jnp.maximum(total, 1.0)
    return Moments(peak + jnp.log(total), target, peak + weighted / total)


def _save(plan: _Plan, *inputs: Any) -> tuple[Moments, Any]:
    out = _forward(plan, *inputs)
    return out, (inputs, out)


def _backward(plan: _Plan, saved: Any, d: Moments) -> tuple[Any, ...]:
    (hidden, unembedding, inputs), out = saved
    base = d.log_total + d.mean * (1 + (out.log_total - out.mean))
    more = jnp.stack([out.log_total, base, d.mean, d.target])

    def visit(grads: Any, first: jax.Array, weights: jax.Array, over_blocks: Any) -> Any:
        def step(grads: Any, at: jax.Array, h: jax.Array, given: jax.Array) -> Any:
            d_hidden, d_weights = grads
            given = jnp.concatenate([given, _rows(more, at, plan.tokens, 1)])
            d_z = plan.backend.gradient(h, weights, given, plan.soft_cap, plan.kernel.interpret)
            d_h = _rows(d_hidden, at, plan.tokens) + product("nv,vd->nd", d_z, weights)
            return _put(d_hidden, d_h, at), d_weights + product("nv,nd->vd", d_z, h)

        d_hidden, d_weights = over_blocks(step, (grads[0], jnp.zeros_like(weights, jnp.float32)))
        return d_hidden, _put(grads[1], d_weights[:, : unembedding.shape[1]], first)

    zeros = (jnp.zeros_like(hidden, jnp.float32), jnp.zeros_like(unembedding))
    d_hidden, d_unembedding = _over_chunks(plan, hidden, unembedding, inputs, visit, zeros)
    return d_hidden.astype(hidden.dtype), d_unembedding, None


_moments = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_moments.defvjp(_save, _backward)
