"""Supervised fine-tuning on generated arithmetic."""

from ml_collections import ConfigDict

from rljax.configs import _base


def get_config() -> ConfigDict:
    config = _base.get_config("sft")
    config.rollout.prompts = 16
    # Only evaluation samples here, so it takes all its settings from `rollout`.
    config.rollout.samples = 1
    config.eval.samples = 0
    return config
