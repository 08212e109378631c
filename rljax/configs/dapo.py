"""DAPO on generated arithmetic."""

from ml_collections import ConfigDict

from rljax.configs import _base


def get_config() -> ConfigDict:
    config = _base.get_config("dapo")
    # A ratio is 1 in a batch's first update, so the clip needs a second one to act.
    config.learner.minibatches = 2
    return config
