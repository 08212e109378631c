"""What the Mosaic GPU kernels share. One warpgroup runs each block of a grid."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rljax.errors import InputError
from rljax.kernels.softmax import MASKED, cap

# The rows of one wgmma, and so of a block of queries or keys.
ROWS = 64


def launch(
    body: Callable[..., None],
    outputs: Any,
    scratch: Sequence[Any],
    grid: dict[str, int],
    soft_cap: float | None,
    interpret: bool,
) -> Callable[..., Any]:
    """`body(*inputs, *outputs, *scratch)` as a function of the inputs."""
    if interpret and not hasattr(plgpu, "InterpretGPUParams"):
        raise InputError(f"jax {jax.__version__} cannot interpret mosaic_gpu; jax 0.12 can")
    # The fast exponential is right to two units in the last place; the fast tanh is not.
    options = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=soft_cap is None
    )
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=list(scratch),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=options,
        interpret=plgpu.InterpretGPUParams() if interpret else None,  # type: ignore[attr-defined]
    )


def stream(
    visit: Callable[..., Any], steps: Any, carry: Any, *sources: tuple[Any, Callable[[Any], Any]]
) -> Any:
    """Folds `visit(step, *blocks, carry)`, while the next step's blocks are on their way.

    A source is an array [N, ...] and a function from the step to the block of it to fetch.
    """

    def spec(ref: Any, index: Callable[[Any], Any]) -> Any:
        rest = ref.shape[1:]
        return plgpu.BlockSpec((None, *rest), lambda step: (index(step), *[0] * len(rest)))

    return plgpu.emit_pipeline(
        lambda indices, *rest: visit(indices[0], *rest),
        grid=(steps,),
        in_specs=[spec(*source) for source in sources],
        max_concurrent_steps=2,
        init_carry=carry,
    )(*(ref for ref, _ in sources))


def across(a: Any, b: Any) -> jax.Array:
    """a b^T in float32, of two blocks in shared memory."""

    def multiply(total: Any) -> jax.Array:
        plgpu.wgmma(total, a, b.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def added(total: jax.Array, a: jax.Array, b: Any) -> jax.Array:
    """total + a b, in the precision of b, which is in shared memory."""
    rounded = a.astype(b.dtype)
    return pl.run_state(lambda ref: plgpu.wgmma(ref, rounded, b))(plgpu.ACC.init(total))


def spread(vector: jax.Array, axis: int, width: int = ROWS) -> jax.Array:
    """[ROWS, width] with the vector along `axis`."""
    return jax.lax.broadcast_in_dim(vector, (ROWS, width), (axis,))


def counting(first: Any, axis: int) -> jax.Array:
    """[ROWS, ROWS] that counts up from `first` along `axis`."""
    return jax.lax.broadcasted_iota(jnp.int32, (ROWS, ROWS), axis) + first


def no_keys(depth: int) -> tuple[jax.Array, ...]:
    """The peak and total [ROWS] and the values [ROWS, depth] of `softmax.Partial.empty`."""
    peak, total = (jnp.full((ROWS,), x, jnp.float32) for x in (MASKED, 0.0))
    return peak, total, jnp.zeros((ROWS, depth), jnp.float32)


def with_keys(
    state: tuple[jax.Array, ...], q: Any, k: Any, v: Any, seen: jax.Array, soft_cap: float | None
) -> tuple[jax.Array, ...]:
    """`softmax.Partial.add` for blocks in shared memory."""
    peak, total, values = state
    scores = jnp.where(seen, cap(across(q, k), soft_cap), MASKED)
    highest = jnp.maximum(peak, scores.max(1))
    p, decay = jnp.where(seen, jnp.exp(scores - spread(highest, 0)), 0.0), jnp.exp(peak - highest)
    return highest, total * decay + p.sum(1), added(values * spread(decay, 0, v.shape[1]), p, v)


def store(values: jax.Array, target: Any) -> None:
    """Writes as many rows as `target` has, by way of shared memory."""

    def through(shared: Any) -> None:
        shared[...] = values.astype(target.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(shared.at[: target.shape[0]], target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(through, plgpu.SMEM(values.shape, target.dtype))
