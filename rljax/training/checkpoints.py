"""Orbax checkpoints. docs/runs.md describes the format."""

import contextlib
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from rljax.errors import InputError
from rljax.training.loop import State
from rljax.training.memory import release_host_memory

FORMAT_VERSION = 1


def check_format(header: Mapping[str, Any], where: object) -> None:
    """Refuses what a newer release wrote."""
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{where} has format {header['format_version']}, and this rljax reads up to "
            f"{FORMAT_VERSION}: upgrade rljax"
        )


def latest_step(folder: pathlib.Path) -> int | None:
    """The newest complete checkpoint. One being written has another name until it is whole."""
    steps = [int(path.name) for path in folder.glob("*") if path.name.isdigit()]
    return max(steps, default=None)


def save(folder: pathlib.Path, state: State, keep: int) -> None:
    """Writes a checkpoint, and only then removes those before the newest `keep`."""
    options = ocp.CheckpointManagerOptions(
        max_to_keep=keep, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    release_host_memory()
    items = {
        "header": ocp.args.JsonSave({"format_version": FORMAT_VERSION}),
        "trained": ocp.args.PyTreeSave(dict(state.trained)),
    }
    if state.phases:
        items["phases"] = ocp.args.PyTreeSave(_by_path(state.phases))
    with ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(state.step, args=ocp.args.Composite(**items), force=True)
    release_host_memory()


def restore(folder: pathlib.Path, step: int, like: State) -> State:
    """The state at `step`, placed as `like` is, whatever mesh wrote it. `like` is consumed."""
    targets = {"trained": dict(like.trained), "phases": _by_path(like.phases)}
    placements = jax.tree.map(_placement, targets)
    for leaf in jax.tree.leaves(targets):
        if isinstance(leaf, jax.Array):
            leaf.delete()
    with _opened(folder, step) as path:
        found = {name: _read(path / name, placement) for name, placement in placements.items()}
    leaves = [found["phases"][name] for name in targets["phases"]]
    return State(
        step, found["trained"], jax.tree.unflatten(jax.tree.structure(like.phases), leaves)
    )


def read_trained(folder: pathlib.Path, step: int, like: Any = None) -> dict[str, Any]:
    """Only the trained variables, as float32 numpy arrays.

    Args:
      like: A `jax.ShapeDtypeStruct` for each, to read it shard by shard onto that one's sharding
        and in its dtype instead.
    """
    if like is None:
        as_float32 = ocp.RestoreArgs(restore_type=np.ndarray, dtype=np.float32)
        placements = jax.tree.map(lambda _: as_float32, trained_shapes(folder, step))
    else:
        placements = jax.tree.map(_placement, like)
    with _opened(folder, step) as path:
        return _read(path / "trained", placements)


def trained_shapes(folder: pathlib.Path, step: int) -> dict[str, Any]:
    """The shape and dtype of each trained variable, as stored."""
    with _opened(folder, step) as path:
        stored = ocp.PyTreeCheckpointer().metadata(path / "trained").item_metadata.tree
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), stored)


@contextlib.contextmanager
def _opened(folder: pathlib.Path, step: int) -> Iterator[pathlib.Path]:
    path = folder / str(step)
    try:
        check_format(ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(path / "header"), path)
        yield path
    except InputError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"cannot read the checkpoint {path}: {cause}") from error


def _read(path: pathlib.Path, placements: Any) -> Any:
    return ocp.PyTreeCheckpointer().restore(path, ocp.args.PyTreeRestore(restore_args=placements))


def _placement(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return ocp.ArrayRestoreArgs(
            sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype, strict=True
        )
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _by_path(tree: Any) -> dict[str, Any]:
    """Leaves by name, so that the format depends on no container's class."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}
