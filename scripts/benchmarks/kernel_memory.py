"""The compiler's temporary memory for log-probs and entropies, forward and backward.

    python -m scripts.benchmarks.kernel_memory [--topology=v5e:2x4 ...]

Nothing is run. Without a topology it compiles for this machine's device.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from rljax import sharding
from rljax.api import cluster, topology
from rljax.kernels import choice, token_logprobs
from rljax.kernels.softmax import product

TOKENS, WIDTH, WORDS = 8192, 2048, 151_936


def plain(hidden: jax.Array, unembedding: jax.Array, targets: jax.Array) -> tuple[Any, Any]:
    """The same results from whole float32 logits."""
    table = jax.nn.log_softmax(product("nd,vd->nv", hidden, unembedding))
    chosen = jnp.take_along_axis(table, targets[:, None], 1)[:, 0]
    return chosen, -(jnp.exp(table) * table).sum(1)


def step(name: str, device: Any) -> Callable[..., Any]:
    """Values and both gradients of "plain" or an implementation, given two cotangents [2, N]."""
    mesh = sharding.make_mesh(devices=[device])

    def both(hidden: jax.Array, unembedding: jax.Array, targets: jax.Array, d: jax.Array) -> Any:
        def forward(*x: jax.Array) -> tuple[jax.Array, jax.Array]:
            if name == "plain":
                return plain(*x, targets)
            return token_logprobs(*x, targets, implementation=name, mesh=mesh)

        values, pull = jax.vjp(forward, hidden, unembedding)
        return values, pull((d[0], d[1]))

    return jax.jit(both)


def temporary_bytes(
    name: str, device: Any, dtype: Any, tokens: int = TOKENS, width: int = WIDTH
) -> int:
    """Beyond the inputs, the values and the two gradients."""
    shapes = [(tokens, width), (WORDS, width), (tokens,), (2, tokens)]
    where = sharding.replicated(sharding.make_mesh(devices=[device]))
    inputs = [
        jax.ShapeDtypeStruct(shape, kind, sharding=where)
        for shape, kind in zip(shapes, (dtype, dtype, np.int32, np.float32), strict=True)
    ]
    compiled = step(name, device).lower(*inputs).compile()  # type: ignore[attr-defined]
    return compiled.memory_analysis().temp_size_in_bytes


def main(_: list[str]) -> None:
    cluster.skip_absent_tpu()
    devices = [topology.tpu_devices(name)[0] for name in flags.FLAGS.topology]
    for device in devices or jax.devices()[:1]:
        dtype = jnp.float32 if device.platform == "cpu" else jnp.bfloat16
        whole = temporary_bytes("plain", device, dtype)
        print(f"{device.device_kind}, {dtype.__name__}: plain {whole / 1e6:,.0f} MB")
        for name in ("xla", *choice.candidates(device)):
            size = temporary_bytes(name, device, dtype)
            print(f"  {name:12}{size / 1e6:6,.0f} MB  {size / whole:.3f} of plain")


if __name__ == "__main__":
    flags.DEFINE_multi_string("topology", [], "A TPU to compile for, such as v5e:2x4.")
    app.run(main)
