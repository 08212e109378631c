"""The jitted sampler and its paged cache of keys and values."""

from rljax.sampling.draw import Sampling
from rljax.sampling.sampler import Sample, Sampler, Session

__all__ = ["Sample", "Sampler", "Sampling", "Session"]
