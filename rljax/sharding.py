"""The (data, fsdp, tensor) mesh, and one table that places every array on it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rljax.errors import InputError

ROWS = ("data", "fsdp")
TENSOR = "tensor"

# Logical axis to mesh axis. Decoding keeps whole rows of weights on each data shard, so that its
# loop gathers none.
TRAINING = {"width": "fsdp", "heads": TENSOR, "mlp": TENSOR, "vocab": TENSOR}
DECODING = {"heads": TENSOR, "mlp": TENSOR, "vocab": TENSOR}

_LOGICAL_AXES = {
    "embedding": ("vocab", "width"),
    "unembedding": ("vocab", "width"),
    "q": ("width", "heads"),
    "k": ("width", "heads"),
    "v": ("width", "heads"),
    "out": ("heads", "width"),
    "gate": ("width", "mlp"),
    "up": ("width", "mlp"),
    "down": ("mlp", "width"),
}


def make_mesh(data: int = -1, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A mesh of the given sizes. One size may be -1, which takes all the devices that are left."""
    devices = jax.devices()
    sizes = [data, fsdp, tensor]
    fixed = math.prod(size for size in sizes if size != -1)
    valid = all(size > 0 or size == -1 for size in sizes) and sizes.count(-1) <= 1
    if not valid or fixed > len(devices) or (-1 in sizes and len(devices) % fixed):
        raise InputError(
            f"mesh data={data}, fsdp={fsdp}, tensor={tensor} does not fit {len(devices)} "
            "device(s): the sizes are positive and multiply to at most that, and one may be -1"
        )
    shape = [len(devices) // fixed if size == -1 else size for size in sizes]
    automatic = (jax.sharding.AxisType.Auto,) * 3
    return jax.make_mesh(shape, (*ROWS, TENSOR), automatic, devices=devices[: math.prod(shape)])


def row_shards(mesh: Mesh) -> int:
    """Into how many parts the mesh splits a batch."""
    return math.prod(mesh.shape[axis] for axis in ROWS)


def tensor_axis(mesh: Mesh, size: int) -> str | None:
    """The tensor axis if it divides `size`; otherwise such an array is replicated over it."""
    return TENSOR if size % mesh.shape[TENSOR] == 0 else None


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def shardings(tree: Any, mesh: Mesh, rules: dict[str, str] = TRAINING) -> Any:
    """A sharding for each leaf of model variables, or of optimiser state that mirrors them."""

    def place(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        names = [getattr(key, "key", "") for key in path[-2:]]
        name = names[0] if names[-1:] == ["kernel"] else "".join(names[-1:])
        if name not in _LOGICAL_AXES or np.ndim(leaf) != 2:
            return replicated(mesh)
        axes = (rules.get(axis) for axis in _LOGICAL_AXES[name])
        spec = [
            axis if axis and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(axes, leaf.shape, strict=True)
        ]
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree_util.tree_map_with_path(place, tree)


def per_shard(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    """Runs `function` on each device's own part, so that its loops can have their own lengths."""
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
