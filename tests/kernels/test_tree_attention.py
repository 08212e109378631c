import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax.kernels.choice import Kernel
from rljax.kernels.tree_attention import Rule, plan, tree_attention
from tests.support import interpreting


def forest(length, seed, left):
    """Depth-first `pos` and `end` with padding at both ends, and who is whose ancestor."""
    random = np.random.default_rng(seed)
    pos, end, path = np.zeros(length, np.int32), np.zeros(length, np.int32), []
    ancestors = np.zeros((length, length), bool)
    for i in range(left, length - length // 8):
        if random.random() < 0.1:
            path = path[: random.integers(len(path) + 1)]
        path = [*path, i]
        pos[i], end[path], ancestors[i, path] = len(path) - 1, i + 1, True
    return pos, end, ancestors


CASES = [
    (1, 0, None, None, np.float32),
    (127, 0, 4, None, np.float32),
    (129, 5, None, 2.0, np.float32),
    (192, 40, 20, 5.0, np.float32),
    (129, 0, None, None, jnp.bfloat16),
]


@pytest.mark.parametrize(
    ("name", "length", "left", "window", "cap", "dtype"),
    [(name, *x) for name in ("xla", "pallas_tpu") for x in CASES]
    + [("mosaic_gpu", 200, 70, 9, 5.0, jnp.bfloat16), ("mosaic_gpu", *CASES[-1])],
)
def test_outputs_and_gradients_equal_dense_float64_attention_over_ancestors(
    name, length, left, window, cap, dtype
):
    pos, end, seen = forest(length, length, left)
    seen &= pos[:, None] - pos < (window or length)
    random = np.random.default_rng(0)
    size, depth = (64, 64) if name == "mosaic_gpu" else (32, 8)
    deviation = (8 / depth) ** 0.25
    arrays = [
        np.asarray(random.normal(0, deviation, (length, n, depth)), dtype) for n in (6, 2, 2, 6)
    ]

    def dense(q, k, v):
        scores = jnp.einsum("ihd,jhd->hij", q, k.repeat(3, 1))
        weights = jax.nn.softmax(cap * jnp.tanh(scores / cap) if cap else scores, where=seen)
        return jnp.einsum("hij,jhd->ihd", weights, v.repeat(3, 1))

    def blockwise(q, k, v):
        rule = Rule(window, cap, Kernel(name, interpret=True))
        return tree_attention(q, k, v, plan(pos, end, window, size), rule)

    @functools.partial(jax.jit, static_argnums=0)
    def run(function, q, k, v, d_out):
        out, pull = jax.vjp(function, q, k, v)
        return out, *pull(d_out)

    with jax.enable_x64():
        expected = jax.device_get(run(dense, *(x.astype(float) for x in arrays)))
    with interpreting(name):
        found = jax.device_get(run(blockwise, *arrays))
    for x, y in zip(found, expected, strict=True):
        tolerance = (1e-5 if dtype == np.float32 else 2**-6) * max(abs(y).max(), 1)
        np.testing.assert_allclose(x.astype(float), y, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["xla", "pallas_tpu"])
@pytest.mark.parametrize("filled", [0, 16])
def test_a_block_that_the_mask_empties_is_never_read(name, filled):
    # Two sequences of a block each, or none, and a block of padding. NaN times 0 would show.
    pos, end = np.arange(24) % 8, np.where(np.arange(24) < filled, np.arange(24) // 8 * 8 + 8, 0)
    x = np.where(np.arange(24) // 8 == 1, 1.0, np.nan).astype("f")[:, None, None].repeat(4, 2)
    rule = Rule(kernel=Kernel(name, interpret=True))
    with interpreting(name):
        out = np.asarray(tree_attention(x, x, x, plan(pos, end, None, 8), rule))
    assert (out[8:16] == (filled > 0)).all() and (out[16:] == 0).all()


def test_blocks_that_the_mask_empties_are_not_visited():
    # A prompt of one block with seven replies of one block each.
    pos = np.concatenate([np.arange(8)] + [8 + np.arange(8)] * 7)
    end = np.concatenate([np.full(8, 64), np.repeat(np.arange(16, 65, 8), 8)])
    assert plan(pos, end, None, 8).used == 1 + 7 * 2
    chain = np.arange(64), np.full(64, 64)
    assert plan(*chain, None, 8).used == 36
    assert plan(*chain, 4, 8).used == 8 + 7
