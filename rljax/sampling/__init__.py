"""The jitted sampler and its paged cache of keys and values."""

from rljax.sampling.draw import Sampling
from rljax.sampling.sampler import Sampler, Session
from rljax.sampling.shard import Sample

__all__ = ["Sample", "Sampler", "Sampling", "Session"]
