"""What a GRPO job's matrix products and the learner's attention take when nothing else is done."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax import sharding
from rljax.api import loading
from rljax.kernels.softmax import weights_first
from rljax.models.decoder import unembedding
from rljax.sampling import steps
from rljax.training.learner import plan_learner
from scripts.benchmarks.hardware import attention_seconds, seconds
from scripts.benchmarks.speed.job import Job


def products(params: Any, rows: int, thin: bool = False) -> tuple[float, float]:
    """Seconds for so many tokens to meet each matrix once: of the layers, and of the head."""
    head = unembedding({"params": params})
    layers = [
        [x for x in jax.tree.leaves(y) if x.ndim == 2] for k, y in params.items() if "layer" in k
    ]
    inputs = {len(x): jnp.ones((rows, len(x)), x.dtype) for x in layers[0]}
    if thin:
        layers = [[x.T for x in own] for own in layers]

    def times(given: Any, x: jax.Array) -> jax.Array:
        return weights_first(x, given[x.shape[1]]) if thin else given[len(x)] @ x

    # A layer a call: otherwise all results are alive at once, and the time goes to allocating them.
    layer = jax.jit(lambda given, own: [times(given, x) for x in own])

    def body() -> None:
        for own in layers:
            jax.block_until_ready(layer(inputs, own))

    some = inputs[head.shape[1]][:128]
    logits = jax.jit(lambda x, w: weights_first(w, x) if thin else x @ w.T)
    return seconds(body), seconds(lambda: logits(some, head)) * rows / len(some)


def main(job: Job) -> None:
    loaded = loading.Shelf(sharding.make_mesh(1), job.dtype)(job.model)
    model, params = loaded.model, loaded.variables()["params"]
    prompts = [len(x.split()) for x in job.prompts]
    count, own = len(prompts) * job.samples, job.samples * job.new
    sizes = (max(prompts) + job.new, max(prompts) + own, len(prompts))
    row = plan_learner(model, 1.0, *sizes, reply=job.new).row_length
    layers, head = (x / row for x in products(params, row))
    attention = sum(attention_seconds(model, x, job.samples, job.new) for x in prompts)
    decoding = sum(products(params, count, steps.is_thin(model, count)))
    found = {
        "sampling's products": job.new * decoding + layers * sum(prompts),
        # The head's logits are made again in the backward pass.
        "the update's": 3 * layers * (sum(prompts) + count * job.new) + 4 * head * count * job.new,
        "its attention": len(model.config.layers) * attention,
    }
    print(*(f"  {name} {x:.1f} s" for name, x in found.items()), sep=",")


if __name__ == "__main__":
    main(Job.given())
