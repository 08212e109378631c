"""Lays a batch out as rows of trees, so that a shared prefix is computed once.

In lexicographic order, sequences are the leaves of their prefix tree in depth-first order, and each
adds only the tokens after those it shares with the one before. Sequences go into a row while they
fit. The first of a new row repeats its ancestors, so every sequence lies whole in one row.

All of it runs under `jax.jit`, at a capacity of one row per sequence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax.batch import Array


class Packing(NamedTuple):
    """Where S sequences of T tokens went.

    Attributes:
      row: [S] the sequence's row, or -1 if it has no token to score.
      place: [S, T] the token's place in that row, or the row's length for one left out.
      stop: [S] one past the last place that the sequence adds to its row.
      rows: How many rows are used.
    """

    row: jax.Array
    place: jax.Array
    stop: jax.Array
    rows: jax.Array


class Rows(NamedTuple):
    """R rows of L tokens. Token i attends to j when j <= i < end[j].

    Attributes:
      tokens: [R, L].
      pos: [R, L] depth in the tree, which is the position in the sequence.
      end: [R, L] one past the token's last descendant; 0 for padding.
      parent: [R, L] the place of the token that predicts this one.
      scored: [R, L] whether any sequence wants this token's log-prob.
    """

    tokens: jax.Array
    pos: jax.Array
    end: jax.Array
    parent: jax.Array
    scored: jax.Array


def pack(tokens: Array, mask: Array, row_length: int) -> Packing:
    """Places sequences `tokens` [S, T], each up to the last token in its `mask` [S, T]."""
    count, width = tokens.shape
    if width > row_length:
        raise ValueError(f"sequences of {width} tokens do not fit rows of {row_length}")
    column = jnp.arange(width)
    lengths = jnp.where(mask, column + 1, 0).max(1)
    keys = jnp.where(column < lengths[:, None], tokens, -1)
    order = _lexicographic_order(keys)
    keys, lengths = keys[order], lengths[order]
    same = (keys == jnp.roll(keys, 1, axis=0)) & (keys >= 0)
    common = jnp.where(same, width, column).min(1)

    def append(
        last: tuple[jax.Array, ...], sequence: tuple[jax.Array, jax.Array]
    ) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
        (row, index, stop), (length, shared) = last, sequence
        fresh = (length > 0) & ((row < 0) | (stop + length - shared > row_length))
        start, shared = jnp.where(fresh, 0, stop), jnp.where(fresh, 0, shared)
        index = jnp.where(column < shared, index, start + column - shared)
        placed = row + fresh, jnp.where(column < length, index, row_length), start + length - shared
        return placed, placed

    # Sequences with nothing to score sort first, while the row is still -1.
    nowhere: Any = (jnp.int32(-1), column, jnp.int32(0))
    (last_row, _, _), placed = jax.lax.scan(append, nowhere, (lengths, common))
    back = jnp.zeros(count, jnp.int32).at[order].set(jnp.arange(count))
    row, index, stop = (x[back] for x in placed)
    return Packing(row, index, stop, last_row + 1)


def cut_rows(
    packing: Packing, tokens: Array, mask: Array, first: jax.Array, count: int, row_length: int
) -> Rows:
    """Rows `first` to `first + count` of a packing."""
    row = _local_row(packing, first, count)

    def spread(values: Array) -> jax.Array:
        values = jnp.broadcast_to(values, packing.place.shape).astype(jnp.int32)
        empty = jnp.zeros((count, row_length), jnp.int32)
        return empty.at[row, packing.place].max(values, mode="drop")

    return Rows(
        tokens=spread(tokens),
        pos=spread(jnp.arange(tokens.shape[1])),
        end=spread(packing.stop[:, None]),
        parent=spread(jnp.pad(packing.place[:, :-1], ((0, 0), (1, 0)))),
        scored=spread(mask) > 0,
    )


def gather(packing: Packing, values: jax.Array, first: jax.Array) -> jax.Array:
    """Values [R, L] of the rows from `first` on as [S, T], with zeros for other sequences."""
    row = _local_row(packing, first, len(values))
    return values.at[row, packing.place].get(mode="fill", fill_value=0)


def _local_row(packing: Packing, first: jax.Array, count: int) -> jax.Array:
    # A negative index would wrap around, where one past the end is dropped.
    return jnp.where(packing.row >= first, packing.row - first, count)[:, None]


def _lexicographic_order(keys: jax.Array) -> jax.Array:
    """Sorts by ranks of ever longer pieces: log T small sorts, where `lexsort` has T operands."""
    count = len(keys)
    while keys.shape[1] > 1:
        keys = jnp.pad(keys, ((0, 0), (0, keys.shape[1] % 2)))
        left, right = keys[:, ::2], keys[:, 1::2]
        sequence = jax.lax.broadcasted_iota(jnp.int32, left.shape, 0)
        left, right, order = jax.lax.sort((left, right, sequence), dimension=0, num_keys=2)
        differs = (left != jnp.roll(left, 1, 0)) | (right != jnp.roll(right, 1, 0))
        ranks = jnp.cumsum(differs, axis=0)
        keys = jnp.zeros((count, left.shape[1]), jnp.int32)
        keys = keys.at[order, jnp.arange(left.shape[1])].set(ranks)
    return jnp.argsort(keys[:, 0])
