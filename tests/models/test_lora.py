import jax
import numpy as np
import pytest

from rljax import models
from rljax.errors import InputError
from rljax.models import decoder
from tests import tiny


@pytest.fixture
def gpt2(tmp_path):
    info = models.load_info(tiny.write_model(tmp_path, "gpt2", layers=1))
    return info, models.load_params(info)


def test_a_new_adapter_covers_the_targets_that_exist_and_changes_nothing(gpt2):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), gpt2[1])
    lora = models.init_lora(shapes, 3, ["gate", "down", "q"], seed=0)
    assert jax.tree.map(np.shape, lora) == {
        "layer_0": {"q": {"a": (32, 3), "b": (3, 32)}, "down": {"a": (128, 3), "b": (3, 32)}}
    }
    assert lora["layer_0"]["q"]["a"].all()
    np.testing.assert_equal(models.merge_lora(gpt2[1], lora, 2.0), gpt2[1])


def test_the_seed_alone_decides_the_adapter(gpt2):
    first = models.init_lora(gpt2[1], 2, ["q", "v"], seed=1)
    np.testing.assert_equal(models.init_lora(gpt2[1], 2, ["v", "q"], seed=1), first)
    other = models.init_lora(gpt2[1], 2, ["q", "v"], seed=2)
    assert (other["layer_0"]["q"]["a"] != first["layer_0"]["q"]["a"]).all()


@pytest.mark.parametrize(
    ("rank", "targets", "named"),
    [(0, ["q"], "rank"), (2, ["dwon"], "'dwon'; did you mean 'down'"), (2, ["gate"], "none of")],
)
def test_bad_settings_are_refused(gpt2, rank, targets, named):
    with pytest.raises(InputError, match=named):
        models.init_lora(gpt2[1], rank, targets, seed=0)


def test_merged_weights_compute_what_the_adapter_does(gpt2):
    info, params = gpt2
    lora = jax.tree.map(lambda x: x + 0.1, models.init_lora(params, 2, ["k", "v", "up"], seed=0))
    model, tokens = decoder.Decoder(info.config, lora_scale=3.0), np.arange(20, 28)[None]
    logits = jax.jit(lambda variables: decoder.logits(model, variables, tokens))
    merged = logits({"params": models.merge_lora(params, lora, 3.0)})
    np.testing.assert_allclose(merged, logits({"params": params, "lora": lora}), atol=1e-4)
    assert np.abs(merged - logits({"params": params})).max() > 0.05
