"""Padding with a constant, or with the input's own values."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.arrays import as_array
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.symbolic import is_symbolic, nonempty, surely_exceeds
from embrax.kernels.window import Ints, Pairs, spread
from embrax.nn.functional.spatial import is_whole

__all__ = ["pad"]

MODES = ("constant", "reflect", "replicate", "circular")


def pad(
    input: Array, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Array:
    """Pads the last axes. `pad` is `(before, after)` of the last axis, then the one before it...

    Negative amounts crop. `mode` is `"constant"`, `"reflect"`, `"replicate"` or `"circular"`.

    >>> pad(jnp.array([[1, 2, 3]]), (2, 1), mode="reflect")
    Array([[3, 2, 1, 2, 3, 2]], dtype=int32)
    """
    input = as_array(input)
    require_choice("mode", mode, MODES)
    amounts = tuple(pad) if np.iterable(pad) else (pad,)
    if len(amounts) % 2 or not all(map(is_whole, amounts)):
        raise ConfigError(f"pad must hold pairs of whole numbers, but got {pad!r}.")
    dims = len(amounts) // 2
    if dims > input.ndim:
        raise ShapeError(
            f"pad {amounts} covers {dims} axes, but the input has shape {input.shape}."
        )
    if mode != "constant" and value is not None and value != 0:
        raise ConfigError(f"value={value} needs mode='constant', but got mode={mode!r}.")
    pairs = tuple((int(amounts[2 * i]), int(amounts[2 * i + 1])) for i in range(dims))
    axes = tuple(input.ndim - 1 - i for i in range(dims))
    return pad_axes(input, axes, pairs, mode, 0 if value is None else value)


def pad_axes(input: Array, axes: Ints, pairs: Pairs, mode: str, value: float = 0) -> Array:
    """Pads each of `axes` by its `(before, after)`."""
    if mode != "constant":
        for axis, pair in zip(axes, pairs, strict=True):
            input = _extend(input, axis, pair, mode)
        return input
    for axis, pair in zip(axes, pairs, strict=True):
        _require_left(input, axis, pair, 0, sum(min(amount, 0) for amount in pair))
    if not jnp.issubdtype(input.dtype, jnp.inexact) and isinstance(value, int | float):
        _require_held(value, input.dtype)
    config = [(before, after, 0) for before, after in spread(pairs, axes, input.ndim, (0, 0))]
    return lax.pad(input, jnp.asarray(value, input.dtype), config)


def _require_held(value: float, dtype: np.dtype[np.integer]) -> None:
    low, high = (0, 1) if dtype == jnp.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= value <= high or value != int(value):
        raise ConfigError(f"value must fit the input's dtype {dtype}, but got {value}.")


def _require_left(
    input: Array, axis: int, pair: tuple[int, int], minimum: int, change: int
) -> None:
    if surely_exceeds(minimum, input.shape[axis] + change):
        raise ShapeError(f"Padding {pair} crops too much of axis {axis} of shape {input.shape}.")


def _extend(input: Array, axis: int, pair: tuple[int, int], mode: str) -> Array:
    """Pads one axis with the input's own values."""
    cut = [max(-amount, 0) for amount in pair]
    before, after = (max(amount, 0) for amount in pair)
    shape, size = input.shape, input.shape[axis]
    _require_left(input, axis, pair, int(mode != "circular"), sum(pair))
    if mode == "circular":
        # PyTorch wraps what is left after cropping, but reflects and replicates before it crops.
        _require_left(input, axis, pair, 0, -sum(cut))
        input = lax.slice_in_dim(input, cut[0], size - cut[1], axis=axis)
        size, cut = input.shape[axis], [0, 0]
    most = {"reflect": size - 1, "circular": size, "replicate": np.inf if size != 0 else 0}[mode]
    if surely_exceeds(max(before, after), most):
        raise ShapeError(
            f"{mode.capitalize()} padding of axis {axis} of shape {shape} can be at most {most}, "
            f"but got {pair}. Use less padding or a larger input."
        )
    style = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
    if is_symbolic(size):  # jnp.pad needs to know how often the input repeats.
        places = jnp.arange(size + before + after) - before
        mirrored = (size - 1) - abs((size - 1) - abs(places))
        sources = {"reflect": mirrored, "edge": places, "wrap": places % size}[style]
        input = jnp.take(nonempty(input, [axis]), sources, axis, mode="clip")
    elif before or after:
        input = jnp.pad(input, spread([(before, after)], (axis,), input.ndim, (0, 0)), style)
    return lax.slice_in_dim(input, cut[0], input.shape[axis] - cut[1], axis=axis)
