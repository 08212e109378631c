"""Tiles of logits through Mosaic GPU, on Hopper's tensor cores.

One warpgroup makes one tile. It takes about 100 KiB of shared memory, so that two blocks share a
multiprocessor and one's exponentials overlap the other's products.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rljax.kernels.logit_tiles import Backend, Tile, result_like
from rljax.kernels.pallas import hopper

_TILE, _DEPTH, _STAGES = 128, 64, 3


def _in_bfloat16(hidden: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Float32 operands as wider bfloat16 ones with the same product (Henry 2019, 1904.06376)."""
    if hidden.dtype.itemsize == 2:
        return hidden, weights

    def widened(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
        parts = []
        for _ in range(3):
            # XLA may remove a cast and its inverse, but never this rounding.
            parts.append(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
            x -= parts[-1]
        return jnp.concatenate([parts[i].astype(jnp.bfloat16) for i in order], axis=1)

    return widened(hidden, (2, 1, 0, 1, 0, 0)), widened(weights, (0, 1, 2, 0, 1, 0))


def _call(
    finish: Any,
    out: jax.ShapeDtypeStruct,
    hidden: jax.Array,
    weights: jax.Array,
    given: jax.Array,
    soft_cap: float | None,
    interpret: bool,
) -> jax.Array:
    hidden, weights = _in_bfloat16(hidden, weights)
    blocks = len(hidden) // _TILE
    operand = plgpu.BlockSpec((_TILE, _DEPTH), lambda k: (0, k), delay_release=1)

    def body(*refs: Any) -> None:
        hidden_ref, weights_ref, given_ref, out_ref, vectors_ref, arrived = refs
        # Neighbouring blocks share a tile of weights, which then comes from the L2 cache.
        index = jax.lax.axis_index("tile")
        j, i = jax.lax.div(index, blocks), jax.lax.rem(index, blocks)
        tokens, words = pl.ds(i * _TILE, _TILE), pl.ds(j * _TILE, _TILE)
        plgpu.copy_gmem_to_smem(given_ref.at[:, tokens], vectors_ref, arrived)

        def multiply(total_ref: Any) -> jax.Array:
            def add(_: Any, h: Any, w: Any) -> None:
                plgpu.wgmma(total_ref, h, w.transpose((1, 0)))
                plgpu.wgmma_wait(1)

            plgpu.emit_pipeline(
                add,
                grid=(hidden.shape[1] // _DEPTH,),
                in_specs=[operand, operand],
                max_concurrent_steps=_STAGES,
            )(hidden_ref.at[tokens], weights_ref.at[words])
            return total_ref[...]

        products = pl.run_scoped(multiply, plgpu.ACC((_TILE, _TILE), jnp.float32))
        plgpu.barrier_wait(arrived)
        vectors = [vectors_ref[k] for k in range(len(given))]
        finish(Tile(products, 1, j * _TILE, vectors, soft_cap), out_ref, j, tokens, words)

    scratch = [plgpu.SMEM((len(given), _TILE), jnp.float32), plgpu.Barrier()]
    grid = {"tile": blocks * len(weights) // _TILE}
    return hopper.launch(body, out, scratch, grid, soft_cap, interpret)(hidden, weights, given)


def _statistics(hidden: jax.Array, weights: jax.Array, *rest: Any) -> jax.Array:
    def store(tile: Tile, out_ref: Any, j: jax.Array, tokens: Any, _: Any) -> None:
        for k, vector in enumerate(tile.statistics()):
            out_ref[j, k, tokens] = vector

    out = result_like(hidden, (len(weights) // _TILE, 4, len(hidden)), jnp.float32)
    return _call(store, out, hidden, weights, *rest)


def _gradient(hidden: jax.Array, weights: jax.Array, *rest: Any) -> jax.Array:
    def store(tile: Tile, out_ref: Any, _: jax.Array, tokens: Any, words: Any) -> None:
        hopper.store(tile.gradient(), out_ref.at[tokens, words])

    out = result_like(hidden, (len(hidden), len(weights)), hidden.dtype)
    return _call(store, out, hidden, weights, *rest)


BACKEND = Backend(_statistics, _gradient, multiples=(_TILE, _TILE, _DEPTH))
