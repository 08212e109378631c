import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax.kernels.tree_attention import plan, tree_attention
from tests.support import assert_close


def forest(length, seed):
    """Depth-first `pos` and `end` with padding at the end, and who is whose ancestor."""
    random = np.random.default_rng(seed)
    pos, end, path = np.zeros(length, np.int32), np.zeros(length, np.int32), []
    ancestors = np.zeros((length, length), bool)
    for i in range(length - length // 8):
        if random.random() < 0.1:
            path = path[: random.integers(len(path) + 1)]
        path = [*path, i]
        pos[i], end[path], ancestors[i, path] = len(path) - 1, i + 1, True
    return pos, end, ancestors


@pytest.mark.parametrize(
    ("length", "window", "cap"), [(1, None, None), (127, 4, None), (129, None, 2.0), (192, 20, 5.0)]
)
def test_outputs_and_gradients_equal_dense_attention_over_ancestors(length, window, cap):
    pos, end, seen = forest(length, length)
    seen &= pos[:, None] - pos < (window or length)
    random = np.random.default_rng(0)
    q, k, v, d_out = (random.normal(size=(length, n, 8)).astype(np.float32) for n in (6, 2, 2, 6))

    def dense(q, k, v):
        scores = jnp.einsum("ihd,jhd->hij", q, k.repeat(3, 1))
        weights = jax.nn.softmax(cap * jnp.tanh(scores / cap) if cap else scores, where=seen)
        return jnp.einsum("hij,jhd->ihd", weights, v.repeat(3, 1))

    def blockwise(q, k, v):
        return tree_attention(q, k, v, plan(pos, end, window, 16), window, cap)

    def run(function):
        out, pull = jax.vjp(function, q, k, v)
        return out, pull(d_out)

    assert_close(jax.jit(run, static_argnums=0)(blockwise), jax.jit(lambda: run(dense))(), 5e-5)


def test_blocks_that_the_mask_empties_are_not_visited():
    # A prompt of one block with seven replies of one block each.
    pos = np.concatenate([np.arange(8)] + [8 + np.arange(8)] * 7)
    end = np.concatenate([np.full(8, 64), np.repeat(np.arange(16, 65, 8), 8)])
    assert plan(pos, end, None, 8).used == 1 + 7 * 2
    chain = np.arange(64), np.full(64, 64)
    assert plan(*chain, None, 8).used == 36
    assert plan(*chain, 4, 8).used == 8 + 7
