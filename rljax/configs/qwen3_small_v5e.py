"""GRPO on GSM8K with all of Qwen3-0.6B, 64 replies at once on a TPU v5e-8.

COMPILED, NOT RUN: `rljax plan --config=qwen3_small_v5e --topology=v5e:2x4` shows that it fits.
"""

from ml_collections import ConfigDict

from rljax.configs import gsm8k


def get_config() -> ConfigDict:
    config = gsm8k.get_config()
    config.model.name = "Qwen/Qwen3-0.6B"
    config.data.max_prompt_tokens = 512
    config.rollout.update(prompts=8, samples=8, max_new_tokens=4096)
    config.mesh.update(data=1, fsdp=-1, tensor=1)
    return config
