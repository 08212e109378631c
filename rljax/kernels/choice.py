"""Which implementation of a kernel runs: the one named, or the best that passes a check."""

import concurrent.futures
import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from rljax.errors import InputError, suggest

logger = logging.getLogger("rljax")

IMPLEMENTATIONS = ("xla", "pallas_tpu", "mosaic_gpu", "triton")
_NEEDS = {"pallas_tpu": "tpu", "mosaic_gpu": "gpu", "triton": "gpu"}
_MODULES = {"pallas_tpu": "tpu", "mosaic_gpu": "hopper", "triton": "triton"}


class Kernel(NamedTuple):
    """One of `IMPLEMENTATIONS`, the platform that its sizes suit, and whether it is interpreted."""

    name: str = "xla"
    platform: str = "cpu"
    interpret: bool = False

    def module(self, job: str) -> Any:
        """The Pallas code for "logits", "tree" or "paged". Only now is Pallas imported."""
        return importlib.import_module(f"rljax.kernels.pallas.{job}_{_MODULES[self.name]}")


def candidates(device: Any) -> tuple[str, ...]:
    """The Pallas implementations that the device can run, best first."""
    if device.platform in ("cpu", "tpu"):
        return ("pallas_tpu",) if device.platform == "tpu" else ()
    # The Mosaic kernel multiplies with wgmma, which only Hopper has.
    hopper = str(getattr(device, "compute_capability", "")).startswith("9.")
    return ("mosaic_gpu",) * hopper + ("triton",) * has_triton()


def attends(name: str, head_dim: int, dtype: DTypeLike) -> bool:
    """Whether the implementation has attention kernels for such heads."""
    if name == "mosaic_gpu":  # Larger heads do not fit a warpgroup's registers.
        return head_dim in (64, 128) and np.dtype(dtype).itemsize == 2
    return name != "triton"


def has_triton() -> bool:
    """Whether this jax has Pallas's Triton back end, which 0.12.2 removed."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def check_name(name: str) -> None:
    """Raises unless `name` is an implementation."""
    if name not in IMPLEMENTATIONS:
        raise InputError(f"unknown implementation {name!r}; {suggest(name, IMPLEMENTATIONS)}")


@functools.cache
def automatic(
    job: str, names: tuple[str, ...], device: Any, probe: Callable[..., Any], *sizes: Any
) -> str:
    """The first of `names` for which `probe(kernel, *sizes)` gives what XLA does, or else "xla"."""

    def run(name: str) -> list[np.ndarray]:
        with jax.default_device(device):
            found = probe(Kernel(name, device.platform), *sizes)
        return [np.asarray(x) for x in jax.tree.leaves(found)]

    def first_that_agrees() -> str:
        expected = run("xla")
        for name in names:
            try:
                problem = _disagreement(run(name), expected)
            except Exception as error:  # Compilers and drivers raise many kinds.
                problem = f"failed ({' '.join(str(error).split())[:200]})"
            if not problem:
                return name
            logger.warning("The %s kernel for %s %s, so it is not used", name, job, problem)
        return "xla"

    if not names:
        return "xla"
    # The caller may be tracing, or inside a mesh. A new thread is in neither.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        chosen = thread.submit(first_that_agrees).result()
    logger.info("Computing %s with %s", job, chosen)
    return chosen


def _disagreement(found: list[np.ndarray], expected: list[np.ndarray]) -> str:
    """Allows for rounding in another order, in each result's own precision."""
    for x, y in zip(found, expected, strict=True):
        error = np.abs(x.astype(float) - y.astype(float)).max() / np.abs(y.astype(float)).max()
        if not error <= (5e-4 if y.dtype == np.float32 else 0.02):
            return f"disagrees with XLA (by {error:.2g} of the largest value)"
    return ""


def only_where_it_runs(kernel: Kernel, x: jax.Array) -> jax.Array:
    """Returns `x`, but makes lowering for a platform that lacks the kernel a clear error.

    The platform is unknown while tracing: a program may be compiled for a chip that is not here.
    """
    return x if kernel.name == "xla" or kernel.interpret else _guard.bind(x, name=kernel.name)


def _lower_guard(context: Any, x: Any, *, name: str) -> list[Any]:
    for platform in context.module_context.platforms:
        if _NEEDS[name] != ("gpu" if platform in ("cuda", "rocm") else platform):
            raise InputError(
                f"the implementation {name!r} needs a {_NEEDS[name].upper()} and cannot run on "
                f"{platform}: use 'xla', or interpret=True"
            )
    return [x]


_guard = Primitive("only_where_it_runs")
_guard.def_abstract_eval(lambda x, name: x)
_guard.def_impl(lambda x, name: jax.jit(functools.partial(_guard.bind, name=name))(x))
batching.defvectorized(_guard)
mlir.register_lowering(_guard, _lower_guard)
