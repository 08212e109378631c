"""A GRPO job by Tunix, for a Llama. Its setting is the prompts in a micro-batch.

Tunix's Llama ignores `rope_theta`, which changes its text and not its work. It computes in the
precision of its weights, so in bfloat16 it lacks the float32 copy that the other sides keep.
"""

import json
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from scripts.benchmarks.speed.job import LEARNING_RATE, Clock, Job, jax_peak


def load(job: Job, mesh: jax.sharding.Mesh) -> Any:
    c = json.loads(pathlib.Path(job.model, "config.json").read_text())
    shape = llama.ModelConfig(
        num_layers=c["num_hidden_layers"],
        vocab_size=c["vocab_size"],
        embed_dim=c["hidden_size"],
        hidden_dim=c["intermediate_size"],
        num_heads=c["num_attention_heads"],
        head_dim=c.get("head_dim", c["hidden_size"] // c["num_attention_heads"]),
        num_kv_heads=c["num_key_value_heads"],
        rope_theta=c.get("rope_theta", 10_000),
        norm_eps=c.get("rms_norm_eps", 1e-6),
        weight_tying=c["tie_word_embeddings"],
    )
    return params.create_model_from_safe_tensors(job.model, shape, mesh, jnp.dtype(job.dtype))


def main(job: Job) -> None:
    clock, count = Clock(job, jax_peak), len(job.prompts)
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(-1, 1), ("fsdp", "tp"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    longest = max(len(x.split()) for x in job.prompts)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LEARNING_RATE))
    settings = rl_cluster.ClusterConfig(
        role_to_mesh={rl_cluster.Role[x]: mesh for x in ("ACTOR", "REFERENCE", "ROLLOUT")},
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optimizer,
            eval_every_n_steps=job.steps,
            max_steps=job.steps,
            mini_batch_size=count,
            train_micro_batch_size=min(job.settings["micro_batch"], count),
            rollout_micro_batch_size=count,
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=job.new,
            max_prompt_length=longest,
            kv_cache_size=longest + job.new,
            temperature=1.0,
            eos_tokens=[tokenizer.eos_token_id],
        ),
    )
    cluster = rl_cluster.RLCluster(
        actor=load(job, mesh), tokenizer=tokenizer, cluster_config=settings
    )

    class Timed(grpo_learner.GRPOLearner):
        def _run_global_step(self, *given: Any) -> None:
            clock.begin()
            super()._run_global_step(*given)
            jax.block_until_ready(nnx.state(cluster.actor_trainer.model))
            clock.end()

    method = grpo_learner.GRPOConfig(num_generations=job.samples, beta=0.0)
    with mesh:
        Timed(cluster, method, clock.reward).train([{"prompts": np.array(job.prompts)}] * job.steps)


if __name__ == "__main__":
    main(Job.given())
