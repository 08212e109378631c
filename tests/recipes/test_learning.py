import pytest

import rljax
from rljax.recipes import RECIPES
from tests import support


@pytest.mark.learning
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in RECIPES if name != "sft"),
        # Adapters cannot enlarge the tiny model's small logits, so the temperature does.
        ("grpo", {"lora__rank": 4, "rollout__temperature": 0.4, "method__kl_weight": 0.01}),
        ("rloo", {"method__kl_weight": 0.001, "learner__epochs": 2}),
        ("grpo", {"model__random_init": True, "model__dtype": "bfloat16"}),
    ],
)
def test_a_random_model_learns_to_write_digits(name, overrides, tiny_model, tmp_path):
    config = support.config(name, tiny_model, steps=60, checkpoint_every=0, **overrides)
    result = rljax.train(config, tmp_path)["eval"]
    assert result["before"]["mean"] < 0.25 and result["after"]["mean"] > 0.6
    assert result["gain"]["low"] > 0


@pytest.mark.learning
def test_sft_learns_its_demonstrations_and_to_stop_and_rl_goes_on_from_it(tiny_model, tmp_path):
    same = {"data__eval": support.ROWS, "reward": "auto"}
    result = rljax.train(support.config("sft", tiny_model, steps=150, **same), tmp_path / "sft")
    assert result["eval"]["after"]["finished"] == 1
    losses = [x["eval/loss"] for x in support.lines(tmp_path / "sft/metrics.jsonl", "eval/loss")]
    assert losses[0] > 4 and losses[-1] < 0.05
    assert rljax.sample(tmp_path / "sft", "q07", temperature=0) == "7"
    chained = rljax.train(support.config("grpo", str(tmp_path / "sft"), **same), tmp_path / "rl")
    assert chained["eval"]["before"]["mean"] >= 0.9
