"""Verifiers, and weighted sums of built-in and user-written rewards. Host side: no JAX."""

from rljax.rewards.overlap import exact_match, token_f1
from rljax.rewards.part import Reply
from rljax.rewards.puzzles import countdown
from rljax.rewards.reward import Reward, Scores
from rljax.rewards.style import length_cost, think_format
from rljax.rewards.verifier import math_correct

__all__ = [
    "Reply",
    "Reward",
    "Scores",
    "countdown",
    "exact_match",
    "length_cost",
    "math_correct",
    "think_format",
    "token_f1",
]
