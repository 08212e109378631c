"""Log-probs and entropies straight from hidden states, one tile of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.kernels.softmax import MASKED, cap, cap_slope, product


def token_logprobs(
    hidden: jax.Array,
    unembedding: jax.Array,
    targets: jax.Array,
    temperature: ArrayLike = 1.0,
    soft_cap: float | None = None,
    valid_vocab: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Log-probs of `targets` and entropies under softmax(z), never holding the N x V logits.

    z = cap(hidden @ unembedding.T) / temperature, with cap(x) = soft_cap * tanh(x / soft_cap).
    Both results are differentiable (in reverse mode) in `hidden` and `unembedding`; the backward
    pass computes each tile of logits again.

    Args:
      hidden: [N, D]. Products run in its precision and accumulate in float32.
      unembedding: [V, D].
      targets: [N] ids. One outside the valid vocabulary has log-prob -inf.
      temperature: Above 0.
      soft_cap: None for no cap.
      valid_vocab: Rows from this one on are padding and get no probability. None for all V.

    Returns:
      Log-probs [N] and entropies [N], in float32 and nats.
    """
    chex.assert_rank([hidden, unembedding, targets], [2, 2, 1])
    chex.assert_shape(unembedding, (None, hidden.shape[1]))
    chex.assert_shape(targets, hidden.shape[:1])
    chex.assert_type(targets, int)
    if isinstance(temperature, int | float) and temperature <= 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    vocab = len(unembedding) if valid_vocab is None else valid_vocab
    if not 0 < vocab <= len(unembedding):
        raise ValueError(f"valid_vocab must be from 1 to {len(unembedding)}, not {vocab}")
    if len(hidden) == 0:
        return jnp.zeros(0), jnp.zeros(0)
    log_total, target, mean = moments(
        hidden, unembedding, targets, len(hidden), vocab, temperature, soft_cap
    )
    legal = (targets >= 0) & (targets < vocab)
    return jnp.where(legal, target - log_total, -jnp.inf), log_total - mean


class Moments(NamedTuple):
    """Per token [N]: log sum exp(z), the target's z (0 if it is not here), and E[z]."""

    log_total: jax.Array
    target: jax.Array
    mean: jax.Array


@functools.partial(jax.jit, static_argnums=6)
def moments(
    hidden: jax.Array,
    unembedding: jax.Array,
    targets: jax.Array,
    count: ArrayLike,
    vocab: ArrayLike,
    temperature: ArrayLike,
    soft_cap: float | None,
) -> Moments:
    """The moments over the first `vocab` rows, for at least the first `count` tokens.

    Blocks of tokens past `count` are skipped and give zeros. The moments of parts of a vocabulary
    combine into those of the whole, which is how a sharded vocabulary is served.
    """
    most_tokens, most_words = (256, 1024) if jax.default_backend() == "cpu" else (2048, 8192)
    size = len(hidden)
    blocks = -(-size // most_tokens)
    tokens = -(-size // (8 * blocks)) * 8
    tiling = _Tiling(tokens, min(most_words, -(-len(unembedding) // 2)), soft_cap)
    extra = blocks * tokens - size
    result = _moments(
        tiling,
        jnp.pad(hidden, ((0, extra), (0, 0))),
        unembedding,
        jnp.pad(targets, (0, extra)),
        -(-jnp.asarray(count) // tokens),
        jnp.asarray(vocab),
        1 / jnp.asarray(temperature, jnp.float32),
    )
    return Moments(*(x[:size] for x in result))


class _Tiling(NamedTuple):
    tokens: int
    words: int
    soft_cap: float | None


class _Tile(NamedTuple):
    first: jax.Array
    weights: jax.Array
    capped: jax.Array
    live: jax.Array
    is_target: jax.Array


def _over_tiles(
    tiling: _Tiling,
    hidden: jax.Array,
    unembedding: jax.Array,
    targets: jax.Array,
    vocab: jax.Array,
    visit: Callable[[Any, _Tile], Any],
    carry: Any,
) -> Any:
    """Folds `visit` over the tiles of logits of one block of tokens."""

    def step(i: jax.Array, carry: Any) -> Any:
        # The last tile moves back to fit, and its overlap is masked: padding would copy V x D.
        first = jnp.minimum(i * tiling.words, len(unembedding) - tiling.words)
        weights = _rows(unembedding, first, tiling.words).astype(hidden.dtype)
        ids = first + jnp.arange(tiling.words)
        live = (ids >= i * tiling.words) & (ids < vocab)
        capped = cap(product("nd,vd->nv", hidden, weights), tiling.soft_cap)
        return visit(carry, _Tile(first, weights, capped, live, live & (ids == targets[:, None])))

    return jax.lax.fori_loop(0, -(-len(unembedding) // tiling.words), step, carry)


def _rows(x: jax.Array, first: jax.Array, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, first, size)


def _put(x: jax.Array, rows: jax.Array, first: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, rows.astype(x.dtype), first, 0)


def _forward(
    tiling: _Tiling,
    hidden: jax.Array,
    unembedding: jax.Array,
    targets: jax.Array,
    blocks: jax.Array,
    vocab: jax.Array,
    scale: jax.Array,
) -> Moments:
    def visit(carry: tuple[jax.Array, ...], tile: _Tile) -> tuple[jax.Array, ...]:
        old_peak, total, weighted, target = carry
        z = tile.capped * scale
        peak = jnp.maximum(old_peak, jnp.where(tile.live, z, MASKED).max(1))
        shifted = jnp.where(tile.live, z - peak[:, None], MASKED)
        mass, decay = jnp.exp(shifted), jnp.exp(old_peak - peak)
        # Sums of z - peak, not of z, keep the entropy's precision when logits are large.
        weighted = decay * (weighted + total * (old_peak - peak)) + (mass * shifted).sum(1)
        target += jnp.where(tile.is_target, z, 0.0).sum(1)
        return peak, total * decay + mass.sum(1), weighted, target

    def block(i: jax.Array, out: Moments) -> Moments:
        first, zeros = i * tiling.tokens, jnp.zeros(tiling.tokens)
        h, ids = _rows(hidden, first, tiling.tokens), _rows(targets, first, tiling.tokens)
        peak, total, weighted, target = _over_tiles(
            tiling, h, unembedding, ids, vocab, visit, (zeros + MASKED, zeros, zeros, zeros)
        )
        total = jnp.maximum(total, 1.0)
        new = (peak + jnp.log(total), target, peak + weighted / total)
        return Moments(*(_put(x, rows, first) for x, rows in zip(out, new, strict=True)))

    return jax.lax.fori_loop(0, blocks, block, Moments(*jnp.zeros((3, len(hidden)))))


def _save(tiling: _Tiling, *inputs: jax.Array) -> tuple[Moments, Any]:
    out = _forward(tiling, *inputs)
    return out, (inputs, out)


def _backward(tiling: _Tiling, saved: Any, cotangents: Moments) -> tuple[Any, ...]:
    (hidden, unembedding, targets, blocks, vocab, scale), out = saved

    def block(i: jax.Array, grads: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first = i * tiling.tokens
        h, ids = _rows(hidden, first, tiling.tokens), _rows(targets, first, tiling.tokens)
        log_total, _, mean, d_log_total, d_target, d_mean = (
            _rows(x, first, tiling.tokens)[:, None] for x in (*out, *cotangents)
        )

        def visit(carry: tuple[jax.Array, jax.Array], tile: _Tile) -> tuple[jax.Array, jax.Array]:
            d_h, d_unembedding = carry
            z = tile.capped * scale
            p = jnp.exp(jnp.where(tile.live, z - log_total, MASKED))
            d_z = p * (d_log_total + d_mean * (1 + z - mean)) + tile.is_target * d_target
            d_z *= scale * cap_slope(tile.capped, tiling.soft_cap)
            rows = _rows(d_unembedding, tile.first, tiling.words) + product("nv,nd->vd", d_z, h)
            return d_h + product("nv,vd->nd", d_z, tile.weights), _put(
                d_unembedding, rows, tile.first
            )

        start = (jnp.zeros(h.shape), grads[1])
        d_h, d_unembedding = _over_tiles(tiling, h, unembedding, ids, vocab, visit, start)
        return _put(grads[0], d_h, first), d_unembedding

    zeros = (jnp.zeros_like(hidden), jnp.zeros(unembedding.shape))
    d_hidden, d_unembedding = jax.lax.fori_loop(0, blocks, block, zeros)
    return d_hidden, d_unembedding.astype(unembedding.dtype), None, None, None, None


_moments = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_moments.defvjp(_save, _backward)
