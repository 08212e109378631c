"""A method as data: its phases, and the models that they need."""

import dataclasses
from collections.abc import Callable, Mapping

import optax

from rljax.errors import InputError
from rljax.models.decoder import Variables
from rljax.models.heads import Head
from rljax.models.model import Mix
from rljax.rollouts.episodes import Rules
from rljax.rollouts.generation import Generator
from rljax.rollouts.protocol import Context, Rollout, require
from rljax.training.terms import Term, wanted_by

Roles = Mapping[str, Variables]


@dataclasses.dataclass(frozen=True)
class Phase:
    """Draws a batch, then makes `epochs` passes over it in `minibatches` updates each.

    Attributes:
      role: The model that is trained.
      only: If not empty, the only collections of its variables that are, such as "head".
      when: From the steps done to whether this one has updates. The batch is drawn in any case.
      mix, mixed_in: Log-probs are those of this mix with the copies in these roles.
      name: What its metrics start with, unless it comes first; "phase2" and so on by default.
    """

    rollout: Rollout
    terms: tuple[Term, ...]
    optimizer: optax.GradientTransformation
    epochs: int = 1
    minibatches: int = 1
    role: str = "policy"
    only: tuple[str, ...] = ()
    when: Callable[[int], bool] | None = None
    mix: Mix | None = None
    mixed_in: tuple[str, ...] = ()
    name: str = ""

    def __post_init__(self) -> None:
        require((name for term in self.terms for name in term.reads), self.rollout.writes)
        groups = self.rollout.shape.groups
        if groups % self.minibatches:
            valid = [str(n) for n in range(1, groups + 1) if groups % n == 0]
            raise InputError(
                f"learner.minibatches={self.minibatches} does not divide rollout.prompts={groups} "
                f"(prompts per step, not replies): choose from {', '.join(valid)}"
            )

    def trained_of(self, variables: Variables) -> Variables:
        """Those of the role's changing variables that this phase trains."""
        return {name: x for name, x in variables.items() if name in (self.only or variables)}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A method.

    Attributes:
      phases: Run in order at every step.
      reference: Whether a frozen copy of the starting policy is kept, in the role "reference".
      held_out: The method's own evaluation metrics, beside the sampled reward.
      copies: Further roles, which begin as copies of the policy and are checkpointed.
      heads: By role, the heads that are added.
      hook: Runs before each step. From the steps done and the changing variables by role, it gives
        those to replace. A phase whose role is replaced starts its optimiser afresh.
      guided: What evaluation samples with and from, if not its generator and the policy.
      env: The rules by which evaluation plays, if the method has changed them.
    """

    phases: tuple[Phase, ...]
    reference: bool = False
    held_out: Callable[[Context], Mapping[str, float]] | None = None
    copies: tuple[str, ...] = ()
    heads: Mapping[str, Head] = dataclasses.field(default_factory=dict)
    hook: Callable[[int, Roles], Roles] | None = None
    guided: Callable[[Generator, Context], tuple[Generator, Variables]] | None = None
    env: Rules | None = None

    def __post_init__(self) -> None:
        for phase in self.phases:
            for role in (phase.role, *phase.mixed_in, *self.heads):
                if role not in ("policy", *self.copies):
                    raise InputError(f"the recipe uses the role {role!r}, which is not in `copies`")
            if "head" in wanted_by(phase.terms) and phase.role not in self.heads:
                raise InputError(f"the recipe trains a head of {phase.role!r}, which has none")

    @property
    def steps_ahead(self) -> int:
        """Later batches that are sampled during an update, each with its own weights and cache."""
        return sum(x.rollout.ahead.steps for x in self.phases if x.rollout.ahead)

    @property
    def reward_head(self) -> Head | None:
        """The policy's head, if the run makes a reward model: one that is never asked for text."""
        writes = any("logprobs" in wanted_by(phase.terms) for phase in self.phases)
        return None if writes else self.heads.get("policy")
