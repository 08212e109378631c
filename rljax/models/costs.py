"""What a decoder costs in arithmetic, from its shape alone. A multiply and an add count as two."""

import collections

import numpy as np

from rljax.models.config import DecoderConfig


def layer_weights(c: DecoderConfig) -> int:
    """The numbers in all the layers' matrices."""
    across = 2 * (c.heads + c.kv_heads) * c.head_dim + (2 + c.gated) * c.mlp_width
    return len(c.layers) * c.width * across


def weights(c: DecoderConfig) -> int:
    """The numbers in all matrices, embeddings included."""
    return layer_weights(c) + (2 - c.tied) * c.vocab_size * c.width


def token_flops(c: DecoderConfig, positions: np.ndarray, scored: int) -> tuple[float, float]:
    """FLOPs in weights and in attention, for tokens at `positions`, so many with log-probs."""
    windows = collections.Counter(x.window or np.inf for x in c.layers)
    seen = sum(n * np.minimum(positions + 1.0, window).sum() for window, n in windows.items())
    products = len(positions) * layer_weights(c) + scored * c.vocab_size * c.width
    return 2.0 * products, 4.0 * float(seen) * c.heads * c.head_dim


def forward_flops(c: DecoderConfig, prompt: int, replies: int, new: int) -> tuple[float, float]:
    """The same for one prompt and its replies of `new` tokens."""
    positions = np.append(np.arange(prompt), np.tile(prompt + np.arange(new), replies))
    return token_flops(c, positions, replies * new)


def with_backward(products: float, attention: float, trains_all: bool) -> float:
    """Forward and backward, not counting what is computed twice to save memory."""
    return (3 if trains_all else 2) * products + 3 * attention


def update_flops(c: DecoderConfig, prompt: int, replies: int, new: int, trains_all: bool) -> float:
    """`with_backward` for one prompt and its replies."""
    return with_backward(*forward_flops(c, prompt, replies, new), trains_all)
