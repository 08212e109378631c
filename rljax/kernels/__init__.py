"""Fused log-softmax and blockwise attention."""

from rljax.kernels.logprobs import token_logprobs

__all__ = ["token_logprobs"]
