"""The shipped recipes' losses and gradients beside TRL's trainer, on one batch."""

import jax
import numpy as np
import pytest

from rljax import models
from rljax.api.assembly import assemble
from rljax.batch import Batch
from tests import support, tiny

pytestmark = pytest.mark.oracle

SETTINGS = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.2},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_loss_and_gradients_equal_trls(name, tmp_path):
    import datasets
    import torch
    import trl

    folder, random = tiny.write_model(tmp_path / "model"), np.random.default_rng(0)
    options = {"rollout__temperature": 0.8, "method__kl_weight": 0.04}
    plan = assemble(support.config(name, folder, **options))
    variables = {"params": models.load_params(plan.info)}
    prompts = random.integers(11, 100, (2, 5)).repeat(4, 0)
    replies = [random.integers(11, 100, n).tolist() for n in (6, 1, 3, 5, 2, 6, 4, 1)]
    batch = Batch.from_replies(prompts.tolist(), replies, np.arange(8) // 4, 11)
    now = np.asarray(support.plain_outputs(plan.model, variables, batch.tokens, 0.8)[0])
    old, reference = now + random.normal(0, 0.3, (2, 8, 11)).astype(np.float32)
    gains = random.normal(size=8).astype(np.float32)
    batch = batch.with_columns(advantages=gains, old_logprobs=old, reference_logprobs=reference)
    terms = plan.recipe.phases[0].terms
    grads, metrics = jax.jit(lambda x, b: plan.learners[0].gradients(terms, x, {}, b))(
        variables, batch
    )

    settings = trl.GRPOConfig(
        str(tmp_path / "trl"),
        **SETTINGS[name],
        beta=0.04,
        use_bias_correction_kl=False,
        temperature=0.8,
        max_completion_length=6,
        num_generations=4,
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    data = datasets.Dataset.from_list([{"prompt": "x"}] * 8)
    trainer = trl.GRPOTrainer(folder, support.digits, settings, data)
    # TRL would normalise over the spare rows too.
    trainer.model.resize_token_embeddings(len(tiny.TOKENS))
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": np.ones_like(prompts),
        "completion_ids": batch.tokens[:, 5:].astype(np.int64),
        "completion_mask": batch.mask[:, 5:].astype(np.int64),
        "advantages": gains,
        "num_items_in_batch": batch.mask.sum(),
        "old_per_token_logps": old[:, 5:],
        "ref_per_token_logps": reference[:, 5:],
    }
    loss = trainer.compute_loss(trainer.model, {k: torch.tensor(v) for k, v in inputs.items()})
    loss.backward()

    theirs, ours = trainer.model.model, grads["params"]
    assert metrics["clipped"] > 0.1
    support.assert_close(metrics["loss"], loss.item())
    support.assert_close(
        ours["embedding"][: len(tiny.TOKENS)], theirs.embed_tokens.weight.grad.numpy()
    )
    expected = theirs.layers[0].self_attn.k_proj.weight.grad.numpy().T
    support.assert_close(ours["layer_0"]["k"]["kernel"], expected)
