"""Loss terms: model outputs and a batch in, per-token values and weights out."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rljax import losses
from rljax.batch import Array, Batch
from rljax.losses.policy import Surrogate
from rljax.training.forward import Outputs

Reduction = Callable[[Array], Array]


class Values(NamedTuple):
    """Per-token losses [S, T], and statistics [S, T] to log as means over the trained tokens."""

    losses: jax.Array
    statistics: Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Term:
    """Adds `(values(outputs, batch).losses * weights(batch.mask)).sum()` to the loss.

    The weights are computed on the whole optimiser batch. A sequence's values may depend on that
    sequence's outputs only, because other sequences may be in other micro-batches.

    Attributes:
      reads: The columns that `values` needs.
    """

    values: Callable[[Outputs, Batch], Values]
    weights: Reduction
    reads: tuple[str, ...] = ()


def policy_gradient(
    objective: Callable[..., Surrogate], reduction: Reduction, clip_low: float, clip_high: float
) -> Term:
    """An objective from `rljax.losses` on the "advantages" column."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        # Without the column the batch is on policy, and this very pass gives the old log-probs.
        old = batch.columns.get("old_logprobs", jax.lax.stop_gradient(outputs.logprobs))
        gains = batch.columns["advantages"]
        found = objective(outputs.logprobs, old, gains, batch.mask, clip_low, clip_high)
        gap = jnp.abs(old - batch.sampling_logprobs)
        return Values(found.losses, {"clipped": found.clipped, "sampler_gap": gap})

    return Term(values, reduction, reads=("advantages",))


def kl_penalty(
    weight: float, reduction: Reduction, estimator: Callable[..., jax.Array] = losses.k3
) -> Term:
    """`weight` times an estimate of the KL divergence from the reference."""

    def values(outputs: Outputs, batch: Batch) -> Values:
        kl = estimator(outputs.logprobs, batch.columns["reference_logprobs"], batch.mask)
        return Values(weight * kl, {"kl": kl})

    return Term(values, reduction, reads=("reference_logprobs",))


def likelihood(reduction: Reduction) -> Term:
    """The negative log-likelihood of the replies."""
    return Term(lambda outputs, batch: Values(-outputs.logprobs, {}), reduction)
