"""The methods. Each is a function from a `Setup` and its own options to a `Recipe`."""

from collections.abc import Callable

from rljax.recipes import group_relative, supervised
from rljax.recipes.setup import Setup
from rljax.rollouts.protocol import chain
from rljax.rollouts.transforms import advantage
from rljax.training.loop import Recipe
from rljax.training.terms import policy_gradient

__all__ = ["Recipe", "Setup", "advantage", "chain", "policy_gradient"]

RECIPES: dict[str, Callable[..., Recipe]] = {
    "sft": supervised.sft,
    "grpo": group_relative.grpo,
    "dr_grpo": group_relative.dr_grpo,
    "dapo": group_relative.dapo,
    "lite_ppo": group_relative.lite_ppo,
    "rloo": group_relative.rloo,
    "gspo": group_relative.gspo,
    "cispo": group_relative.cispo,
}
