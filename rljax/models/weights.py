"""Reads and writes safetensors checkpoints, a tensor or a shard at a time."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it teaches numpy, and so safetensors, bfloat16.
import numpy as np
import safetensors
import safetensors.numpy

from rljax.errors import InputError
from rljax.models import files, layout
from rljax.models.config import DecoderConfig

SHARD_BYTES = 4 * 10**9

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
# Constants that old checkpoints saved, and the image half of a multimodal Gemma 3.
_UNUSED = re.compile(r"(\.inv_freq|\.attn\.(masked_)?bias)$|^(vision_tower|multi_modal_projector)")


def read_params(name: str, config: DecoderConfig) -> dict[str, Any]:
    """The float32 parameters of a hub model or folder. Every tensor must be accounted for."""
    stored: dict[str, tuple[Path, str]] = {}
    for file in _shards(name):
        stored |= {layout.short_name(key): (file, key) for key in tensor_names(file)}
    tensors = {layout.short_name(tensor.name): tensor for tensor in layout.tensors(config)}
    head = stored.pop(layout.HEAD, None) if config.tied else None
    if head:  # Some writers keep the head of a tied pair and drop the embedding.
        stored.setdefault(next(iter(tensors)), head)
    if missing := [tensor.name for key, tensor in tensors.items() if key not in stored]:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(f"{name}: the weights lack the tensor {missing[0]}{more}")
    for key in stored:
        if key not in tensors and not _UNUSED.search(key):
            raise InputError(f"{name}: config.json has no place for the tensor {stored[key][1]}")

    params: dict[str, Any] = {}
    for key, tensor in tensors.items():
        array = read_tensor(*stored[key])
        if array.shape != tensor.shape:
            raise InputError(
                f"{name}: {tensor.name} has shape {array.shape}, but config.json implies "
                f"{tensor.shape}"
            )
        for path, part in zip(tensor.paths, tensor.split(array), strict=True):
            layout.insert(params, path, part)
        # Compared now, while little else is in memory.
        if head and "embedding" in tensor.paths[0] and not _equal(read_tensor(*head), array):
            raise InputError(
                f"{name}: {layout.HEAD} differs from the embedding, but config.json ties them; "
                "set tie_word_embeddings to false"
            )
    return params


def write_params(params: Mapping[str, Any], config: DecoderConfig, folder: Path) -> None:
    shards: list[list[layout.Tensor]] = []
    total = used = 0
    for tensor in layout.tensors(config):
        size = 4 * math.prod(tensor.shape)
        if not shards or used + size > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(tensor)
        total, used = total + size, used + size
    places: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        file = f"model-{i:05}-of-{len(shards):05}.safetensors" if shards[1:] else _SINGLE
        write_tensors({tensor.name: tensor.join(params) for tensor in shard}, folder / file)
        places |= {tensor.name: file for tensor in shard}
    if shards[1:]:
        files.write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def tensor_names(file: Path) -> list[str]:
    with _open(file) as tensors:
        return list(tensors.keys())


def read_tensor(file: Path, key: str) -> np.ndarray:
    # Opened anew each time: the pages of a file that stays mapped count as a second copy.
    with _open(file) as tensors:
        dtype = tensors.get_slice(key).get_dtype()
        if dtype not in _FLOATS:
            raise InputError(f"{file}: {key} is {dtype}; quantised weights are not supported")
        return tensors.get_tensor(key)


def write_tensors(tensors: dict[str, np.ndarray], file: Path) -> None:
    safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})
    # safetensors writes through a private temporary file, whose mode would shut colleagues out.
    file.chmod(file.parent.stat().st_mode & 0o666)


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b if a.dtype == b.dtype else b.astype(a.dtype))


def _shards(name: str) -> list[Path]:
    folder = files.locate(name, [_SINGLE, _INDEX])
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    names = sorted(set(files.read_json(folder / _INDEX).get("weight_map", {}).values()))
    if names:
        folder = files.locate(name, names)
        return [folder / file for file in names]
    if pickled := sorted(folder.glob("pytorch_model*.bin")):
        raise InputError(
            f"{name} has only pickled weights ({pickled[0].name}): convert them to safetensors"
        )
    raise InputError(
        f"{name} has no {_SINGLE} (pickled and GGUF weights are not read); "
        "to train from scratch, set model.random_init"
    )


@contextlib.contextmanager
def _open(file: Path) -> Iterator[Any]:
    if not file.exists():
        raise InputError(f"{file} is missing")
    try:
        with safetensors.safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{file} is truncated or unreadable: {files.one_line(error)}") from error
