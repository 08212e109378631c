"""Rotary frequencies from a Hugging Face config's settings, with long-context scaling applied."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rljax.errors import InputError
from rljax.models.config import Rope

_SHARED = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_CONTEXT = "original_max_position_embeddings"
_OPTIONS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", _CONTEXT, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _CONTEXT, "beta_fast", "beta_slow", "truncate", "attention_factor"}
    | {"mscale", "mscale_all_dim"},
}


def read_rope(hf: Mapping[str, Any], head_dim: int, layer_type: str) -> Rope:
    """The rotation of a "full_attention" or "sliding_attention" layer."""
    settings = _settings(hf, layer_type)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in _OPTIONS:
        raise InputError(f"RoPE scaling {kind!r} is not supported; {', '.join(_OPTIONS)} are")
    if unknown := sorted(settings.keys() - _SHARED - _OPTIONS[kind]):
        raise InputError(f"RoPE option {unknown[0]!r} is not supported with {kind!r} scaling")
    if settings.get("partial_rotary_factor", 1) != 1:
        raise InputError("RoPE option 'partial_rotary_factor' is not supported")
    if head_dim % 2:
        raise InputError(f"RoPE needs an even head_dim, not {head_dim}")

    def number(key: str, default: float | None = None) -> float:
        value = settings.get(key, default)
        if not isinstance(value, int | float) or value <= 0:
            raise InputError(f"{kind!r} RoPE needs a positive number for {key!r}, not {value!r}")
        return value

    theta = number("rope_theta")
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))

    # Every scaling slows some share of each frequency by `factor`; they differ in the share.
    context = hf.get(_CONTEXT) or number(_CONTEXT, hf["max_position_embeddings"])
    factor = number("factor", hf["max_position_embeddings"] / context if kind == "yarn" else None)
    slowed, scale = np.ones_like(frequencies), 1.0
    if kind == "llama3":
        turns = context * frequencies / (2 * math.pi)
        slowed = 1 - _ramp(turns, number("low_freq_factor"), number("high_freq_factor"))
    elif kind == "yarn":  # Peng 2023, arXiv:2309.00071.
        first, last = (
            head_dim / 2 * math.log(context / (2 * math.pi * turns), theta)
            for turns in (number("beta_fast", 32), number("beta_slow", 1))
        )
        if settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        slowed = _ramp(np.arange(head_dim // 2), max(first, 0), min(last, head_dim - 1))
        scale = number("attention_factor", _yarn_scale(settings, factor))
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), scale)


def _settings(hf: Mapping[str, Any], layer_type: str) -> dict[str, Any]:
    """One layer's settings from either layout: top-level keys, or `rope_parameters`."""
    old, new = hf.get("rope_scaling") or {}, hf.get("rope_parameters") or {}
    if not isinstance(old, dict) or not isinstance(new, dict):
        raise InputError("rope_scaling and rope_parameters must be objects")
    theta = hf["rope_theta"]
    if "full_attention" in new or "sliding_attention" in new:
        new = new.get(layer_type) or {}
    if hf["model_type"] == "gemma3_text" and layer_type == "sliding_attention":
        theta, old = hf["rope_local_base_freq"], {}
    if old and new.get("rope_theta", theta) != old.get("rope_theta", theta):
        # transformers would drop rope_parameters and quietly use another theta.
        raise InputError("rope_scaling and rope_parameters disagree on rope_theta: keep only one")
    top = {"rope_theta": theta, "partial_rotary_factor": hf.get("partial_rotary_factor")}
    return {k: v for k, v in (*top.items(), *(old or new).items()) if v is not None}


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return np.clip((x - start) / (end - start or 1e-3), 0, 1)


def _yarn_scale(settings: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth
