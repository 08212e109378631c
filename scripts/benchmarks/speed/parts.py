"""What a GRPO job's matrix products and the learner's attention take when nothing else is done."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax import sharding
from rljax.api import loading
from rljax.kernels import tree_attention
from rljax.models import Model
from rljax.models.decoder import param_shapes, unembedding
from rljax.training.learner import plan_learner
from scripts.benchmarks.hardware import seconds
from scripts.benchmarks.speed.job import Job


def products(params: Any, rows: int) -> tuple[float, float]:
    """Seconds for so many tokens to meet each matrix once: of the layers, and of the head."""
    head = unembedding({"params": params})
    layers = [
        [x for x in jax.tree.leaves(y) if x.ndim == 2] for k, y in params.items() if "layer" in k
    ]
    inputs = {len(x): jnp.ones((rows, len(x)), x.dtype) for x in layers[0]}
    # A layer a call: otherwise all results are alive at once, and the time goes to allocating them.
    layer = jax.jit(lambda given, own: [given[len(x)] @ x for x in own])

    def body() -> None:
        for own in layers:
            jax.block_until_ready(layer(inputs, own))

    some, logits = inputs[head.shape[1]][:128], jax.jit(lambda x, w: x @ w.T)
    return seconds(body), seconds(lambda: logits(some, head)) * rows / len(some)


def attention(model: Model, prompt: int, replies: int, new: int) -> float:
    """Seconds for all layers, forward and backward, over one tree."""
    c, length = model.config, prompt + replies * new
    pos = np.append(np.arange(prompt), np.tile(prompt + np.arange(new), replies))
    end = np.append(
        np.full(prompt, length), np.repeat(prompt + new * np.arange(1, replies + 1), new)
    )
    blocks = tree_attention.plan(jnp.asarray(pos), jnp.asarray(end), None, model.block_size(length))
    shapes = [(length, heads, c.head_dim) for heads in (c.heads, c.kv_heads, c.kv_heads)]
    inputs = [jax.random.normal(jax.random.key(0), x, model.decoder.dtype) / 4 for x in shapes]

    def total(*x: Any) -> jax.Array:
        return tree_attention.tree_attention(*x, model.rule(None)).sum()

    step = jax.jit(jax.grad(total, (0, 1, 2)))
    return len(c.layers) * seconds(lambda: step(*inputs, blocks))


def main(job: Job) -> None:
    info, read = loading.open_model(job.model)
    model = loading.make_model(
        info.config, info.config.vocab_size, sharding.make_mesh(1), job.dtype
    )
    params = read(loading.placement(param_shapes(info.config), model, frozen=True))
    prompts = [len(x.split()) for x in job.prompts]
    count, own = len(prompts) * job.samples, job.samples * job.new
    sizes = (max(prompts) + job.new, max(prompts) + own, len(prompts))
    row = plan_learner(model, 1.0, *sizes, reply=job.new).row_length
    layers, head = (x / row for x in products(params, row))
    found = {
        "sampling's products": job.new * sum(products(params, count)) + layers * sum(prompts),
        # The head's logits are made again in the backward pass.
        "the update's": 3 * layers * (sum(prompts) + count * job.new) + 4 * head * count * job.new,
        "its attention": sum(attention(model, x, job.samples, job.new) for x in prompts),
    }
    print(*(f"  {name} {x:.1f} s" for name, x in found.items()), sep=",")


if __name__ == "__main__":
    main(Job.given())
