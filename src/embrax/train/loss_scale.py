"""The factor by which a float16 loss is multiplied, so that small gradients do not vanish."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_FIRST, _LARGEST, _GROWTH_INTERVAL = 2.0**15, 2.0**24, 2000


def fresh_scaling() -> dict[str, Any]:
    return {"scale": np.float32(_FIRST), "streak": np.int32(0)}


def rescaled(scaling: dict[str, Array], finite: Array) -> dict[str, Array]:
    """Halves the scale after an overflow, and doubles it after a long run without one."""
    streak = jnp.where(finite, scaling["streak"] + 1, 0)
    factor = jnp.where(finite, jnp.where(streak >= _GROWTH_INTERVAL, 2.0, 1.0), 0.5)
    scale = jnp.clip(scaling["scale"] * factor, 1.0, _LARGEST)
    return {"scale": scale, "streak": streak % _GROWTH_INTERVAL}
