"""What a decoder costs in arithmetic, from its shape alone. A multiply and an add count as two."""

from rljax.models.config import DecoderConfig


def layer_weights(c: DecoderConfig) -> int:
    """The numbers in all the layers' matrices."""
    across = 2 * (c.heads + c.kv_heads) * c.head_dim + (2 + c.gated) * c.mlp_width
    return len(c.layers) * c.width * across


def weights(c: DecoderConfig) -> int:
    """The numbers in all matrices, embeddings included."""
    return layer_weights(c) + (2 - c.tied) * c.vocab_size * c.width


def forward_flops(c: DecoderConfig, prompt: int, replies: int, new: int) -> tuple[float, float]:
    """For one prompt and its replies of `new` tokens: FLOPs in weights, and in attention."""

    def pairs(length: int, window: int | None) -> float:
        reach = min(window or length, length)
        return reach * (reach + 1) / 2 + (length - reach) * reach

    seen = sum(
        replies * pairs(prompt + new, x.window) - (replies - 1) * pairs(prompt, x.window)
        for x in c.layers
    )
    products = (prompt + replies * new) * layer_weights(c) + replies * new * c.vocab_size * c.width
    return 2.0 * products, 4.0 * seen * c.heads * c.head_dim


def update_flops(c: DecoderConfig, prompt: int, replies: int, new: int, trains_all: bool) -> float:
    """Forward and backward, not counting what is computed twice to save memory."""
    products, attention = forward_flops(c, prompt, replies, new)
    return (3 if trains_all else 2) * products + 3 * attention
