import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax.kernels import token_logprobs
from tests.support import assert_close


def dense(hidden, unembedding, targets, temperature=1.0, soft_cap=None, valid_vocab=None):
    logits = hidden @ unembedding[:valid_vocab].T
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    table = jax.nn.log_softmax(logits / temperature)
    return table[jnp.arange(len(targets)), targets], -(jnp.exp(table) * table).sum(1)


def inputs(tokens, words, legal):
    random = np.random.default_rng(tokens)
    hidden, unembedding = (random.normal(size=(n, 8)).astype(np.float32) for n in (tokens, words))
    return hidden, unembedding, random.integers(0, legal, tokens)


@pytest.mark.parametrize(
    ("tokens", "words", "options"),
    [
        (1, 1, {}),
        (7, 33, {"temperature": 0.7, "soft_cap": 3.0, "valid_vocab": 30}),
        (300, 2500, {}),
        (259, 2500, {"temperature": 2.0, "valid_vocab": 900}),
    ],
)
def test_values_and_gradients_equal_dense_float64(tokens, words, options):
    hidden, unembedding, targets = inputs(tokens, words, options.get("valid_vocab", words))
    cotangents = np.random.default_rng(1).normal(size=(2, tokens))

    def run(function, dtype):
        def both(h, w):
            values, pull = jax.vjp(lambda h, w: function(h, w, targets, **options), h, w)
            return values, pull(tuple(cotangents.astype(dtype)))

        return jax.jit(both)(hidden.astype(dtype), unembedding.astype(dtype))

    with jax.enable_x64():
        expected = jax.device_get(run(dense, np.float64))
    assert_close(run(token_logprobs, np.float32), expected, 5e-5)


def test_large_logits_keep_the_entropy_exact():
    hidden, unembedding = jnp.ones((2, 1)), jnp.full((50, 1), 3000.0)
    _, entropy = token_logprobs(hidden, unembedding, jnp.array([0, 1]))
    np.testing.assert_allclose(entropy, np.log(50), atol=5e-4)


def test_bfloat16_inputs_give_float32_results():
    hidden, unembedding, targets = inputs(9, 40, 40)
    rounded = [jnp.asarray(x, jnp.bfloat16) for x in (hidden, unembedding)]
    found = token_logprobs(*rounded, targets)
    assert found[0].dtype == found[1].dtype == jnp.float32
    assert_close(found, dense(*(x.astype(jnp.float32) for x in rounded), targets))


def test_a_target_outside_the_vocabulary_has_no_probability():
    hidden, unembedding, _ = inputs(3, 10, 10)
    logprobs, _ = token_logprobs(hidden, unembedding, np.array([-1, 8, 7]), valid_vocab=8)
    assert np.isneginf(logprobs).tolist() == [True, True, False]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"valid_vocab": 11}, {"valid_vocab": 0}])
def test_impossible_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        token_logprobs(*inputs(3, 10, 10), **options)


@pytest.mark.parametrize("tokens", [128, 4096])
def test_compiled_memory_is_a_fraction_of_one_array_of_logits(tokens):
    words = 151_936
    shapes = [jax.ShapeDtypeStruct((n, 8), np.float32) for n in (tokens, words)]
    step = jax.jit(jax.grad(lambda *x: sum(token_logprobs(*x)).sum(), (0, 1)))
    compiled = step.lower(*shapes, jax.ShapeDtypeStruct((tokens,), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * words * 4 / 10
