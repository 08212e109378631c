"""Rematerialisation that holds on jax 0.10's CPU compiler.

That compiler drops the barrier of `jax.checkpoint` and then schedules each recomputation beside the
forward pass, which costs the time and saves no memory.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def is_hoisted(platform: str) -> bool:
    """Whether `jax.checkpoint` has that fault here."""
    return platform == "cpu" and jax.__version_info__ < (0, 11, 2)


def recomputed(function: Callable[..., jax.Array], variables: Any, x: jax.Array) -> jax.Array:
    """`function(variables, x)`, shaped like x and computed again once its cotangent is there."""
    # What the function closes over becomes an argument, so that it may be traced.
    traced = jax.make_jaxpr(function)(variables, x)

    def plain(closed: Any, *inputs: Any) -> jax.Array:
        return jax.core.eval_jaxpr(traced.jaxpr, closed, *jax.tree.leaves(inputs))[0]

    def backward(saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
        closed, variables, x = saved
        x = jnp.where(jnp.isnan(d_y), d_y, x)  # Changes no finite result, but has to wait for d_y.
        return None, *jax.vjp(lambda *inputs: plain(closed, *inputs), variables, x)[1](d_y)

    run = jax.custom_vjp(plain)
    run.defvjp(lambda *inputs: (plain(*inputs), inputs), backward)
    return run(list(traced.consts), variables, x)
