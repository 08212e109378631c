import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rljax.training.optimizer import adamw
from tests.support import assert_close

SCHEDULES = {
    "constant": optax.constant_schedule(0.1),
    "linear": optax.linear_schedule(0.1, 0, 6),
    "cosine": optax.cosine_decay_schedule(0.1, 6),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_updates_equal_optax_adamw(schedule):
    options = {"b1": 0.8, "b2": 0.9, "weight_decay": 0.3}
    ours = adamw(
        8, learning_rate=0.1, schedule=schedule, warmup_updates=2, max_grad_norm=0.5, **options
    )
    rate = optax.join_schedules([optax.linear_schedule(0.1 / 3, 0.1, 2), SCHEDULES[schedule]], [2])
    theirs = optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(rate, **options, mask={"w": True, "b": False})
    )
    params, random = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}, np.random.default_rng(0)
    our_state, their_state = ours.init(params), theirs.init(params)
    for count in range(8):
        size = (0, 0.1, 1)[count % 3]  # No gradient, one below the limit, and one that is clipped.
        grads = {name: jnp.array(random.normal(0, size, x.shape)) for name, x in params.items()}
        found, our_state = ours.update(grads, our_state, params)
        expected, their_state = theirs.update(grads, their_state, params)
        assert_close((found, optax.tree.get(our_state, "learning_rate")), (expected, rate(count)))
