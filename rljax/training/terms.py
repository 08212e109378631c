"""Loss terms: model outputs and a batch in, per-token values and weights out."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax import losses
from rljax.batch import Array, Author, Batch
from rljax.losses.policy import Surrogate
from rljax.training.forward import Outputs, Wanted

Reduction = Callable[[Array], Array]


class Values(NamedTuple):
    """Losses, and statistics to log as means: [S, T] over trained tokens, [S] over sequences."""

    losses: Array
    statistics: Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Term:
    """Adds `(values(outputs, batch).losses * weights(batch.mask)).sum()` to the loss.

    The weights are computed on the whole optimiser batch. A loss [S] is given to each token of its
    sequence, so `sequence_mean` averages such losses.

    Attributes:
      reads: The columns that `values` needs.
      outputs: Which of the model's it needs.
      together: Whether a sequence's values depend on the outputs of its group. Otherwise they must
        depend on its own only, because the others may be in other micro-batches.
      scaled_by: A column of which the losses are a multiple. Where it is 0 for a whole sequence,
        the term does not need that sequence to be computed.
      where: From the batch to [S, T] the tokens that it covers, if not all. It sees no others.
    """

    values: Callable[[Outputs, Batch], Values]
    weights: Reduction
    reads: tuple[str, ...] = ()
    outputs: Wanted = ("logprobs",)
    together: bool = False
    scaled_by: str = ""
    where: Callable[[Batch], Array] | None = None


def needed(terms: Sequence[Term], batch: Batch) -> Array:
    """[S] the valid sequences that can have a gradient."""
    if not terms or not all(term.scaled_by and not term.together for term in terms):
        return batch.valid
    scales = (batch.columns[term.scaled_by].reshape(len(batch.valid), -1) for term in terms)
    nonzero: Any = functools.reduce(operator.or_, (x != 0 for x in scales))
    return (nonzero & batch.mask).any(1)


def wanted_by(terms: Sequence[Term]) -> Wanted:
    """The outputs that any of them needs."""
    return tuple(sorted({name for term in terms for name in term.outputs}))


def reduce(
    terms: Sequence[Term], outputs: Outputs, batch: Batch, mine: Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """What the tokens `mine` [S, T] add to the batch's loss, and to means over what is `needed`."""

    def weighted(x: Array, weights: Array) -> jax.Array:
        return jnp.where(mine, x.reshape(len(mine), -1) * weights, 0.0).sum()

    def means(statistics: Mapping[str, Array], mask: Array) -> dict[str, jax.Array]:
        computed = mask & needed(terms, batch)[:, None]
        by_rank = {1: losses.sequence_mean(computed), 2: losses.token_mean(computed)}
        return {name: weighted(x, by_rank[x.ndim]) for name, x in statistics.items()}

    total = jnp.zeros(())
    metrics = means({} if outputs.entropy is None else {"entropy": outputs.entropy}, batch.mask)
    for term in terms:
        own = batch
        if term.where is not None:
            own = batch.replace(authors=jnp.where(term.where(batch), batch.authors, Author.PROMPT))
        values = term.values(outputs, own)
        total += weighted(values.losses, term.weights(own.mask))
        metrics |= means(values.statistics, own.mask)
    return total, {"loss": total, **metrics}


def old_logprobs(outputs: Outputs, batch: Batch) -> Array:
    """Without that column the batch is on policy, and this very pass gives them."""
    return batch.columns.get("old_logprobs", jax.lax.stop_gradient(outputs.logprobs))


def policy_gradient(
    objective: Callable[..., Surrogate], reduction: Reduction, clip_low: float, clip_high: float
) -> Term:
    """An objective from `rljax.losses` on the "advantages" column."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        old, gains = old_logprobs(outputs, batch), batch.columns["advantages"]
        found = objective(outputs.logprobs, old, gains, batch.mask, clip_low, clip_high)
        gap = jnp.abs(old - batch.sampling_logprobs)
        return Values(found.losses, {"clipped": found.clipped, "sampler_gap": gap})

    # Another objective may have a loss where the advantage is 0.
    scaled = (losses.clipped_surrogate, losses.dual_clip, losses.gspo, losses.cispo, losses.rloo)
    known = (objective.func if isinstance(objective, functools.partial) else objective) in scaled
    return Term(values, reduction, reads=("advantages",), scaled_by="advantages" * known)


def decoupled(term: Term, most: float) -> Term:
    """Weighs each token by old / sampling probability, or by 0 above `most` (arXiv 2505.24298)."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        found = term.values(outputs, batch)
        weights = jnp.exp(old_logprobs(outputs, batch) - batch.sampling_logprobs)
        kept = found.losses * jnp.where(weights > most, 0.0, weights)
        return Values(kept, {**found.statistics, "too_stale": weights > most})

    return dataclasses.replace(term, values=values)


def score_function(reduction: Reduction, sampled: bool = True) -> Term:
    """REINFORCE on the "advantages" column. `sampled`: the batch has the sampler's log-probs."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        found = losses.reinforce(outputs.logprobs, batch.columns["advantages"], batch.mask)
        gap = jnp.abs(outputs.logprobs - batch.sampling_logprobs)
        return Values(found, {"sampler_gap": gap} if sampled else {})

    return Term(values, reduction, reads=("advantages",), scaled_by="advantages")


def weighted_likelihood(clip: float) -> Term:
    """A-LoL on the "advantages" column."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        reference, gains = batch.columns["reference_logprobs"], batch.columns["advantages"]
        return Values(losses.a_lol(outputs.logprobs, reference, gains, batch.mask, clip), {})

    return Term(values, losses.sequence_sum, reads=("advantages", "reference_logprobs"))


def direct_regression(beta: float) -> Term:
    """Fits each reply's log-ratio to its "advantages" over beta."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        reference, gains = batch.columns["reference_logprobs"], batch.columns["advantages"]
        return Values(
            losses.direct_advantage(outputs.logprobs, reference, gains, batch.mask, beta), {}
        )

    return Term(values, losses.sequence_mean, reads=("advantages", "reference_logprobs"))


def kl_penalty(
    weight: float, reduction: Reduction, estimator: Callable[..., jax.Array] = losses.k3
) -> Term:
    """`weight` times an estimate of the KL divergence from the reference."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        kl = estimator(outputs.logprobs, batch.columns["reference_logprobs"], batch.mask)
        return Values(weight * kl, {"kl": kl})

    return Term(values, reduction, reads=("reference_logprobs",))


def entropy_term(weight: float, reduction: Reduction) -> Term:
    """Less `weight` times the entropy at each token."""
    return Term(lambda outputs, batch: Values(-weight * outputs.entropy, {}), reduction)


def likelihood(reduction: Reduction, weight: float = 1.0) -> Term:
    """The negative log-likelihood of the replies."""
    return Term(lambda outputs, batch: Values(-weight * outputs.logprobs, {}), reduction)


def on_tokens(term: Term, column: str, marked: bool = True) -> Term:
    """The term on the tokens that a column [S] or [S, T] marks, or on those that it does not."""

    def where(batch: Batch) -> Array:
        return batch.columns[column].reshape(len(batch.valid), -1) == marked

    return dataclasses.replace(term, reads=(*term.reads, column), where=where)


def beside(term: Term, other: Term) -> Term:
    """`other` on the tokens that `term` covers."""
    if term.where is None:
        return other
    return dataclasses.replace(other, reads=(*other.reads, *term.reads), where=term.where)
