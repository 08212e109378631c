"""One decoder for every supported family, applied as a pure function of its variables.

Variables are `{"params": ...}` and, with adapters, `{"lora": ...}` under the same names:

    embedding [V, D], unembedding [V, D] (untied), positions [P, D] (learned), final_norm
    layer_N: q, k, v, out, gate, up, down           each kernel [in, out] and maybe bias [out];
                                                    for decoding, maybe transposed [out, in];
                                                    in "lora", a [in, rank] and b [rank, out]
             attention_norm, mlp_norm, q_norm, k_norm,
             attention_post_norm, mlp_post_norm     each scale, and bias for layer norm

The decoder does not know what a token may look at. The caller's `attend` does: the learner's
attends over packed trees, the sampler's over pages of cached keys and values.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from rljax.kernels.softmax import cap, precision, product, weights_first
from rljax.models import remat
from rljax.models.config import DecoderConfig, Rope
from rljax.sharding import DECODING, constrain

Variables = Mapping[str, Any]

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Attend(Protocol):
    """Attention for one layer, from scaled q [B, T, H, d] and k, v [B, T, K, d].

    Returns the values [B, T, H, d] and the layer's updated cache, if it keeps one.
    """

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Any, window: int | None, /
    ) -> tuple[jax.Array, Any]: ...


class Dense(nn.Module):
    """x W + b, plus `lora_scale` x A B where the "lora" collection has this layer (Hu 2021)."""

    features: int
    use_bias: bool
    init_std: float
    lora_scale: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.has_variable("params", "transposed"):
            y = weights_first(self.get_variable("params", "transposed"), x).astype(x.dtype)
        else:
            init = nn.initializers.normal(self.init_std)
            y = _matmul(x, _param(self, "kernel", init, x.shape[-1], self.features).astype(x.dtype))
        if self.has_variable("lora", "a"):
            a: jax.Array = self.get_variable("lora", "a")
            b: jax.Array = self.get_variable("lora", "b")
            y += _matmul(_matmul(x, a.astype(x.dtype)) * self.lora_scale, b.astype(x.dtype))
        if self.use_bias:
            y += _param(self, "bias", nn.initializers.zeros, self.features).astype(x.dtype)
        return y


class Norm(nn.Module):
    """RMS or layer normalisation over the last axis, computed in float32."""

    config: DecoderConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kind, size = self.config.norm, x.shape[-1]
        y = x.astype(jnp.float32)
        if kind == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.config.norm_eps)
        if kind == "rms_offset":
            y *= 1 + _param(self, "scale", nn.initializers.zeros, size).astype(jnp.float32)
        else:
            y *= _param(self, "scale", nn.initializers.ones, size)
        if kind == "layer":
            y += _param(self, "bias", nn.initializers.zeros, size)
        return y.astype(x.dtype)


class Block(nn.Module):
    """Attention and feed-forward, each added to the residual stream x [B, T, D]."""

    config: DecoderConfig
    window: int | None
    lora_scale: float
    attend: Attend
    mesh: Mesh | None

    @nn.compact
    def __call__(self, x: jax.Array, turn: jax.Array | None, cache: Any) -> tuple[jax.Array, Any]:
        c = self.config

        def dense(name: str, features: int, bias: bool, x: jax.Array, kind: str) -> jax.Array:
            y = Dense(features, bias, c.init_std, self.lora_scale, name=name)(x)
            return constrain(y, kind, self.mesh)

        def heads(name: str, count: int, x: jax.Array) -> jax.Array:
            y = dense(name, count * c.head_dim, c.qkv_bias, x, "heads")
            return einops.rearrange(y, "b t (h d) -> b t h d", h=count)

        h = Norm(c, name="attention_norm")(x)
        q, k, v = heads("q", c.heads, h), heads("k", c.kv_heads, h), heads("v", c.kv_heads, h)
        if c.qk_norm:
            q, k = Norm(c, name="q_norm")(q), Norm(c, name="k_norm")(k)
        if turn is not None:
            q, k = _rotate(q, turn), _rotate(k, turn)
        h, cache = self.attend(q * c.query_scale, k, v, cache, self.window)
        h = dense("out", c.width, c.out_bias, einops.rearrange(h, "b t h d -> b t (h d)"), "rows")
        x += Norm(c, name="attention_post_norm")(h) if c.post_norms else h

        h = Norm(c, name="mlp_norm")(x)
        up, act = dense("up", c.mlp_width, c.mlp_bias, h, "mlp"), _ACTIVATIONS[c.activation]
        h = act(dense("gate", c.mlp_width, c.mlp_bias, h, "mlp")) * up if c.gated else act(up)
        h = dense("down", c.width, c.mlp_bias, h, "rows")
        return x + (Norm(c, name="mlp_post_norm")(h) if c.post_norms else h), cache


class Decoder(nn.Module):
    """Token ids to final hidden states.

    Attributes:
      dtype: What products are computed in, whatever the weights are stored in.
      lora_scale: LoRA's alpha / rank.
      remat: Recompute each block in the backward pass instead of keeping its activations.
      mesh: Where activations are placed. None leaves that to the compiler.
      platform: What it is compiled for, where that is known.
    """

    config: DecoderConfig
    dtype: DTypeLike = jnp.float32
    lora_scale: float = 1.0
    remat: bool = False
    mesh: Mesh | None = None
    platform: str = ""

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend,
        caches: Sequence[Any] | None = None,
    ) -> tuple[jax.Array, list[Any]]:
        """Tokens and positions [B, T] to hidden states [B, T, D] and each layer's cache."""
        c = self.config
        init = nn.initializers.normal(c.init_std)
        table = _param(self, "embedding", init, c.vocab_size, c.width)
        # With whole rows. Otherwise the backward pass gathers every shard's activations.
        x = constrain(table, "embedding", self.mesh, DECODING)[tokens]
        x = constrain(x.astype(self.dtype), "rows", self.mesh) * c.embed_scale
        if not c.tied:
            _param(self, "unembedding", init, c.vocab_size, c.width)
        if c.learned_positions:
            x += _param(self, "positions", init, c.max_positions, c.width)[positions].astype(
                x.dtype
            )
        ropes = dict.fromkeys(layer.rope for layer in c.layers)
        turns = {rope: _turn(rope, positions) if rope else None for rope in ropes}
        blocks = {
            window: (c, window, self.lora_scale, attend, self.mesh)
            for window in dict.fromkeys(layer.window for layer in c.layers)
        }
        applied = {window: self._pure(Block(*x, parent=None)) for window, x in blocks.items()}
        updated = []
        for i, layer in enumerate(c.layers):
            name, inputs = f"layer_{i}", (x, turns[layer.rope], caches[i] if caches else None)
            # Outside a trace, a new jitted function would be compiled at every call.
            if self.is_initializing() or not isinstance(x, jax.core.Tracer):
                x, cache = Block(*blocks[layer.window], name=name)(*inputs)
            else:
                own = {kind: tree[name] for kind, tree in self.variables.items() if name in tree}
                x, cache = applied[layer.window](own, *inputs)
            updated.append(cache)
        return Norm(c, name="final_norm")(x), updated

    @nn.nowrap
    def _pure(self, block: Block) -> Callable[..., Any]:
        """`block.apply`, jitted so that layers which are alike are traced and lowered once."""
        apply = jax.jit(block.apply)

        def by_hand(own: Variables, x: jax.Array, turn: jax.Array | None, cache: Any) -> Any:
            if cache is not None:  # Decoding has no backward pass.
                return apply(own, x, turn, cache)
            return remat.recomputed(lambda *given: apply(*given, turn, None)[0], own, x), None

        if not self.remat:
            return apply
        return jax.jit(by_hand) if remat.is_hoisted(self.platform) else jax.checkpoint(apply)


def unembedding(variables: Variables) -> jax.Array:
    """The output projection [V, D]."""
    params = variables["params"]
    return params.get("unembedding", params["embedding"])


def init_params(config: DecoderConfig, key: jax.Array) -> dict[str, Any]:
    """Random float32 parameters."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    return dict(Decoder(config).init(key, tokens, tokens, _causal(config))["params"])


@functools.cache
def param_shapes(config: DecoderConfig) -> dict[str, Any]:
    """The shapes of `init_params`."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def logits(decoder: Decoder, variables: Variables, tokens: jax.Array) -> jax.Array:
    """The plain forward pass: right-padded tokens [B, T] to float32 logits [B, T, V]."""
    config = decoder.config
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    hidden = hidden_states(decoder, variables, tokens, positions, _causal(config))[0]
    weights = unembedding(variables).astype(hidden.dtype)
    return cap(product("btd,vd->btv", hidden, weights), config.logit_cap)


def hidden_states(
    decoder: Decoder,
    variables: Variables,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    caches: Sequence[Any] | None = None,
) -> tuple[jax.Array, list[Any]]:
    """`Decoder.__call__` as a pure function."""
    result: Any = decoder.apply(variables, tokens, positions, attend, caches)
    return result


def _param(module: nn.Module, name: str, init: Callable[..., jax.Array], *shape: int) -> jax.Array:
    # `Module.param` traces the initialiser to check shapes: seconds, over hundreds of tensors.
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, init, shape)


@jax.custom_vjp
def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x, kernel, precision=precision(x))


def _matmul_backward(saved: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, ...]:
    # JAX's own rule forms (d_y^T x)^T, which on a CPU costs two large transposes per product.
    x, kernel = saved
    d_x = jnp.einsum("bto,io->bti", d_y, kernel, precision=precision(x))
    return d_x, jnp.tensordot(x, d_y, ((0, 1), (0, 1)), precision=precision(x))


_matmul.defvjp(lambda x, kernel: (_matmul(x, kernel), (x, kernel)), _matmul_backward)


def _causal(config: DecoderConfig) -> Attend:
    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: Any, window: int | None
    ) -> tuple[jax.Array, Any]:
        k, v = (jnp.repeat(x, config.heads // config.kv_heads, axis=2) for x in (k, v))
        scores = product("bthd,bshd->bhts", q, k)
        back = np.subtract.outer(np.arange(q.shape[1]), np.arange(q.shape[1]))
        seen = (back >= 0) & (back < (window or q.shape[1]))
        weights = jax.nn.softmax(cap(scores, config.attention_cap), where=seen)
        return product("bhts,bshd->bthd", weights, v).astype(v.dtype), cache

    return attend


def _turn(rope: Rope, positions: jax.Array) -> jax.Array:
    """Cosines and sines [2, B, T, 1, d/2]."""
    angles = positions[..., None, None] * np.array(rope.frequencies, np.float32)
    # Without the barrier XLA recomputes the trigonometry inside every layer's fusions.
    return jax.lax.optimization_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * rope.scale)


def _rotate(x: jax.Array, turn: jax.Array) -> jax.Array:
    cos, sin = turn
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
