"""AdamW with gradient clipping and a schedule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class RateState(NamedTuple):
    """Updates done, and the rate of the last one."""

    updates: jax.Array
    learning_rate: jax.Array


def adamw(
    updates: int,
    *,
    learning_rate: float,
    schedule: str,
    warmup_updates: int,
    b1: float,
    b2: float,
    weight_decay: float,
    max_grad_norm: float,
) -> optax.GradientTransformation:
    """The optimiser for a run of `updates` updates. Norm scales and biases do not decay."""

    def rate(count: jax.Array) -> jax.Array:
        progress = jnp.clip((count - warmup_updates) / max(updates - warmup_updates, 1), 0, 1)
        decay: dict[str, Any] = {
            "constant": 1,
            "linear": 1 - progress,
            "cosine": jnp.cos(jnp.pi * progress / 2) ** 2,
        }
        return learning_rate * jnp.minimum((count + 1) / (warmup_updates + 1), decay[schedule])

    def descend(grads: Any, state: Any, params: Any = None) -> tuple[Any, RateState]:
        now = rate(state.updates)
        return optax.tree.scale(-now, grads), RateState(state.updates + 1, now)

    def start(params: Any) -> RateState:
        return RateState(jnp.zeros((), jnp.int32), jnp.zeros(()))

    def decay(grads: Any, params: Any) -> Any:
        return jax.tree.map(lambda g, p: g + weight_decay * p if p.ndim > 1 else g, grads, params)

    def clip(grads: Any, _: Any) -> Any:
        # optax's own divides each array by the norm, and a CPU stores all those quotients.
        return optax.tree.scale(jnp.minimum(1, max_grad_norm / optax.tree.norm(grads)), grads)

    return optax.chain(
        optax.stateless(clip) if max_grad_norm else optax.identity(),
        optax.scale_by_adam(b1, b2),
        optax.stateless(decay) if weight_decay else optax.identity(),
        optax.GradientTransformation(start, descend),
    )
