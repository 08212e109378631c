"""The model over packed rows: log-probs and entropies of the scored tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from rljax import sharding
from rljax.kernels import logprobs, tree_attention
from rljax.models import Model
from rljax.models.decoder import Variables, hidden_states, unembedding
from rljax.sharding import ROWS
from rljax.training.packing import Rows


class Outputs(NamedTuple):
    """Per token: its log-prob, and the entropy of the distribution that it came from."""

    logprobs: jax.Array
    entropy: jax.Array


def score_rows(model: Model, variables: Variables, rows: Rows, temperature: float) -> Outputs:
    """Outputs [R, L] for one row per data shard. Tokens that are not scored get zeros."""
    mesh, config = model.mesh, model.config
    rows = jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, P(ROWS)))
    size = tree_attention.block_size(rows.pos.shape[1])
    plans = {
        window: jax.vmap(tree_attention.plan, (0, 0, None, None))(rows.pos, rows.end, window, size)
        for window in dict.fromkeys(layer.window for layer in config.layers)
    }
    heads = P(ROWS, None, sharding.tensor_axis(mesh, config.kv_heads))

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: Any, window: int | None
    ) -> tuple[jax.Array, Any]:
        def local(*inputs: Any) -> jax.Array:
            q, k, v, blocks = jax.tree.map(lambda x: x[0], inputs)
            return tree_attention.tree_attention(q, k, v, blocks, window, config.attention_cap)[
                None
            ]

        run = sharding.per_shard(local, mesh, (heads, heads, heads, P(ROWS)), heads)
        return run(q, k, v, plans[window]), cache

    hidden, _ = hidden_states(model.decoder, variables, rows.tokens, rows.pos, attend)
    return _head(model, unembedding(variables), hidden, rows, temperature)


def _head(
    model: Model, weights: jax.Array, hidden: jax.Array, rows: Rows, temperature: float
) -> Outputs:
    axis = sharding.tensor_axis(model.mesh, len(weights))
    parts = model.mesh.shape[axis] if axis else 1

    def local(hidden: jax.Array, rows: Rows, weights: jax.Array, first: jax.Array) -> jax.Array:
        rows = Rows(*(x[0] for x in rows))
        # Scored tokens move to the front, and the kernel stops after them.
        order = jnp.argsort(~rows.scored)
        found = logprobs.moments(
            hidden[0, rows.parent[order]],
            weights,
            rows.tokens[order] - first[0],
            rows.scored.sum(),
            model.vocab_size - first[0],
            temperature,
            model.config.logit_cap,
        )
        return jnp.stack(found)[:, None, None, jnp.argsort(order)]

    run = sharding.per_shard(
        local, model.mesh, (P(ROWS), P(ROWS), P(axis), P(axis)), P(None, axis, ROWS)
    )
    firsts = jnp.arange(parts) * (len(weights) // parts)
    log_totals, targets, means = run(hidden, rows, weights, firsts)
    log_total = jax.nn.logsumexp(log_totals, axis=0)
    mean = (jnp.exp(log_totals - log_total) * means).sum(0)
    outputs = (targets.sum(0) - log_total, log_total - mean)
    return Outputs(*(jnp.where(rows.scored, x, 0.0) for x in outputs))
