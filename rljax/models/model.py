"""A decoder on a mesh: all that the sampler and the learner need besides weights."""

import dataclasses

import jax.numpy as jnp
from jax.sharding import Mesh

from rljax.models.config import DecoderConfig
from rljax.models.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder and where it runs.

    Attributes:
      vocab_size: The tokenizer's. Embedding rows from here on get no probability.
    """

    decoder: Decoder
    mesh: Mesh
    vocab_size: int

    @property
    def config(self) -> DecoderConfig:
        """The decoder's shape."""
        return self.decoder.config

    @property
    def item_bytes(self) -> int:
        """Bytes per activation."""
        return jnp.dtype(self.decoder.dtype).itemsize

    def memory_share(self, share: float, on_cpu: float) -> float:
        """That share of a device's memory in bytes, or `on_cpu` where the device reports none."""
        stats = self.mesh.local_devices[0].memory_stats() or {}
        return share * stats["bytes_limit"] if "bytes_limit" in stats else on_cpu
