"""The frequencies of a rotary embedding, stretched for a longer context as transformers does."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import embrax as ex
from embrax.models.hub.source import fits

_ORIGINAL = "original_max_position_embeddings"
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}
_OPTIONAL = {
    *("rope_theta", "factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
}


class Rotary(NamedTuple):
    """`gain` scales queries and keys. `context` is how many positions the model reaches."""

    frequencies: Any
    gain: float
    context: int


def rotary(parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> Rotary:
    """`parameters` are transformers' `rope_parameters`."""
    given = {key: value for key, value in parameters.items() if value is not None}
    older_name = given.pop("type", "default")
    kind, truncates = given.pop("rope_type", older_name), given.pop("truncate", True)
    given.pop("finetuned", None)  # A note in early yarn files, which nothing reads.
    if kind not in _NEEDED:
        raise ex.ConfigError(
            "The rope_type of rope_scaling or rope_parameters must be one of "
            f"{', '.join(_NEEDED)}, but got {kind!r}."
        )
    if given.pop("partial_rotary_factor", 1) != 1 or head_dim % 2:
        raise ex.ConfigError("partial_rotary_factor must be 1, and head_dim even.")
    for key in (*_NEEDED[kind], *given):
        value: Any = given.get(key)
        if key not in _OPTIONAL or not fits(value, float) or value < 0:
            raise ex.ConfigError(
                f"Rotary scaling of type {kind} cannot take {key!r} as {value!r}. It takes "
                f"positive numbers for {', '.join(sorted(_OPTIONAL))}."
            )
    base, original = given.get("rope_theta", 10000.0), given.get(_ORIGINAL, max_positions)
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
