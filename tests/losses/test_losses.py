import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax import losses

MASK = np.array([[1, 1, 1], [1, 0, 0]], bool)
OBJECTIVES = [losses.clipped_surrogate, losses.gspo, losses.rloo, losses.cispo]
ESTIMATORS = [losses.k1, losses.k2, losses.k3]


def value_and_grad(function, logprobs, anchor):
    def total(x):
        if function in ESTIMATORS:
            return function(x, anchor, MASK).sum()
        return function(x, anchor, jnp.array([-1.0, 1.0]), MASK).losses.sum()

    return jax.value_and_grad(total)(logprobs)


@pytest.mark.parametrize("function", OBJECTIVES + ESTIMATORS)
@pytest.mark.parametrize("gap", [-200.0, 200.0])
def test_huge_log_ratios_keep_gradients_finite(function, gap):
    value, grad = value_and_grad(function, jnp.full((2, 3), -201.0), jnp.full((2, 3), -201.0 - gap))
    assert np.isfinite(value) and np.isfinite(grad).all()


@pytest.mark.parametrize("function", OBJECTIVES + ESTIMATORS)
def test_nan_outside_the_mask_changes_nothing(function):
    logprobs, anchor = -np.random.default_rng(0).random((2, 2, 3), np.float32)
    clean = value_and_grad(function, logprobs, anchor)
    dirty = value_and_grad(function, *(np.where(MASK, x, np.nan) for x in (logprobs, anchor)))
    assert clean[0] == dirty[0] and (clean[1] == dirty[1]).all()
    assert not dirty[1][~MASK].any()


def test_the_clip_stops_only_moves_that_went_too_far_the_way_they_were_pushed():
    ratios = jnp.array([[1.3, 1.1, 0.7], [1.3, 0.9, 0.7]])

    def total(x):
        found = losses.clipped_surrogate(x, 0 * x, jnp.array([2.0, -2.0]), np.ones((2, 3), bool))
        return found.losses.sum(), found

    grad, found = jax.grad(total, has_aux=True)(jnp.log(ratios))
    np.testing.assert_allclose(found.losses, [[-2.4, -2.2, -1.4], [2.6, 1.8, 1.6]], rtol=1e-6)
    np.testing.assert_allclose(grad, [[0, -2.2, -1.4], [2.6, 1.8, 0]], rtol=1e-6)
    assert found.clipped.tolist() == [[True, False, False], [False, False, True]]


def test_kl_estimators_have_their_known_means_and_gradients():
    logits, reference = jnp.array([0.3, -1.0, 0.8]), jax.nn.log_softmax(jnp.array([1.0, 0.2, -0.5]))

    def kl(a, b):
        return (jnp.exp(a) * (a - b)).sum()

    def expected(estimator):
        def mean(x):
            logprobs = jax.nn.log_softmax(x)
            values = estimator(logprobs[None], reference[None], np.ones((1, 3), bool))
            return (jax.lax.stop_gradient(jnp.exp(logprobs)) * values).sum()

        return jax.value_and_grad(mean)(logits)

    forward, forward_grad = jax.value_and_grad(lambda x: kl(jax.nn.log_softmax(x), reference))(
        logits
    )
    reverse_grad = jax.grad(lambda x: kl(reference, jax.nn.log_softmax(x)))(logits)
    (k1, g1), (_, g2), (k3, g3) = map(expected, ESTIMATORS)
    np.testing.assert_allclose([k1, k3], [forward, forward], atol=1e-6)
    np.testing.assert_allclose([g1, g2, g3], [0 * g1, forward_grad, reverse_grad], atol=1e-6)


def test_reductions_count_only_what_the_mask_leaves():
    mask = np.vstack([MASK, np.zeros(3, bool)])
    np.testing.assert_allclose(losses.token_mean(mask), mask / 4)
    np.testing.assert_allclose(losses.sequence_sum(mask), mask / 2)
    np.testing.assert_allclose(losses.sequence_mean(mask), mask / np.array([[6], [2], [1]]))
    for reduction in (losses.token_mean, losses.sequence_sum, losses.sequence_mean):
        assert not np.asarray(reduction(np.zeros((2, 3), bool))).any()
