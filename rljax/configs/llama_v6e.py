"""GRPO on GSM8K with all of Llama-3.1-8B-Instruct, 512 replies at once on a TPU v6e-64.

COMPILED, NOT RUN: `rljax plan --config=llama_v6e --topology=v6e:8x8` shows that it fits.
"""

from ml_collections import ConfigDict

from rljax.configs import gsm8k


def get_config() -> ConfigDict:
    config = gsm8k.get_config()
    config.model.name = "meta-llama/Llama-3.1-8B-Instruct"
    config.data.max_prompt_tokens = 512
    config.rollout.update(prompts=64, samples=8, max_new_tokens=4096)
    config.mesh.update(data=1, fsdp=-1, tensor=4)
    return config
