"""Prints the device, and the best FLOP/s of large matrix products on it in a precision."""

import json
import sys
import time

import jax

from rljax.api import cluster
from rljax.kernels.softmax import precision


def main(dtype: str) -> None:
    cluster.skip_absent_tpu()
    device = jax.devices()[0]
    size = 4096 if device.platform == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply, times = jax.jit(lambda a, b: jax.numpy.matmul(a, b, precision=precision(a))), []
    for _ in range(8):
        start = time.perf_counter()
        multiply(x, x).block_until_ready()
        times.append(time.perf_counter() - start)
    found = {"platform": device.platform, "kind": device.device_kind, "jax": jax.__version__}
    print(json.dumps(found | {"rate": 2 * size**3 / min(times)}))


if __name__ == "__main__":
    main(sys.argv[1])
