import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax import models
from rljax.batch import Batch
from rljax.errors import InputError
from rljax.rollouts.generation import Generator
from rljax.sampling import Sampler, Sampling, steps
from tests import support, tiny

STOPS = (2, 4, 50)


def build(family="gemma2", mesh=(1, 1, 1), dtype=jnp.float32, **changes):
    """Small pages and few slots, so that every boundary is crossed."""
    model, variables = support.model(family, mesh, dtype)
    sizes = {"slots": 4, "group": 2, "pages": 60, "page_size": 4, "pieces": 3, "stop_ids": STOPS}
    return Sampler(model, max_length=48, **sizes | changes), support.placed(variables, model)


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def prompts(seed=0):
    """Three branches each of prompts that are unrelated, overlapping and prefixes of others."""
    text = np.random.default_rng(seed).integers(11, 100, 60).tolist()
    found = [text[:9], text[:8], text[30:31], text[:6] + text[40:53], text[20:24]]
    return [path for path in found for _ in range(3)]


def assert_true_to_the_model(family, paths, samples, temperature=1.0, tolerance=2e-4):
    model, variables = support.model(family)
    batch = Batch.from_replies(paths, [x.tokens for x in samples], range(len(paths)), 48)
    outputs = support.plain_outputs(model, variables, batch.tokens, temperature)
    found = [
        np.concatenate([getattr(x, name) for x in samples]) for name in ("logprobs", "entropies")
    ]
    support.assert_close(found, [np.asarray(x)[batch.mask] for x in outputs], tolerance)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in ("gemma3", "gpt2")))
        for x in tiny.FAMILIES
    ],
)
def test_logprobs_and_entropies_equal_a_plain_forward_pass(family):
    sampler, variables = build(family)
    samples = sampler.start(variables).generate(prompts(), keys(15), 20, Sampling(0.7))
    assert_true_to_the_model(family, prompts(), samples, 0.7)
    assert len({tuple(x.tokens) for x in samples}) == 15


@pytest.mark.parametrize("family", ["gpt2", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_transposed_kernels_give_the_same_logprobs(family, monkeypatch):
    monkeypatch.setattr(steps, "_WORTH_TRANSPOSING", range(10**6))
    sampler, variables = build(family)
    session = sampler.start(variables)
    assert "kernel" not in session._variables["params"]["layer_0"]["up"]
    assert "kernel" in steps.for_slots(sampler.model, variables, 17)["params"]["layer_0"]["up"]
    assert_true_to_the_model(family, prompts(), session.generate(prompts(), keys(15), 8))


def test_bfloat16_stays_close_to_float32():
    sampler, variables = build("llama", dtype=jnp.bfloat16)
    samples = sampler.start(variables).generate(prompts(), keys(15), 8)
    assert_true_to_the_model("llama", prompts(), samples, tolerance=0.05)


@pytest.mark.parametrize(
    "changes",
    [
        {"pages": 15},
        pytest.param({"slots": 16, "group": 3}, marks=pytest.mark.slow),
        {"mesh": (2, 2, 2)},
        pytest.param({"mesh": (1, 2, 4)}, marks=pytest.mark.slow),
    ],
)
def test_a_sample_does_not_depend_on_its_neighbours_the_cache_or_the_mesh(changes):
    sampler, variables = build()
    alone = [
        sampler.start(variables).generate([path], key[None], 20)[0].tokens
        for path, key in zip(prompts(), keys(15), strict=True)
    ]
    sampler, variables = build(**changes)
    assert [x.tokens for x in sampler.start(variables).generate(prompts(), keys(15), 20)] == alone


@pytest.mark.parametrize("pages", [15, 60])
def test_any_node_can_be_continued_while_pages_are_evicted_and_reused(pages):
    sampler, variables = build(pages=pages)
    session, nodes, random = sampler.start(variables), prompts()[::3], np.random.default_rng(0)
    for i in range(25):
        chosen = [nodes[n] for n in random.integers(len(nodes), size=6)]
        cut = [path[: random.integers(1, 2 * len(path))][:38] for path in chosen]
        paths = [path + random.integers(11, 14, random.integers(3)).tolist() for path in cut]
        samples = session.generate(paths, keys(6, i), int(random.integers(1, 9)))
        assert_true_to_the_model("gemma2", paths, samples)
        nodes += [path + x.tokens for path, x in zip(paths, samples, strict=True)]
    assert session._shards[0].pool.take(pages - 1) is not None, "a page leaked"


def test_each_token_of_a_tree_is_prefilled_at_most_once(monkeypatch):
    computed, prefill = [], steps.prefill

    def counting(model, variables, store, pieces):
        computed.append((pieces.stop - pieces.first).sum())
        return prefill(model, variables, store, pieces)

    monkeypatch.setattr(steps, "prefill", counting)
    sampler, variables = build()
    session, prompt = sampler.start(variables), list(range(20, 30))
    paths = [prompt + x.tokens for x in session.generate([prompt] * 6, keys(6), 7)]
    assert sum(computed) == 10
    session.generate(paths, keys(6, 1), 5)
    assert sum(computed) == 10
    session.generate([paths[0] + [11, 12, 13]] * 2, keys(2), 5)
    assert sum(computed) <= 13


def test_any_stop_id_finishes_a_reply_even_in_the_last_slot():
    sampler, variables = build()
    samples = sampler.start(variables).generate(prompts() * 3, keys(45), 24)
    assert {x.tokens[-1] for x in samples if x.finished} == set(STOPS)
    for x in samples:
        assert not set(x.tokens[:-1]) & set(STOPS)
        assert x.finished == (x.tokens[-1] in STOPS) and (x.finished or len(x.tokens) == 24)
    i, whole = next((i, x) for i, x in enumerate(samples) if x.finished and len(x.tokens) > 1)
    for spare, finished in ((0, True), (-1, False)):
        limit = len(whole.tokens) + spare
        [again] = sampler.start(variables).generate([prompts()[i % 15]], keys(45)[i : i + 1], limit)
        assert (again.tokens, again.finished) == (whole.tokens[:limit], finished)


def test_decoding_ends_as_soon_as_every_branch_has_stopped(monkeypatch):
    drawn, decode = [], steps.decode
    monkeypatch.setattr(steps, "decode", lambda *x: drawn.append(decode(*x)) or drawn[-1])
    sampler, variables = build(stop_ids=tuple(range(107)))
    sampler.start(variables).generate(prompts()[:4], keys(4), 20)
    [(_, _, out)] = drawn
    assert out.entropies[0].all() and not out.entropies[1:].any()


@pytest.mark.parametrize("end", [3, 17, 20])
def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it(end, tiny_model):
    tokenizer, (sampler, variables) = models.load_info(tiny_model).tokenizer, build(stop_ids=())
    [whole] = sampler.start(variables).generate([[20]], keys(1), 20)
    strings = ["never", tokenizer.render(whole.tokens[end - 3 : end])]
    generator = Generator(sampler, tokenizer, Sampling(), 1, 20, strings)
    session = sampler.start(variables)
    [cut] = session.generate([[20]], keys(1), 20, has_stop=generator.has_stop)
    assert (cut.tokens, cut.finished, len(cut.logprobs)) == (whole.tokens[:end], True, end)
    path = [20, *cut.tokens]
    assert_true_to_the_model("gemma2", [path], session.generate([path], keys(1), 5))


def test_a_spare_embedding_row_is_never_sampled():
    sampler, _ = build("llama")
    model, variables = support.model("llama")
    variables["params"]["embedding"][-2:] = np.outer([100, -100], np.ones(32))
    samples = sampler.start(support.placed(variables, model)).generate(prompts(), keys(15), 20)
    assert max(max(x.tokens) for x in samples) < model.vocab_size
    assert_true_to_the_model("llama", prompts(), samples)


def test_an_exact_fit_works_and_one_token_more_is_refused():
    sampler, variables = build(pages=15, stop_ids=())
    session, path = sampler.start(variables), list(range(11, 52))
    samples = session.generate([path] * 2, keys(2), 7)
    assert [len(x.tokens) for x in samples] == [7, 7]
    assert_true_to_the_model("gemma2", [path] * 2, samples)
    with pytest.raises(InputError, match=r"41 tokens; with 8 new ones it exceeds the sampler's 48"):
        session.generate([path], keys(1), 8)
    for bad in ([], [tiny.ROWS]):
        with pytest.raises(InputError, match="one or more ids"):
            session.generate([bad], keys(1), 1)


def test_broken_weights_are_an_error_and_not_a_stream_of_token_zero():
    sampler, variables = build()
    broken = jax.tree.map(lambda x: x * np.nan, variables)
    with pytest.raises(InputError, match="not finite"):
        sampler.start(broken).generate([[20]], keys(1), 2)


def test_frozen_weights_in_the_decode_layout_are_not_copied():
    sampler, variables = build(dtype=jnp.bfloat16)
    frozen = steps.for_decoding(sampler.model, variables)
    again = steps.for_decoding(sampler.model, frozen)
    first, second = (x["params"]["embedding"] for x in (frozen, again))
    assert first.dtype == jnp.bfloat16
    assert first.unsafe_buffer_pointer() == second.unsafe_buffer_pointer()
