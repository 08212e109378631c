"""How much arithmetic a step needed, and how near that came to the devices' peak."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax.batch import Author, Batch
from rljax.kernels.softmax import precision
from rljax.models import costs
from rljax.models.config import DecoderConfig

# Dense bfloat16 FLOP/s by the start of `device_kind`, from the makers' data sheets.
_PEAKS = {
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6 lite": 918e12,
    "NVIDIA A100": 312e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H100": 989e12,
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA H200": 989e12,
}


def listed_peak(device: Any) -> float | None:
    """None for a chip that is not listed."""
    return next((x for kind, x in _PEAKS.items() if device.device_kind.startswith(kind)), None)


@functools.cache
def measured_peak(device: Any, size: int, dtype: Any, tries: int = 4) -> float:
    """The best FLOP/s of products of two matrices [size, size]."""
    x = jax.device_put(np.random.default_rng(0).random((size, size), "f").astype(dtype), device)
    multiply, times = jax.jit(functools.partial(jnp.matmul, precision=precision(x))), []
    for _ in range(tries):
        start = time.perf_counter()
        multiply(x, x).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def peak(devices: int) -> float:
    """FLOP/s of so many devices: listed, or else measured. A host's CPU devices share its cores."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return measured_peak(device, 1536, np.float32) * jax.process_count()
    return (listed_peak(device) or measured_peak(device, 8192, jnp.bfloat16)) * devices


def forward_flops(c: DecoderConfig, batch: Batch, rows: np.ndarray) -> tuple[float, float]:
    """FLOPs in weights and in attention for the `rows` [S], with shared prefixes counted once."""
    authors, column = np.asarray(batch.authors)[rows], np.arange(batch.tokens.shape[1])
    own = authors == Author.POLICY
    keys = np.where(
        column < (own * (column + 1)).max(1)[:, None], np.asarray(batch.tokens)[rows], -1
    )
    # In any lexicographic order, a sequence shares the most with the one before it.
    order = sorted(range(len(keys)), key=lambda i: keys[i].tobytes())
    keys, own, new = keys[order], own[order], keys[order] >= 0
    new[1:] &= np.logical_or.accumulate(keys[1:] != keys[:-1], axis=1)
    restarts = np.maximum.accumulate((authors[order] == Author.RESTART) * column, axis=1)
    return costs.token_flops(c, (column - restarts)[new], int((new & own).sum()))


def rates(metrics: Mapping[str, float], tokens: int, devices: int) -> dict[str, float]:
    """From a step's metrics, and the tokens of its replies."""
    flops = sum(x for name, x in metrics.items() if name.split("/")[-1] == "flops")
    seconds = metrics["step_seconds"]
    return {"tokens_per_second": tokens / seconds, "peak_share": flops / seconds / peak(devices)}
