import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from rljax.errors import InputError
from rljax.sampling.draw import Sampling, draw

jitted = jax.jit(draw, static_argnums=(3, 4))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.7, 0, 1), (1, 20, 1), (1, 0, 0.8), (2, 9, 0.6)],
)
def test_frequencies_match_the_softmax_of_the_kept_tokens(temperature, top_k, top_p):
    random, count = np.random.default_rng(0), 40_000
    logits = jnp.asarray(random.normal(size=37), jnp.bfloat16)
    full = scipy.special.softmax(np.asarray(logits, np.float64) / temperature)
    order = np.argsort(-full)[: top_k or None]
    shares = full[order] / full[order].sum()
    kept = order[np.cumsum(shares) - shares < top_p]

    uniform = random.random((count, 2), np.float32)
    drawn = jitted(jnp.tile(logits, (count, 1)), uniform, np.float32(temperature), top_k, top_p)
    counts = np.bincount(drawn.tokens, minlength=37)
    assert set(np.flatnonzero(counts)) == set(kept)
    assert scipy.stats.chisquare(counts[kept], count * full[kept] / full[kept].sum()).pvalue > 1e-3
    np.testing.assert_allclose(drawn.logprobs, np.log(full)[drawn.tokens], atol=1e-5)
    np.testing.assert_allclose(drawn.entropies, scipy.stats.entropy(full), atol=1e-5)


def test_the_ends_of_the_unit_interval_never_pick_an_impossible_token():
    logits = jnp.full((2, 100), -jnp.inf).at[:, [17, 60]].set(0.0)
    uniform = np.array([[0, 0], [1 - 2**-24] * 2], np.float32)
    drawn = jitted(logits, uniform, np.float32(1), 0, 1.0)
    assert drawn.tokens.tolist() == [17, 60] and np.isfinite(drawn.entropies).all()


def test_temperature_zero_is_greedy_with_finite_logprobs():
    drawn = jitted(jnp.log(jnp.array([[0.2, 0.5, 0.3]])), jnp.zeros((1, 2)), np.float32(0), 0, 1.0)
    assert drawn.tokens[0] == 1 and drawn.logprobs[0] == pytest.approx(np.log(0.5))


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_k": -1}, {"top_p": 0}, {"top_p": 2}]
)
def test_impossible_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Sampling(**options)
