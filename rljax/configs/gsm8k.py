"""GRPO on GSM8K with Qwen2.5-0.5B-Instruct, for an accelerator.

NOT RUN: these settings are a starting point, and no result has been measured with them.
"""

from ml_collections import ConfigDict

from rljax.configs import _base


def get_config() -> ConfigDict:
    config = _base.get_config("grpo")
    config.model.name = "Qwen/Qwen2.5-0.5B-Instruct"
    config.data.train = "tfds:gsm8k:train"
    config.data.template = "{question}\nReason step by step, and put the final answer in \\boxed{}."
    config.reward = "math"
    config.rollout.update(prompts=32, samples=8, max_new_tokens=512, unfinished="zero")
    config.eval.update(limit=512, temperature=0.0)
    config.optimizer.update(learning_rate=1e-6, warmup_updates=10)
    config.update(steps=400, eval_every=50, checkpoint_every=50)
    return config
