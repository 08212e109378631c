import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from rljax import losses, models, sharding
from rljax.errors import InputError
from rljax.losses.policy import Surrogate
from rljax.models import decoder
from rljax.models.decoder import Decoder, param_shapes
from rljax.training import optimizer, terms
from rljax.training.forward import Outputs
from rljax.training.learner import Learner, plan_learner
from tests import support, tiny
from tests.support import assert_close, assert_equal

TEMPERATURE = 0.7
# Every reduction at once, and a term on the entropy, so that one compilation checks them all.
TERMS = (
    terms.policy_gradient(losses.clipped_surrogate, losses.token_mean, 0.2, 0.2),
    terms.policy_gradient(losses.gspo, losses.sequence_mean, 0.2, 0.2),
    terms.policy_gradient(losses.rloo, losses.sequence_sum, 0.2, 0.2),
    terms.kl_penalty(0.1, losses.sequence_mean),
    terms.Term(lambda outputs, batch: terms.Values(outputs.entropy, {}), losses.token_mean),
)
DUAL_CLIP = functools.partial(losses.dual_clip, limit=3.0)
ADAMW = optax.adamw(1e-2, weight_decay=0.1)


def batch_for(family, seed):
    model, variables = support.model(family)
    batch = support.random_trees(seed).replace(valid=np.arange(12) != 3)
    logprobs = np.asarray(support.plain_outputs(model, variables, batch.tokens, TEMPERATURE)[0])
    old, reference = logprobs + np.random.default_rng(seed).normal(0, 0.1, (2, 12, 24)).astype("f")
    return batch.with_columns(old_logprobs=old, reference_logprobs=reference)


@functools.partial(jax.jit, static_argnums=0)
def plain(model, trained, frozen, batch):
    def loss(x):
        outputs = Outputs(*support.plain_outputs(model, frozen | x, batch.tokens, TEMPERATURE))
        return sum((t.values(outputs, batch).losses * t.weights(batch.mask)).sum() for t in TERMS)

    return jax.value_and_grad(loss)(trained)


@functools.partial(jax.jit, static_argnums=0)
def packed(learner, trained, frozen, batch):
    grads, metrics = learner.gradients(TERMS, trained, frozen, batch)
    return metrics["loss"], grads


@pytest.mark.parametrize(
    ("family", "mesh", "row_length", "remat"),
    [
        ("gemma2", (1, 1, 1), 24, False),
        pytest.param("gemma2", (1, 1, 1), 72, True, marks=pytest.mark.slow),
        pytest.param("gemma2", (1, 1, 1), 256, False, marks=pytest.mark.slow),
        pytest.param("gemma2", (8, 1, 1), 24, False, marks=pytest.mark.slow),
        ("gemma2", (2, 2, 2), 24, True),
        pytest.param("gemma2", (1, 2, 4), 40, False, marks=pytest.mark.slow),
        pytest.param("llama", (1, 8, 1), 32, False, marks=pytest.mark.slow),
        pytest.param("gpt2", (2, 1, 4), 32, False, marks=pytest.mark.slow),
        ("mistral", (1, 1, 1), 50, False),
    ],
)
def test_packed_trees_give_the_loss_and_gradients_of_padded_sequences(
    family, mesh, row_length, remat
):
    model, variables = support.model(family, mesh)
    model = dataclasses.replace(model, decoder=model.decoder.clone(remat=remat))
    learner = Learner(model, row_length, TEMPERATURE)
    for seed in range(4):
        batch = batch_for(family, seed)
        found = packed(learner, support.placed(variables, model), {}, batch)
        assert_close(found, plain(support.model(family)[0], variables, {}, batch), 2e-4)


def test_row_order_and_the_padding_id_change_nothing():
    model, variables = support.model("gemma2")
    learner, batch = Learner(model, 24, TEMPERATURE), batch_for("gemma2", 0)
    variables = support.placed(variables, model)
    expected = packed(learner, variables, {}, batch)
    repadded = batch.replace(tokens=np.where(batch.authors > 0, batch.tokens, batch.tokens[0, 0]))
    assert_equal(packed(learner, variables, {}, repadded), expected)
    order = np.random.default_rng(0).permutation(12)
    assert_close(packed(learner, variables, {}, jax.tree.map(lambda x: x[order], batch)), expected)


def test_adapter_gradients_equal_those_through_merged_weights():
    model, variables = support.model()
    lora = models.init_lora(variables["params"], 2, ["q", "down"], 0)
    lora = jax.tree.map(lambda x: x + np.float32(0.03), lora)
    adapted = dataclasses.replace(model, decoder=model.decoder.clone(lora_scale=3.0))
    batch = batch_for("llama", 0)
    loss, grads = packed(Learner(adapted, 48, TEMPERATURE), {"lora": lora}, variables, batch)
    merged = {"params": models.merge_lora(variables["params"], lora, 3.0)}
    expected_loss, whole = plain(model, merged, {}, batch)
    adapter, d_kernel = lora["layer_0"]["q"], whole["params"]["layer_0"]["q"]["kernel"]
    expected = {"a": 3 * d_kernel @ adapter["b"].T, "b": 3 * adapter["a"].T @ d_kernel}
    assert_close((loss, grads["lora"]["layer_0"]["q"]), (expected_loss, expected), 2e-4)


@pytest.mark.parametrize("fault", ["empty", "non_finite"])
def test_an_update_without_tokens_or_with_nan_changes_neither_weights_nor_moments(fault):
    model, variables = support.model()
    learner, batch = Learner(model, 48, TEMPERATURE), batch_for("llama", 0)
    start = support.placed((variables, ADAMW.init(variables)), model)
    *state, metrics = learner.update(TERMS, ADAMW, *start, {}, batch)
    assert jax.tree.leaves(start)[0].is_deleted() and not metrics[fault]
    before = jax.tree.map(np.array, state)
    assert (before[0]["params"]["embedding"] != variables["params"]["embedding"]).any()
    if fault == "empty":
        batch = batch.replace(valid=batch.valid & False)
    else:
        batch = batch.with_columns(advantages=batch.columns["advantages"] * np.nan)
    *state, metrics = learner.update(TERMS, ADAMW, *state, {}, batch)
    assert metrics[fault]
    assert_equal(state, before)
    assert fault == "non_finite" or np.isfinite(jax.tree.leaves(metrics)).all()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chosen", "skips"),
    [
        ((*TERMS[:3], terms.policy_gradient(DUAL_CLIP, losses.token_mean, 0.2, 0.2)), True),
        (TERMS[:4], False),
        (
            (terms.policy_gradient(lambda x, *_: Surrogate(x**2, x > 0), losses.token_mean, 0, 0),),
            False,
        ),
    ],
)
def test_replies_of_no_advantage_are_computed_only_if_a_term_needs_them(chosen, skips):
    model, variables = support.model("mistral")
    batch, idle = batch_for("mistral", 0), np.arange(12) % 3 == 0
    batch = batch.with_columns(advantages=batch.columns["advantages"] * ~idle)
    # Only the idle replies have this token, which spoils whatever reads it.
    batch = batch.replace(tokens=np.where(batch.mask & idle[:, None], 100, batch.tokens))

    def loss(x):
        outputs = Outputs(*support.plain_outputs(model, x, batch.tokens, TEMPERATURE))
        return sum((t.values(outputs, batch).losses * t.weights(batch.mask)).sum() for t in chosen)

    expected = jax.jit(jax.value_and_grad(loss))(variables)
    run = jax.jit(lambda x: Learner(model, 48, TEMPERATURE).gradients(chosen, x, {}, batch))
    grads, metrics = run(variables)
    assert_close((metrics["loss"], grads), expected, 2e-4)
    variables["params"]["embedding"][100] = np.nan
    assert np.isfinite(run(variables)[1]["loss"]) == skips


@pytest.mark.heavy
def test_rematerialising_saves_most_of_the_memory(tmp_path):
    info = models.load_info(tiny.write_model(tmp_path, "gpt2", layers=6))
    shapes, batch = {"params": param_shapes(info.config)}, support.random_trees(0)

    def temporary(remat):
        model = models.Model(Decoder(info.config, remat=remat), sharding.make_mesh(1), 100)
        step = jax.jit(lambda x: Learner(model, 2048).gradients(TERMS[:1], x, {}, batch))
        return step.lower(shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary(True) < 0.6 * temporary(False)


@pytest.mark.heavy
def test_an_update_holds_one_copy_of_the_gradient_and_none_of_the_moments(tmp_path):
    info = models.load_info(tiny.write_model(tmp_path, "llama", layers=4))
    # Weights so large that the activations hardly count.
    config = dataclasses.replace(info.config, width=1024, mlp_width=1024)
    model = models.Model(Decoder(config), sharding.make_mesh(1), 100)
    options = {"b1": 0.9, "b2": 0.99, "weight_decay": 0.1, "max_grad_norm": 1.0}
    adamw = optimizer.adamw(9, learning_rate=1, schedule="linear", warmup_updates=0, **options)
    shapes = {"params": param_shapes(config)}
    given = (shapes, jax.eval_shape(adamw.init, shapes), {}, support.random_trees(0))
    step = Learner.update.lower(Learner(model, 24), TERMS[:1], adamw, *given).compile()
    weights = 4 * sum(x.size for x in jax.tree.leaves(shapes))
    assert weights < step.memory_analysis().temp_size_in_bytes < 1.6 * weights


def test_a_row_that_cannot_hold_its_tree_holds_whole_replies():
    model = dataclasses.replace(support.model()[0], memory=22_000_000)
    free, whole = (plan_learner(model, 1.0, 1104, 8104, 1, 0, False, x) for x in (1, 1000))
    assert 2104 < free.row_length < 3104 and whole.row_length == 2104


def test_rows_hold_a_whole_tree_until_memory_runs_out():
    model = support.model()[0]
    small = plan_learner(model, 1.0, longest=100, tree=600, trees=4)
    assert 600 <= small.row_length < 700 and not small.model.decoder.remat
    huge = plan_learner(model, 1.0, longest=10**6, tree=10**8, trees=4)
    assert 10**6 <= huge.row_length < 10**7 and huge.model.decoder.remat


def test_sizes_on_a_device_leave_room_for_weights_and_optimiser():
    model, variables = support.model()
    count = sum(x.size for x in jax.tree.leaves(variables) if x.ndim > 1)
    model = dataclasses.replace(model, memory=18 * count)
    assert model._working_bytes(decoding=True, otherwise=0) == 7 * count
    # Over eight fsdp shards it can be trained, but decoding needs a whole copy on each.
    split = dataclasses.replace(model, mesh=sharding.make_mesh(1, 8), memory=3 * count)
    split._require_room(decoding=False)
    with pytest.raises(InputError, match="raise the tensor axis"):
        split._require_room(decoding=True)
    with pytest.raises(InputError, match=r"set lora\.rank"):
        dataclasses.replace(model, trains_all=True, memory=15 * count)._require_room(decoding=False)


@pytest.mark.parametrize(("family", "mesh"), [("gemma2", (1, 1, 1)), ("qwen3", (2, 1, 2))])
def test_the_mean_log_prob_is_over_the_real_vocabulary(family, mesh):
    (model, variables), batch = support.model(family, mesh), support.random_trees(0)
    learner, wanted = Learner(model, 72, TEMPERATURE), ("logprobs", "mean_logprobs")
    found = learner.score(support.placed(variables, model), batch, wanted).mean_logprobs
    dense = jax.jit(decoder.logits, static_argnums=0)(
        support.model(family)[0].decoder, variables, batch.tokens
    )
    table = jax.nn.log_softmax(dense[:, :-1, : model.vocab_size] / TEMPERATURE)
    assert_close(found[:, 1:], np.asarray(table).mean(-1) * batch.mask[:, 1:], 1e-4)
