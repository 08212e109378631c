"""A decoder on a mesh: all that the sampler and the learner need besides weights."""

import dataclasses

import jax.numpy as jnp
from jax.sharding import Mesh

from rljax.errors import InputError
from rljax.models.config import DecoderConfig
from rljax.models.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder and where it runs.

    Attributes:
      vocab_size: The tokenizer's. Embedding rows from here on get no probability.
      trains_all: Whether every weight has optimiser state, which takes most of a device's memory.
    """

    decoder: Decoder
    mesh: Mesh
    vocab_size: int
    trains_all: bool = False

    @property
    def config(self) -> DecoderConfig:
        """The decoder's shape."""
        return self.decoder.config

    @property
    def item_bytes(self) -> int:
        """Bytes per activation."""
        return jnp.dtype(self.decoder.dtype).itemsize

    def working_bytes(self, on_cpu: float) -> float:
        """Room on a device for the cache or for activations, which never exist together.

        It is half of what weights and optimiser leave, or `on_cpu` if the device reports no size.
        """
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        if limit is None:
            return on_cpu
        c, fsdp, tensor = self.config, self.mesh.shape["fsdp"], self.mesh.shape["tensor"]
        layer = 2 * (c.heads + c.kv_heads) * c.head_dim + (2 + c.gated) * c.mlp_width
        count = c.width * (len(c.layers) * layer + (2 - c.tied) * c.vocab_size)
        # Trained: float32 weights, two moments and the gradient. Decoding adds a copy over fsdp.
        stored = 16 if self.trains_all else self.item_bytes
        copied = self.item_bytes if self.trains_all or fsdp > 1 else 0
        needed = count * (stored / fsdp + copied) / tensor
        if needed >= limit:
            raise InputError(
                f"the model needs {needed / 1e9:.1f} GB on each device, which has "
                f"{limit / 1e9:.1f}: set lora.rank, or raise mesh.fsdp or mesh.tensor"
            )
        return (limit - needed) / 2
