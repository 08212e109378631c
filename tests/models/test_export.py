import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from rljax import models
from rljax.errors import InputError
from rljax.models import weights
from rljax.task import Task
from tests import tiny


def load(name):
    info = models.load_info(str(name))
    return info, models.load_params(info)


def trained_lora(params, targets=("q", "v", "out", "down")):
    random = np.random.default_rng(0)
    lora = models.init_lora(params, 2, targets, seed=0)
    return jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype(np.float32), lora)


@pytest.fixture
def adapter(tmp_path):
    info, params = load(tiny.write_model(tmp_path / "base"))
    models.export(info, params, tmp_path / "adapter", lora=trained_lora(params), adapter_only=True)
    return tmp_path / "adapter"


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("adapter_only", [False, True])
def test_an_export_loads_as_the_trained_model(tmp_path, family, adapter_only):
    info, params = load(tiny.write_model(tmp_path / "base", family))
    lora, out = trained_lora(params), tmp_path / "new/out"
    models.export(info, params, out, lora=lora, lora_scale=2.5, adapter_only=adapter_only)
    again, loaded = load(out)
    expected = models.merge_lora(params, lora, 2.5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), loaded, expected)
    assert (out / "model.safetensors").exists() != adapter_only
    assert again.config == info.config
    assert again.tokenizer.stop_ids == info.tokenizer.stop_ids
    for task in (Task("Hi", chat=True), Task("Hi")):
        assert again.tokenizer.encode_prompt(task) == info.tokenizer.encode_prompt(task)


def test_an_export_is_float32_stays_tied_and_keeps_its_spare_rows(tmp_path):
    info, params = load(tiny.write_model(tmp_path / "base", torch_dtype="bfloat16"))
    models.export(info, params, tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert config["dtype"] == config["torch_dtype"] == "float32"
    assert config["tie_word_embeddings"] and "lm_head.weight" not in tensors
    assert len(tensors["model.embed_tokens.weight"]) == tiny.ROWS > info.tokenizer.vocab_size


def test_a_large_model_is_sharded_and_a_lost_shard_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 30_000)
    info, params = load(tiny.write_model(tmp_path / "base"))
    models.export(info, params, tmp_path / "out")
    np.testing.assert_equal(load(tmp_path / "out")[1], params)
    shard = sorted((tmp_path / "out").glob("*.safetensors"))[2]
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        load(tmp_path / "out")


def test_only_a_new_or_empty_folder_is_written(tmp_path):
    info, params = load(tiny.write_model(tmp_path / "base"))
    (tmp_path / "out").mkdir()
    models.export(info, params, tmp_path / "out")
    for taken in ("out", "base/config.json"):
        with pytest.raises(InputError, match="already exists"):
            models.export(info, params, tmp_path / taken)


def test_a_failed_export_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    info, params = load(tiny.write_model(tmp_path / "base"))
    monkeypatch.setattr(weights, "write_tensors", full)
    with pytest.raises(InputError, match="No space left"):
        models.export(info, params, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_an_adapter_cannot_be_exported_without_lora_or_on_another_adapter(tmp_path, adapter):
    info, params = load(adapter)
    with pytest.raises(InputError, match="without LoRA"):
        models.export(info, params, tmp_path / "out", adapter_only=True)
    with pytest.raises(InputError, match="itself an adapter"):
        models.export(info, params, tmp_path / "out", lora=trained_lora(params), adapter_only=True)


def test_an_adapter_names_its_base_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    info, params = load(tiny.write_model("base"))
    lora = trained_lora(params)
    for given, written in (("", str(tmp_path.resolve() / "base")), ("a/b", "a/b")):
        out = tmp_path / f"out{len(given)}"
        models.export(info, params, out, lora=lora, adapter_only=True, base=given)
        settings = json.loads((out / "adapter_config.json").read_text())
        assert settings["base_model_name_or_path"] == written


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"base_model_name_or_path": "/no/such/base"}, "base model of the adapter.*/no/such/base"),
    ],
)
def test_adapters_that_would_load_wrongly_are_refused(adapter, changes, named):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(InputError, match=named):
        load(adapter)


def test_no_tensor_of_an_adapter_is_ignored(adapter):
    file = adapter / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.lm_head.weight": np.ones(3, np.float32)}, file)
    with pytest.raises(InputError, match="lm_head"):
        load(adapter)
