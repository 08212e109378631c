"""Tiles of logits on a TPU.

A block of hidden states stays in VMEM while the weights stream past it. Tiles are [words, tokens],
so that a value per token is a row of lanes and sums over words cross no lane.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rljax.kernels.logit_tiles import Backend, Tile, result_like
from rljax.kernels.pallas.products import dot

# Two buffers of each operand and the tile's temporaries must fit the 16 MiB of a v4 core.
_OPERAND_BYTES = 5 << 20


def _tile_sizes(hidden: jax.Array, weights: jax.Array) -> tuple[int, int]:
    rows = _OPERAND_BYTES // (hidden.shape[1] * hidden.dtype.itemsize)

    def largest(total: int, most: int) -> int:
        return max(n for n in (128, 256, 512) if total % n == 0 and n <= max(most, 128))

    tokens = largest(len(hidden), rows - 128)
    return tokens, largest(len(weights), rows - tokens)


def _call(
    finish: Any,
    out: jax.ShapeDtypeStruct,
    out_spec: pl.BlockSpec,
    hidden: jax.Array,
    weights: jax.Array,
    given: jax.Array,
    soft_cap: float | None,
    interpret: bool,
) -> jax.Array:
    (tokens, words), width = _tile_sizes(hidden, weights), hidden.shape[1]

    def body(hidden_ref: Any, weights_ref: Any, given_ref: Any, out_ref: Any) -> None:
        products = dot(weights_ref[...], hidden_ref[...], 1, 1)
        vectors = [given_ref[i] for i in range(len(given))]
        finish(Tile(products, 0, pl.program_id(1) * words, vectors, soft_cap), out_ref)

    return pl.pallas_call(
        body,
        out,
        grid=(len(hidden) // tokens, len(weights) // words),
        in_specs=[
            pl.BlockSpec((tokens, width), lambda i, j: (i, 0)),
            pl.BlockSpec((words, width), lambda i, j: (j, 0)),
            pl.BlockSpec((len(given), tokens), lambda i, j: (0, i)),
        ],
        out_specs=out_spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=interpret,
        name=f"logit_{finish.__name__}",
    )(hidden, weights, given)


def _statistics(hidden: jax.Array, weights: jax.Array, *rest: Any) -> jax.Array:
    def statistics(tile: Tile, out_ref: Any) -> None:
        for i, vector in enumerate(tile.statistics()):
            out_ref[i] = vector

    tokens, words = _tile_sizes(hidden, weights)
    out = result_like(hidden, (len(weights) // words, 4, len(hidden)), jnp.float32)
    spec = pl.BlockSpec((None, 4, tokens), lambda i, j: (j, 0, i))
    return _call(statistics, out, spec, hidden, weights, *rest)


def _gradient(hidden: jax.Array, weights: jax.Array, *rest: Any) -> jax.Array:
    def gradient(tile: Tile, out_ref: Any) -> None:
        out_ref[...] = tile.gradient().astype(out_ref.dtype)

    out = result_like(hidden, (len(weights), len(hidden)), hidden.dtype)
    spec = pl.BlockSpec(_tile_sizes(hidden, weights)[::-1], lambda i, j: (j, i))
    return _call(gradient, out, spec, hidden, weights, *rest).T


BACKEND = Backend(_statistics, _gradient, multiples=(512, 512, 128))
