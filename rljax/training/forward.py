"""The model over packed rows: log-probs and entropies of the scored tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax import sharding
from rljax.kernels import logprobs, tree_attention
from rljax.models import Model
from rljax.models.decoder import Variables, unembedding
from rljax.training.packing import Rows, inverse


class Outputs(NamedTuple):
    """Per token: its log-prob, and the entropy of the distribution that it came from."""

    logprobs: jax.Array
    entropy: jax.Array


def score_rows(model: Model, variables: Variables, rows: Rows, temperature: float) -> Outputs:
    """Outputs [R, L] for one row per data shard. Tokens that are not scored get zeros."""
    mesh, length = model.mesh, rows.pos.shape[1]
    size = model.block_size(length)
    rows = sharding.constrain(rows, "rows", mesh)
    plans = {
        window: jax.vmap(tree_attention.plan, (0, 0, None, None))(rows.pos, rows.end, window, size)
        for window in dict.fromkeys(layer.window for layer in model.config.layers)
    }

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: Any, window: int | None
    ) -> tuple[jax.Array, Any]:
        def local(*inputs: Any) -> jax.Array:
            q, k, v, blocks = jax.tree.map(lambda x: x[0], inputs)
            return tree_attention.tree_attention(q, k, v, blocks, model.rule(window))[None]

        heads, whole = (sharding.spec(kind, k.shape, mesh) for kind in ("heads", "rows"))
        run = sharding.per_shard(local, mesh, (heads, heads, heads, whole), heads)
        return run(q, k, v, plans[window]), cache

    hidden, _ = model.hidden_states(variables, rows.tokens, rows.pos, attend)
    # Scored tokens move to the front, and the kernel stops after them.
    counts, before = rows.scored.sum(1), jnp.cumsum(rows.scored, 1)
    back = jnp.where(rows.scored, before - 1, counts[:, None] + jnp.arange(length) - before)
    order = jax.vmap(inverse)(back)
    outputs = logprobs.on_mesh(
        _take(hidden, _take(rows.parent, order)),
        unembedding(variables),
        _take(rows.tokens, order),
        counts,
        model.vocab_size,
        temperature,
        model.config.logit_cap,
        model.logprobs_kernel,
        mesh,
    )
    return Outputs(*(jnp.where(rows.scored, _take(x, back), 0.0) for x in outputs))


@jax.vmap
def _take(row: jax.Array, places: jax.Array) -> jax.Array:
    return row[places]
