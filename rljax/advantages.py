"""Advantages from rewards, as plain array functions.

Each takes `rewards` [S] and integer `group_ids` [S], in any order and with any id values, and
returns float32 advantages [S]. A NaN reward means unscored: it is left out of every statistic and
gets advantage 0. A group of equal rewards, or with one scored member, gets exactly 0. Standard
deviations use the n - 1 divisor.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

__all__ = ["dr_grpo", "grpo", "lite_ppo", "rloo", "varies"]


def grpo(rewards: ArrayLike, group_ids: ArrayLike, eps: float = 1e-6) -> jax.Array:
    """A = (R - group mean) / (group std + eps). Shao et al. 2024, arXiv 2402.03300."""
    group = _statistics(rewards, group_ids)
    return _divide(group.centred, group.std + eps)


def dr_grpo(rewards: ArrayLike, group_ids: ArrayLike) -> jax.Array:
    """A = R - group mean. Liu et al. 2025, arXiv 2503.20783."""
    return _statistics(rewards, group_ids).centred


def lite_ppo(rewards: ArrayLike, group_ids: ArrayLike, eps: float = 1e-6) -> jax.Array:
    """A = (R - group mean) / (std of all rewards + eps). Liu et al. 2025, arXiv 2508.08221."""
    whole = _statistics(rewards, jnp.zeros_like(jnp.asarray(group_ids)))
    return _divide(_statistics(rewards, group_ids).centred, whole.std + eps)


def rloo(rewards: ArrayLike, group_ids: ArrayLike) -> jax.Array:
    """A = R - mean of the group's other rewards. Ahmadian et al. 2024, arXiv 2402.14740."""
    group = _statistics(rewards, group_ids)
    return _divide(group.centred * group.size, group.size - 1)


def varies(rewards: ArrayLike, group_ids: ArrayLike) -> jax.Array:
    """[S] whether the scored rewards in each sequence's group differ at all."""
    return _statistics(rewards, group_ids).varies


class _Statistics(NamedTuple):
    """Per sequence, about its group."""

    centred: jax.Array
    std: jax.Array
    size: jax.Array
    varies: jax.Array


def _statistics(rewards: ArrayLike, group_ids: ArrayLike) -> _Statistics:
    values, ids = jnp.asarray(rewards, jnp.float32), jnp.asarray(group_ids)
    chex.assert_rank(values, 1)
    chex.assert_equal_shape([values, ids])
    size = len(values)
    group = jnp.searchsorted(jnp.sort(ids), ids)
    scored = ~jnp.isnan(values)

    def total(x: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.where(scored, x, 0.0), group, size)[group]

    # Measured from the group's best, equal rewards are exactly 0 and leave no rounding residue.
    best = jax.ops.segment_max(jnp.where(scored, values, -jnp.inf), group, size)[group]
    below = values - best
    count, shortfall = total(jnp.ones(size)), total(below)
    centred = jnp.where(scored, below - _divide(shortfall, count), 0.0)
    std = jnp.sqrt(_divide(total(jnp.square(centred)), count - 1))
    return _Statistics(centred, std, count, shortfall < 0)


def _divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 0.0)
