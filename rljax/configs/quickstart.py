"""SmolLM2-135M-Instruct learns generated arithmetic by GRPO, in minutes on two CPU cores."""

from ml_collections import ConfigDict

from rljax.configs import _base


def get_config() -> ConfigDict:
    config = _base.get_config("grpo")
    config.rollout.unfinished = "zero"
    config.eval_every = 15
    config.checkpoint_every = 15
    # Nine in ten untrained replies finish within this, which shows how much is only brevity.
    config.eval.long_max_new_tokens = 224
    return config
