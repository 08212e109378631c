"""TPU chips to compile for, with none attached."""

import importlib.util
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from rljax.errors import InputError


def tpu_devices(topology: str) -> list[Any]:
    """One device for each chip of a topology such as "v5e:2x4". This process stays on its CPU."""
    example = "such as v5e:2x4, v6e:8x8 or v5p:2x2x1"
    if not (match := re.fullmatch(r"(v4|v5e|v5p|v6e):\d+x\d+(x\d+)?", topology)):
        raise InputError(f"the topology must be v4, v5e, v5p or v6e and a shape, {example}")
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("compiling for a TPU needs libtpu: pip install 'rljax[tpu]'")
    jax.config.update("jax_platforms", "cpu")
    # With these libtpu asks no metadata server, and leaves any real chip to whoever has it.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-8",
        TPU_WORKER_ID="0",
        TPU_WORKER_HOSTNAMES="localhost",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    # As on the real machines, a chip's two cores act as one device.
    options = {"chip_config_name": "megacore"} if match[1] == "v4" else {}
    try:
        return topologies.get_topology_desc(topology, "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"libtpu has no topology {topology} ({cause}); try one {example}"
        ) from None
