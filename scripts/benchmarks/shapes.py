"""The shapes of some published models, for plans and benchmarks that need no weights."""

import json
import pathlib
from typing import Any

# Type, layers, width, feed-forward width, heads, vocabulary, tied, key heads, head size.
_SHAPES = {
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 151_936, True, 8, 128),
    "Qwen3-8B": ("qwen3", 36, 4096, 12_288, 32, 151_936, False, 8, 128),
    "Llama-3.1-8B": ("llama", 32, 4096, 14_336, 32, 128_256, False, 8, 128),
    "Llama-3.2-1B": ("llama", 16, 2048, 8192, 32, 128_256, True, 8, 64),
    "small": ("llama", 2, 128, 384, 2, 49_152, True, 1, 64),
}
NAMES = tuple(_SHAPES)
# Each shipped config for a TPU, with its model and topology.
SHIPPED = {
    "qwen3_small_v5e": ("Qwen3-0.6B", "v5e:2x4"),
    "qwen3_lora_v5e": ("Qwen3-8B", "v5e:2x4"),
    "llama_v6e": ("Llama-3.1-8B", "v6e:8x8"),
}


def hf_config(name: str, layers: int = 0) -> dict[str, Any]:
    """A config.json of that shape, perhaps with fewer layers."""
    kind, depth, width, mlp_width, heads, vocab, tied, kv_heads, head_dim = _SHAPES[name]
    return {
        "model_type": kind,
        "num_hidden_layers": layers or depth,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 32_768,
    }


def write(name: str, folder: pathlib.Path, layers: int = 0) -> str:
    """Writes a model folder that has only its config.json."""
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(hf_config(name, layers)))
    return str(folder / name)
