import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax.kernels import paged_attention
from rljax.kernels.choice import Kernel
from rljax.kernels.paged_attention import Pages, Span, attend_pages
from rljax.kernels.pallas import paged_tpu
from rljax.kernels.softmax import Partial
from rljax.kernels.tree_attention import Rule
from tests.support import assert_close, assert_equal, interpreting

# Tokens in a page, head size, lanes, type and tolerance.
SMALL, HOPPER = (4, 6, 8, np.float32, 1e-5), (64, 64, 64, jnp.bfloat16, 2e-2)


@pytest.mark.parametrize("name", ["xla", "pallas_tpu", "mosaic_gpu"])
@pytest.mark.parametrize(("places", "window", "cap"), [(1, None, None), (3, 9, 2.0)])
def test_it_equals_dense_float64_and_reads_only_the_filled_pages_in_the_window(
    name, places, window, cap, monkeypatch
):
    monkeypatch.setattr(paged_tpu, "_MOST_ENTRIES", 24 if window else 48)
    random = np.random.default_rng(0)
    size, depth, lanes, dtype, tolerance = HOPPER if name == "mosaic_gpu" else SMALL
    start, stop = np.array([[0, 8, 0, 4], [3, 13, 37, 24]]) * size // 4
    window = window and window * size // 4
    table = random.permutation(48).reshape(4, 12)
    # In decoding, all of a reader's queries have the one position.
    positions = stop[:, None] - 1 - np.arange(places)
    q = random.normal(0, (6 / depth) ** 0.5, (2, 4, 3, depth)).astype(dtype)
    # The pool has spare lanes, as on a TPU. Every page that no query needs is poisoned.
    pools, expected = np.full((2, 2, 48, size, lanes), np.nan, dtype), []
    for b in range(4):
        at = start[b] + np.arange(12 * size)
        seen = (at <= positions[b, :, None]) & (positions[b, :, None] - at < (window or 999))
        cached = random.normal(size=(2, 2, 12 * size, lanes)).astype(dtype)
        needed = seen.any(0).reshape(12, size).any(1)
        pools[:, :, table[b, needed]] = cached.reshape(2, 2, 12, size, lanes)[:, :, needed]
        k, v = cached.astype(float)
        scores = np.einsum("kqd,knd->kqn", q[:, b].astype(float), k[..., :depth])
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
        expected.append(weights / weights.sum(-1, keepdims=True) @ v[..., :depth])
    rule, span = Rule(window, cap, Kernel(name, interpret=True)), Span(table, start, stop)
    with interpreting(name):
        found = attend_pages(Partial.empty(q.shape), q, positions, Pages(*pools), span, 2, rule)
        assert_close(found.result(), np.stack(expected, 1), tolerance)


def test_readers_sorted_by_length_get_their_own_results_whoever_their_neighbours_are():
    random, (heads, size, depth) = np.random.default_rng(0), (3, 16, 64)
    pages = Pages(*random.normal(0, 0.3, (2, heads, 40, size, depth)).astype("f"))
    # Eleven do not divide into loops of four, and one has nothing to read.
    stop, table = random.permutation(np.arange(11) * 30), random.integers(0, 40, (11, 19))
    q = random.normal(size=(heads, 11, 3, depth)).astype("f")
    assert len(stop) * heads * 4 * size * depth > 2 * paged_attention._TURN
    before = Partial.empty(q.shape).add(q[..., :5], True, q[:, :, :1].repeat(5, 2))

    def attend(stop, platform):
        span, rule = Span(table, 0 * stop, stop), Rule(100, None, Kernel("xla", platform))
        return attend_pages(before, q, stop[:, None] - 1, pages, span, 4, rule)

    found = attend(stop, "cpu")
    assert_close(found, attend(stop, "gpu"), 1e-5)
    others = attend(np.where(np.arange(11) % 2, 300 - stop, stop), "cpu")
    assert_equal(*jax.tree.map(lambda x: x[:, ::2], (found, others)))
