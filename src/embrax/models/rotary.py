"""The frequencies of a rotary embedding, stretched for a longer context as transformers does."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax.models.hub.source import fits

ORIGINAL = "original_max_position_embeddings"
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}
_OPTIONAL = {
    *("rope_theta", "factor", ORIGINAL, "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
}
_UNREAD = "finetuned", "attn_factor"
"""Published files have these, and transformers does not read them."""
_WIDEST_HEAD = 2**16


class Rotary(NamedTuple):
    """`gain` scales queries and keys. `context` is how many positions the model reaches."""

    frequencies: Any
    gain: float
    context: int

    def turns(self, positions: Array, x: Array) -> tuple[Array, Array]:
        """Cosines and sines for the heads of `x`, which is `(..., tokens, width)`."""
        wide = jnp.promote_types(x.dtype, jnp.float32)
        axes = *range(x.ndim - 1 - positions.ndim), -3, -1
        places = jnp.expand_dims(positions.astype(wide), axes)
        shape = *places.shape[:-1], len(self.frequencies)
        angles = places * jnp.broadcast_to(self.frequencies.astype(wide), shape)
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


def is_rotary_setting(key: str, value: Any) -> bool:
    """Whether a key of a file's parameters bears on the model. transformers passes over others."""
    others = "type", "rope_type", "truncate", "partial_rotary_factor", "mrope_section", *_UNREAD
    return key in _OPTIONAL or key in others or isinstance(value, Mapping)


def with_base_of(old: Mapping[str, Any] | None, new: Any) -> Any:
    """New scaling keeps `rope_theta` unless it gives one, since the weights were trained on it."""
    base = (old or {}).get("rope_theta")
    if base is None or not isinstance(new, Mapping | None):
        return new
    return {**(new or {}), "rope_theta": (new or {}).get("rope_theta") or base}


def rotary(parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> Rotary:
    """`parameters` are transformers' `rope_parameters`."""
    given = {key: value for key, value in parameters.items() if value is not None}
    given = {key: value for key, value in given.items() if key not in _UNREAD}
    older_name = given.pop("type", "default")
    kind, truncates = given.pop("rope_type", older_name), given.pop("truncate", True)
    if kind not in _NEEDED:
        raise ex.ConfigError(
            "The rope_type of rope_scaling or rope_parameters must be one of "
            f"{', '.join(_NEEDED)}, but got {kind!r}."
        )
    if given.pop("partial_rotary_factor", 1) != 1 or head_dim % 2:
        raise ex.ConfigError("partial_rotary_factor must be 1, and head_dim even.")
    if head_dim > _WIDEST_HEAD:
        raise ex.ConfigError(
            f"head_dim, or else hidden_size over num_attention_heads, is {head_dim:,}, but may be "
            f"{_WIDEST_HEAD:,} at most."
        )
    for key in (*_NEEDED[kind], *given):
        value: Any = given.get(key)
        if key not in _OPTIONAL or not fits(value, float) or value < 0:
            raise ex.ConfigError(
                f"Rotary scaling of type {kind} cannot take {key!r} as {value!r}. It takes "
                f"positive numbers for {', '.join(sorted(_OPTIONAL))}."
            )
    base, original = given.get("rope_theta", 10000.0), given.get(ORIGINAL, max_positions)
    pairs = np.arange(head_dim // 2)
    plain = base ** (-2 * pairs / head_dim)
    factor = given.get("factor", max_positions / original)
    if kind == "default":
        return Rotary(plain, 1.0, max_positions)
    if kind == "linear":
        return Rotary(plain / factor, 1.0, int(max_positions * max(factor, 1)))
    gain, context = 1.0, max_positions
    # Pairs that turn many times within the original context stay, and slow ones are slowed further.
    if kind == "llama3":
        turns = original * plain / (2 * math.pi)
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        slowed = np.clip((high - turns) / (high - low or 1e-9), 0, 1)
    else:
        bounds = given.get("beta_fast") or 32, given.get("beta_slow") or 1
        low, high = (head_dim / 2 * math.log(original / (2 * math.pi * x), base) for x in bounds)
        low, high = (math.floor(low), math.ceil(high)) if truncates else (low, high)
        low, high = max(low, 0), min(high, head_dim - 1)
        slowed = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
        growth = 0.1 * math.log(max(factor, 1))
        above, below = given.get("mscale"), given.get("mscale_all_dim")
        gain = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
        gain, context = given.get("attention_factor", gain), max(context, int(original * factor))
    return Rotary(plain * (1 - slowed + slowed / factor), gain, context)
