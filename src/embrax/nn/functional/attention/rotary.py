"""The rotary position embedding."""

import math
import numbers

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from embrax.core.arrays import as_array, is_floating, widen
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError, ShapeError


def rotary_embedding(
    input: Array,
    positions: ArrayLike | None = None,
    *,
    offset: ArrayLike = 0,
    base: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    seq_dim: int = -2,
) -> Array:
    """Turns pair `i` of the features at position `p` by the angle `p * base ** (-2 * i / d)`.

    Shapes: `(..., L, E) -> (..., L, E)`, with `L` on the axis `seq_dim`. The first
    `d = rotary_dim` features turn, all by default. Pair `i` is the features `i` and `i + d / 2`,
    or with `interleaved` `2 * i` and `2 * i + 1`.

    `positions` is `(L,)`, or `(N, L)` for a batch on the first axis, and counts from 0 by
    default. `offset`, a number or `(N,)`, is added to it.

    >>> rotary_embedding(jnp.array([[1.0, 0.0]]), offset=1)  # cos(1), sin(1)
    Array([[0.5403..., 0.8414...]], dtype=float32)
    """
    input = as_array(input)
    if not is_floating(input):
        raise ShapeError(f"The input must be floating, but got {input.dtype}.")
    if not -input.ndim <= seq_dim < input.ndim or seq_dim % input.ndim == input.ndim - 1:
        raise ShapeError(
            f"The input needs positions on axis seq_dim={seq_dim} and features on a later, last "
            f"axis, but got shape {input.shape}."
        )
    size = rotated_size(input.shape[-1], rotary_dim, base)
    turned = widen(input[..., :size])
    frequencies = float(base) ** (-np.arange(0, size, 2) / size)
    places = _positions(turned, positions, offset, seq_dim % input.ndim)
    angles = places * frequencies.astype(turned.dtype).reshape([1] * (input.ndim - 1) + [-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    x, y = (turned[..., ::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, axis=-1)
    pairs = jnp.stack([x * cos - y * sin, x * sin + y * cos], axis=-1 if interleaved else -2)
    return jnp.concatenate([pairs.reshape(turned.shape).astype(input.dtype), input[..., size:]], -1)


def rotated_size(features: int, rotary_dim: int | None, base: float) -> int:
    """How many features turn. Checks the settings."""
    if not isinstance(base, numbers.Real) or not 0 < float(base) < math.inf:
        raise ConfigError(f"base must be a finite number above 0, but got {base!r}.")
    size = features if rotary_dim is None else require_positive("rotary_dim", rotary_dim)
    if size % 2 or size > features:
        raise ConfigError(
            "Features turn in pairs, so their number (rotary_dim, by default all) must be even "
            f"and at most {features}, but got {size}."
        )
    return size


def _positions(input: Array, positions: ArrayLike | None, offset: ArrayLike, axis: int) -> Array:
    """The position of each row, in the input's rank and dtype."""
    length = input.shape[axis]
    batches = [(), (1,), input.shape[:1]] if axis else [()]
    places = jnp.arange(length) if positions is None else as_array(positions, "positions")
    shift = as_array(offset, "offset")
    if places.shape not in [(*batch, length) for batch in batches] or shift.shape not in batches:
        batched = f", or ({input.shape[0]}, {length}) and ({input.shape[0]},)" if axis else ""
        raise ShapeError(
            f"For an input {input.shape} with positions on axis {axis}, positions and offset must "
            f"have shapes ({length},) and (){batched}, but got {places.shape} and {shift.shape}."
        )
    places = jnp.atleast_2d(places).astype(input.dtype) + shift.astype(input.dtype).reshape(-1, 1)
    shape = [len(places)] + [1] * (input.ndim - 1)
    shape[axis] = length
    return places.reshape(shape)
