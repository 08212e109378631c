"""The kernels before the real compilers, with no chip. Nothing here is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax import sharding
from rljax.api import topology
from rljax.kernels import paged_attention, token_logprobs
from rljax.kernels import tree_attention as trees
from rljax.kernels.choice import Kernel, has_triton
from rljax.kernels.softmax import Partial
from rljax.kernels.tree_attention import Rule, block_size, plan, tree_attention
from scripts.benchmarks import kernel_memory

RULE = Rule(1000, 30.0, Kernel("pallas_tpu", "tpu"))
CHIPS = ["v4:2x2x1", "v5e:2x4", "v5p:2x2x1", "v6e:2x4"]
# Type, model width, query heads per key head and head size. The last two strain a v4's VMEM.
USUAL = (jnp.bfloat16, 1024, 2, 128)
UNUSUAL = [(jnp.bfloat16, 896, 7, 64), (jnp.bfloat16, 8192, 8, 128), (jnp.float32, 4096, 4, 256)]


def logprob_gradients(name, **options):
    def total(hidden, unembedding, targets):
        found = token_logprobs(hidden, unembedding, targets, 0.7, implementation=name, **options)
        return sum(found).sum()

    return jax.jit(jax.grad(total, (0, 1)))


def cuda_calls(name, function, *inputs):
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        lines = function.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text().splitlines()
    return sum("custom_call" in line and name in line for line in lines)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(("name", "call"), [("mosaic_gpu", "mosaic_gpu"), ("triton", "triton")])
def test_the_gpu_kernels_lower_for_cuda(name, call, dtype):
    if name == "triton" and not has_triton():
        pytest.skip("this jax has no Triton back end")
    shapes = [((1000, 896), dtype), ((151_936, 896), dtype), ((1000,), np.int32)]
    step = logprob_gradients(name, soft_cap=30.0 if dtype == jnp.float32 else None)
    assert cuda_calls(call, step, *(jax.ShapeDtypeStruct(*x) for x in shapes)) == 2


@pytest.mark.parametrize(("module", "calls"), [(trees, 3), (paged_attention, 2)])
@pytest.mark.parametrize(
    "sizes", [(2, 128, None), pytest.param((7, 64, 30.0), marks=pytest.mark.slow)]
)
def test_hoppers_attention_lowers_for_cuda(module, calls, sizes):
    kernel, (repeats, depth, cap) = Kernel("mosaic_gpu", "gpu"), sizes
    probe = jax.jit(lambda: module.probe(kernel, repeats, depth, jnp.bfloat16, cap))
    assert cuda_calls("mosaic_gpu", probe) == calls


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("chip", "sizes"),
    [(chip, USUAL) for chip in CHIPS]
    + [pytest.param(chip, x, marks=pytest.mark.slow) for chip in CHIPS[::3] for x in UNUSUAL],
)
def test_the_tpu_kernels_compile(chip, sizes):
    (dtype, width, repeats, depth), device = sizes, topology.tpu_devices(chip)[0]

    def kernels_in(function, *shapes):
        where = sharding.replicated(sharding.make_mesh(devices=[device]))
        inputs = [jax.ShapeDtypeStruct(x[1:], x[0], sharding=where) for x in shapes]
        return jax.jit(function).lower(*inputs).compile().as_text().count('"tpu_custom_call"')

    step = logprob_gradients("pallas_tpu", soft_cap=30.0)
    assert kernels_in(step, (dtype, 500, width), (dtype, 1000, width), (np.int32, 500)) == 2

    def attention(q, k, v, pos, end):
        size = block_size(4096, RULE.kernel, repeats * depth * q.dtype.itemsize)
        return tree_attention(q, k, v, plan(pos, end, RULE.window, size), RULE).sum()

    shapes = [(dtype, 4096, n, depth) for n in (2 * repeats, 2, 2)] + [(np.int32, 4096)] * 2
    assert kernels_in(jax.grad(attention, (0, 1, 2)), *shapes) == 3

    def paged(q, positions, keys, values, *span):
        pages, span = paged_attention.Pages(keys, values), paged_attention.Span(*span)
        return paged_attention.attend_pages(
            Partial.empty(q.shape), q, positions, pages, span, 2, RULE
        )

    size, lanes = paged_attention.page_shape("tpu", depth)
    rest = [(dtype, 8, 500, size, lanes)] * 2 + [(np.int32, 16, 36)] + [(np.int32, 16)] * 2
    for queries in (repeats, repeats * size):
        assert (
            kernels_in(paged, (dtype, 8, 16, queries, depth), (np.int32, 16, queries), *rest) == 1
        )


@pytest.mark.tpu
def test_on_a_tpu_the_fused_kernel_takes_at_most_a_tenth_of_the_plain_versions_memory():
    device = topology.tpu_devices("v5e:2x4")[0]
    fused, plain = (
        kernel_memory.temporary_bytes(x, device, jnp.bfloat16) for x in ("pallas_tpu", "plain")
    )
    assert fused <= plain / 10
