"""Prints the device, and the best FLOP/s of large matrix products on it in a precision."""

import json
import sys

import jax

from rljax.api import cluster
from rljax.training import throughput


def main(dtype: str) -> None:
    cluster.skip_absent_tpu()
    device = jax.devices()[0]
    size = 4096 if device.platform == "cpu" else 8192
    rate = throughput.measured_peak(device, size, jax.numpy.dtype(dtype), tries=8)
    found = {"platform": device.platform, "kind": device.device_kind, "jax": jax.__version__}
    print(json.dumps(found | {"rate": rate}))


if __name__ == "__main__":
    main(sys.argv[1])
