"""The model folder and the prompts that all sides share."""

import itertools
import json
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from rljax.models import families, files, layout
from rljax.models.config import DecoderConfig


def words(ids: Iterable[int]) -> str:
    """Ids as the text that the shared tokenizer reads back."""
    return " ".join(f"w{i}" for i in ids)


def write_model(folder: pathlib.Path, source: str | dict[str, Any]) -> DecoderConfig:
    """A model's weights, or random ones for a config.json, with a tokenizer of one word an id.

    The last id stops a reply. It is all but never drawn, so every reply runs to its limit.
    """
    folder.mkdir()
    if isinstance(source, str):
        real = files.locate(source, ["config.json", "*.safetensors", "*.safetensors.index.json"])
        for path in real.glob("*.safetensors*"):
            (folder / path.name).symlink_to(path.resolve())
        source = files.read_json(real / "config.json")
    else:
        _write_random(folder, families.read_config(source))
    shape = families.read_config(source)
    pad, stop = shape.vocab_size - 2, shape.vocab_size - 1
    special = {"bos_token_id": None, "pad_token_id": pad, "eos_token_id": stop}
    named = {"architectures": [families.ARCHITECTURES[source["model_type"]]]}
    files.write_json(folder / "config.json", source | special | named)
    vocabulary = {f"w{i}": i for i in range(pad)} | {"<pad>": pad, "<stop>": stop}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<pad>"}
    parts = {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    files.write_json(folder / "tokenizer.json", {"version": "1.0", **parts})
    settings = {"pad_token": "<pad>", "eos_token": "<stop>"}
    files.write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    )
    return shape


def _write_random(folder: pathlib.Path, shape: DecoderConfig) -> None:
    random = np.random.default_rng(0)
    tensors = {
        x.name: (random.random(x.shape, np.float32) - 0.5) / 16 + (len(x.shape) == 1)
        for x in layout.tensors(shape)
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def questions(data: str, tokenizer: str, count: int = 128) -> list[list[int]]:
    """The first of GSM8K, each in the tokenizer's chat template."""
    import transformers

    reader = transformers.AutoTokenizer.from_pretrained(files.locate(tokenizer))
    with open(data, encoding="utf-8") as file:
        rows = map(json.loads, itertools.islice(file, count))
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    return reader.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def texts(asked: Sequence[list[int]], count: int, length: int) -> list[list[int]]:
    """So many of that length, cut from the questions in a row. They begin differently."""
    return np.resize(np.concatenate(asked), (count, length)).tolist()
