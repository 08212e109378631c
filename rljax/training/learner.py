"""The update: one jitted, donated, sharded step over packed trees."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rljax import sharding
from rljax.batch import Author, Batch
from rljax.models import Model
from rljax.models.decoder import Variables
from rljax.training import packing
from rljax.training.forward import Outputs, Wanted, score_rows
from rljax.training.terms import Term, needed, reduce, wanted_by

Metrics = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Learner:
    """Pure functions of weights and a batch.

    A micro-batch is one row of `row_length` tokens on each data shard. How many there are is found
    on the device, so one compiled step serves every batch of the same shape.

    Attributes:
      temperature: The sampler's, so that both describe the same distribution.
    """

    model: Model
    row_length: int
    temperature: float = 1.0

    @functools.partial(jax.jit, static_argnums=(0, 3))
    def score(self, variables: Variables, batch: Batch, wanted: Wanted = ("logprobs",)) -> Outputs:
        """Outputs [S, T]: log-probs inside `batch.mask`, the head up to its end, and else zeros."""

        def add(total: Outputs, run: Callable[[Variables], Outputs], mine: jax.Array) -> Outputs:
            return jax.tree.map(jnp.add, total, run(variables))

        outputs = self._fold(batch, wanted, False, add, no_outputs(variables, batch, wanted))
        return jax.lax.with_sharding_constraint(outputs, sharding.replicated(self.model.mesh))

    def gradients(
        self, terms: Sequence[Term], trained: Variables, frozen: Variables, batch: Batch
    ) -> tuple[Variables, Metrics]:
        """The gradient in `trained` of the terms' sum over the whole batch, and metrics."""
        wanted, together = wanted_by(terms), any(term.together for term in terms)
        placed = sharding.shardings(trained, self.model.mesh)

        def add(total: Any, run: Callable[[Variables], Outputs], mine: jax.Array) -> Any:
            def loss(x: Variables) -> tuple[jax.Array, Metrics]:
                return reduce(terms, run({**frozen, **x}), batch, mine)

            grads, metrics = jax.tree.map(jnp.add, total, jax.grad(loss, has_aux=True)(trained))
            return jax.lax.with_sharding_constraint(grads, placed), metrics

        nothing = no_outputs({**frozen, **trained}, batch, wanted)
        metrics = jax.eval_shape(lambda: reduce(terms, nothing, batch, batch.mask))[1]
        start = jax.tree.map(jnp.zeros_like, (trained, metrics))
        return self._fold(batch.replace(valid=needed(terms, batch)), wanted, together, add, start)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4))
    def update(
        self,
        terms: tuple[Term, ...],
        optimizer: optax.GradientTransformation,
        trained: Variables,
        state: Any,
        frozen: Variables,
        batch: Batch,
    ) -> tuple[Variables, Any, Metrics]:
        """One optimiser step. `trained` and `state` are donated.

        With no token to train on, or a gradient that is not finite, both come back unchanged, and
        the metrics "empty" or "non_finite" say so.
        """
        grads, metrics = self.gradients(terms, trained, frozen, batch)
        norm = optax.tree.norm(grads)
        empty, finite = ~batch.mask.any(), jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])

        def stepped() -> tuple[Any, Any]:
            updates, new_state = optimizer.update(grads, state, trained)
            return optax.apply_updates(trained, updates), new_state

        if self.model.platform == "cpu":
            # To select, its compiler would first copy all of the optimiser's state.
            kept = jax.lax.cond(finite & ~empty, stepped, lambda: (trained, state))
        else:
            kept = optax.tree.where(finite & ~empty, stepped(), (trained, state))
        kept = jax.lax.with_sharding_constraint(kept, sharding.shardings(kept, self.model.mesh))
        return (
            kept[0],
            kept[1],
            metrics | {"grad_norm": norm, "empty": empty, "non_finite": ~finite},
        )

    def _fold(
        self, batch: Batch, wanted: Wanted, together: bool, add: Callable[..., Any], total: Any
    ) -> Any:
        """Folds `add(total, run, mine)` over the micro-batches.

        `run(variables)` gives outputs [S, T], which are right for the tokens in `mine` [S, T].
        With `together`, a group is never divided.
        """
        mesh, shards = self.model.mesh, sharding.row_shards(self.model.mesh)
        whole = functools.partial(
            jax.lax.with_sharding_constraint, shardings=sharding.replicated(mesh)
        )
        units = whole(batch.group_ids) if together else None
        tokens, mask, restarts = whole(
            (batch.tokens, batch.mask, batch.authors == Author.RESTART.value)
        )
        placed = whole(packing.pack(tokens, mask, self.row_length, units, restarts))
        # Every micro-batch scatters and gathers over all sequences, so the shards divide them.
        placed, tokens, mask = sharding.constrain((placed, batch.tokens, batch.mask), "rows", mesh)

        def micro_batch(i: jax.Array, total: Any) -> Any:
            first = i * shards
            rows = packing.cut_rows(placed, tokens, mask, first, shards, self.row_length)
            mine = mask & (placed.row // shards == i)[:, None]

            def run(variables: Variables) -> Outputs:
                found = score_rows(self.model, variables, rows, self.temperature, wanted)
                found = jax.tree.map(lambda x: packing.gather(placed, x, first), found)
                scored = jax.tree.map(lambda x: jnp.where(mine, x, 0), found._replace(head=None))
                return scored._replace(head=found.head)

            return add(total, run, mine)

        return jax.lax.fori_loop(0, -(-placed.rows // shards), micro_batch, total)


def no_outputs(variables: Variables, batch: Batch, wanted: Wanted) -> Outputs:
    """Zeros in the shapes of those that are wanted."""
    shape = batch.tokens.shape
    flat, means = (jnp.zeros(shape) if x in wanted else None for x in ("logprobs", "mean_logprobs"))
    if "head" not in wanted:
        return Outputs(flat, flat, None, means)
    return Outputs(flat, flat, jnp.zeros((*shape, variables["head"]["kernel"].shape[1])), means)


def plan_learner(
    model: Model,
    temperature: float,
    longest: int,
    tree: int,
    trees: int,
    row_length: int = 0,
    remat: bool | None = None,
    reply: int = 1,
) -> Learner:
    """Chooses the row length and whether to rematerialise, where they are not given.

    Args:
      longest: Tokens in the longest sequence or undivided group, which a row must hold.
      tree: Tokens in a large prompt with all its replies. A row holds whole trees if it can.
      trees: Trees per update.
      reply: Tokens in the longest reply.
    """
    c, on_cpu = model.config, model.platform == "cpu"
    budget = model._working_bytes(decoding=False, otherwise=2e9) / model._item_bytes
    # What a block keeps per token for its backward pass; rematerialised, only its input.
    split = 2 * (c.heads + c.kv_heads) * c.head_dim + 5 * c.mlp_width
    block = 6 * c.width + split / model.mesh.shape[sharding.TENSOR]
    fits_plain = int(budget / (len(c.layers) * block))
    fits_remat = int(budget / (len(c.layers) * c.width + 2 * block))
    # Below this many tokens, reading the weights costs more than multiplying by them.
    efficient = 256 if on_cpu else 4096
    per_shard = tree * -(-trees // sharding.row_shards(model.mesh))
    wanted = min(max(tree, efficient), per_shard)
    if not on_cpu:
        # Replies mostly end early. One long row per shard would then leave most shards no work.
        wanted = min(wanted, max(efficient, 2 * longest))
    if remat is None:
        # A second forward pass costs a third; a tree cut over rows repeats only its prompt.
        remat = (row_length or min(wanted, max(efficient, 2 * longest))) > fits_plain
    if not row_length:
        length = max(longest, min(wanted, fits_remat if remat else fits_plain))
        if on_cpu and length < tree:  # Room for part of a further reply would stay empty.
            length -= (length - longest) % reply
        row_length = length + -length % (8 if on_cpu else model._block_size(length))
    decoder = model.decoder.clone(remat=remat)
    return Learner(dataclasses.replace(model, decoder=decoder), row_length, temperature)
