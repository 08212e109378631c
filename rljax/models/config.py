"""The decoder's shape. Everything in which model families differ is a field here."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary positions: dimensions i and i + d/2 of a head turn by `position * frequencies[i]`.

    Attributes:
      frequencies: d/2 angles per position, with any long-context scaling already applied.
      scale: Multiplies the cosines and sines (YaRN's attention factor).
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """What may differ from layer to layer.

    Attributes:
      rope: None for a model with learned positions.
      window: A token sees only itself and the `window - 1` before it. None sees everything.
    """

    rope: Rope | None
    window: int | None = None


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """A decoder-only transformer.

    Attributes:
      vocab_size: Rows of the embedding, which may be more than the tokenizer has ids.
      max_positions: The longest sequence that the model is meant for.
      query_scale: Multiplies attention scores; usually `head_dim ** -0.5`.
      norm: "rms" scales by w, "rms_offset" by 1 + w (Gemma); "layer" centres and has a bias.
      gated: The feed-forward block is down(act(gate(x)) * up(x)), not down(act(up(x))).
      qk_norm: Queries and keys are normalised per head before the rotation.
      post_norms: Each block's output is normalised before it joins the residual stream.
      embed_scale: Multiplies the token embeddings.
      learned_positions: A position embedding is added to the token embedding.
      tied: The embedding is also the output projection.
      attention_cap: Attention scores become cap * tanh(score / cap).
      logit_cap: The same for the output logits.
      init_std: Standard deviation of randomly initialised weights.
    """

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    query_scale: float
    norm: Literal["rms", "rms_offset", "layer"] = "rms"
    norm_eps: float = 1e-6
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    post_norms: bool = False
    embed_scale: float = 1.0
    learned_positions: bool = False
    tied: bool = True
    attention_cap: float | None = None
    logit_cap: float | None = None
    init_std: float = 0.02
