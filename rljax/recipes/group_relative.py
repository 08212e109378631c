"""Methods that compare several replies to one prompt and need no critic."""

import functools
import math
from collections.abc import Callable, Sequence

from rljax import advantages, losses
from rljax.batch import Array
from rljax.recipes.options import chosen
from rljax.recipes.setup import Setup
from rljax.rollouts import transforms
from rljax.rollouts.protocol import Rollout, Transform, chain
from rljax.rollouts.sources import dynamic_sampling
from rljax.training.recipe import Recipe
from rljax.training.terms import (
    Reduction,
    Term,
    beside,
    decoupled,
    entropy_term,
    kl_penalty,
    policy_gradient,
)

_KL_ESTIMATORS = {"k2": losses.k2, "k3": losses.k3}
# A carried token that has become so many times likelier is left out.
_MOST_WEIGHT = 5.0


def grpo(
    setup: Setup,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    kl_weight: float = 0.0,
    kl_estimator: str = "k3",
) -> Recipe:
    """Standardised rewards, clipped token ratios, replies weighted alike (arXiv 2402.03300)."""
    term = policy_gradient(losses.clipped_surrogate, losses.sequence_mean, clip_low, clip_high)
    return with_term(
        setup, setup.partial_groups(), advantages.grpo, term, kl_weight, 0, kl_estimator
    )


def dr_grpo(
    setup: Setup,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    kl_weight: float = 0.0,
    kl_estimator: str = "k3",
) -> Recipe:
    """GRPO without dividing by the group's deviation or the reply's length (arXiv 2503.20783)."""
    term = policy_gradient(losses.clipped_surrogate, per_limit(setup), clip_low, clip_high)
    return with_term(
        setup, setup.partial_groups(), advantages.dr_grpo, term, kl_weight, 0, kl_estimator
    )


def dapo(
    setup: Setup,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    max_rounds: int = 10,
    overlong_share: float = 0.2,
    kl_weight: float = 0.0,
    kl_estimator: str = "k3",
) -> Recipe:
    """A higher upper clip, a token mean, dynamic sampling, overlong shaping (arXiv 2503.14476)."""
    # The filter comes first: length penalties alone must not keep a group that is all wrong.
    rollout = chain(
        dynamic_sampling(setup.partial_groups(), max_rounds),
        transforms.overlong_penalty(setup.reply_limit, overlong_share),
    )
    term = policy_gradient(losses.clipped_surrogate, losses.token_mean, clip_low, clip_high)
    return with_term(setup, rollout, advantages.grpo, term, kl_weight, 0, kl_estimator)


def lite_ppo(
    setup: Setup,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    kl_weight: float = 0.0,
    kl_estimator: str = "k3",
) -> Recipe:
    """The group's mean, the batch's deviation, and a token mean (arXiv 2508.08221)."""
    term = policy_gradient(losses.clipped_surrogate, losses.token_mean, clip_low, clip_high)
    return with_term(
        setup, setup.partial_groups(), advantages.lite_ppo, term, kl_weight, 0, kl_estimator
    )


def gspo(
    setup: Setup,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    kl_weight: float = 0.0,
    kl_estimator: str = "k3",
) -> Recipe:
    """GRPO with one ratio per reply, the geometric mean of its tokens' (arXiv 2507.18071)."""
    setup._expect_repeats("GSPO")
    term = policy_gradient(losses.gspo, losses.sequence_mean, clip_low, clip_high)
    return with_term(
        setup, setup.scored_groups(), advantages.grpo, term, kl_weight, 0, kl_estimator
    )


def cispo(
    setup: Setup,
    clip_low: float = 1.0,
    clip_high: float = 0.2,
    kl_weight: float = 0.0,
    kl_estimator: str = "k3",
) -> Recipe:
    """Clips the importance weight and keeps every token's gradient (arXiv 2506.13585)."""
    setup._expect_repeats("CISPO")
    term = policy_gradient(losses.cispo, losses.token_mean, clip_low, clip_high)
    return with_term(
        setup, setup.partial_groups(), advantages.grpo, term, kl_weight, 0, kl_estimator
    )


def rloo(
    setup: Setup, clip_low: float = 0.2, clip_high: float = 0.2, kl_weight: float = 0.0
) -> Recipe:
    """REINFORCE on whole replies, against the others' mean, KL in the reward (arXiv 2402.14740)."""
    rollout = setup.with_logprobs(setup.scored_groups(), reference=kl_weight > 0)
    if kl_weight > 0:
        rollout = chain(rollout, transforms.kl_reward(kl_weight))
    rollout = chain(rollout, transforms.advantage(advantages.rloo))
    term = policy_gradient(losses.rloo, losses.sequence_sum, clip_low, clip_high)
    return Recipe((setup.phase(rollout, term),), reference=kl_weight > 0)


def grouped(
    setup: Setup, rollout: Rollout, kl_weight: float = 0.0, term: Term | None = None
) -> Recipe:
    """GRPO's advantages on any rollout with rewards, and its loss unless another is given."""
    term = term or policy_gradient(losses.clipped_surrogate, losses.sequence_mean, 0.2, 0.2)
    return with_term(setup, rollout, advantages.grpo, term, kl_weight)


def token_grpo(
    setup: Setup,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    kl_weight: float = 0.0,
    entropy_bonus: float = 0.0,
) -> Recipe:
    """GRPO as most papers since have run it: a token mean, and a dual clip at 3."""
    term = dual_clipped(clip_low, clip_high)
    return with_term(setup, setup.scored_groups(), advantages.grpo, term, kl_weight, entropy_bonus)


def centred(setup: Setup, *, kl_weight: float = 0.0, entropy_bonus: float = 0.0) -> Recipe:
    """Dr. GRPO without a clip."""
    rollout, term = setup.scored_groups(), unclipped(setup)
    return with_term(setup, rollout, advantages.dr_grpo, term, kl_weight, entropy_bonus)


def dual_clipped(clip_low: float, clip_high: float) -> Term:
    """The term of `token_grpo`."""
    objective = functools.partial(losses.dual_clip, limit=3.0)
    return policy_gradient(objective, losses.token_mean, clip_low, clip_high)


def unclipped(setup: Setup) -> Term:
    """The term of `centred`."""
    return policy_gradient(losses.clipped_surrogate, per_limit(setup), 1.0, math.inf)


def per_limit(setup: Setup) -> Reduction:
    """1 / (replies * the most tokens that one may have)."""
    return lambda mask: losses.sequence_sum(mask) / setup.reply_limit


def with_term(
    setup: Setup,
    rollout: Rollout,
    estimator: Callable[[Array, Array], Array] | Transform,
    term: Term,
    kl_weight: float = 0.0,
    entropy_bonus: float = 0.0,
    kl_estimator: str = "k3",
    more: Sequence[Term] = (),
) -> Recipe:
    """One phase. A KL penalty and an entropy bonus cover the term's tokens, reduced alike."""
    divergence = chosen("kl_estimator", kl_estimator, _KL_ESTIMATORS)
    reference = kl_weight > 0
    estimate = estimator if isinstance(estimator, Transform) else transforms.advantage(estimator)
    rollout = chain(setup.with_logprobs(rollout, reference), estimate)
    added = [kl_penalty(kl_weight, term.weights, divergence)] * reference
    added += [entropy_term(entropy_bonus, term.weights)] * (entropy_bonus > 0)
    terms = [term, *(beside(term, x) for x in added), *more]
    if "versions" in rollout.writes:
        terms = [decoupled(x, _MOST_WEIGHT) for x in terms]
    return Recipe((setup.phase(rollout, *terms),), reference)
