"""Gives freed host memory back to the system."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_host_memory() -> None:
    """glibc keeps what the compiler, the sampler and Orbax free: on a CPU, a third of the peak."""
    if _TRIM is not None:
        _TRIM(0)
