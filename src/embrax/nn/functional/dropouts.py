"""Dropout of elements and of whole channels."""

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, widen
from embrax.core.checks import require_probability
from embrax.core.errors import ConfigError, ShapeError, warn
from embrax.core.numerics.random import as_key
from embrax.nn.functional.masks import keep_mask
from embrax.nn.functional.moments import channel_axis

__all__ = [
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
]

_SELU_FLOOR = -1.0507009873554805 * 1.6732632423543772


def _drop(
    input: Array,
    mask_shape: tuple[int, ...],
    p: float,
    training: bool,
    rng: Array | None,
    is_alpha: bool = False,
) -> Array:
    p = require_probability("p", p)
    if not training or p == 0:
        return input
    if rng is None:
        raise ConfigError(
            f"Dropout with p={p} needs a key in training. Pass rng=ex.next_key(self) from a "
            "forward pass, use an nn.Dropout layer, or pass training=False."
        )
    if not jnp.issubdtype(input.dtype, jnp.inexact):
        raise ShapeError(f"Dropout takes a floating input, but got dtype {input.dtype}.")
    x, keep = widen(input), keep_mask(as_key(rng), mask_shape, p)
    if is_alpha and p < 1:
        shrink = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        dropped = x * keep + jnp.where(keep, 0, x.dtype.type(_SELU_FLOOR))
        output: Array = (dropped - p * _SELU_FLOOR) * shrink
        return output.astype(input.dtype)
    scale = x.dtype.type(1 / (1 - p) if p < 1 else 0)
    # A product, so that a dropped NaN still shows.
    return (x * jnp.where(keep, scale, 0)).astype(input.dtype)


def dropout(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Array | None = None,
) -> Array:
    """In training, zeroes each element with probability `p`, and divides the rest by `1 - p`."""
    input = as_array(input)
    return _drop(input, input.shape, p, training, rng)


def drop_channels(
    input: Array, dims: int, p: float, training: bool, rng: Array | None, channels_last: bool
) -> Array:
    """Dropout with one draw for each channel of each sample, which has `dims` further axes."""
    input = as_array(input)
    if input.ndim not in (dims + 1, dims + 2):
        raise ShapeError(
            f"dropout{dims}d takes an input with {dims + 1} or {dims + 2} axes, "
            f"but got shape {input.shape}."
        )
    if dims == 2 and input.ndim == 3:
        warn(
            "As in PyTorch, dropout2d reads 3 axes as a batch of sequences, not as one image. "
            "Use dropout1d for sequences, or add a batch axis to the image."
        )
        dims = 1
    end = input.ndim - 1 if channels_last else input.ndim
    shape = (*input.shape[: end - dims], *(1,) * dims, *input.shape[end:])
    return _drop(input, shape, p, training, rng)


def dropout1d(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Array | None = None,
    channels_last: bool = False,
) -> Array:
    """`dropout` of whole channels of `(N, C, L)` or `(C, L)`."""
    return drop_channels(input, 1, p, training, rng, channels_last)


def dropout2d(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Array | None = None,
    channels_last: bool = False,
) -> Array:
    """`dropout` of whole channels of `(N, C, H, W)`."""
    return drop_channels(input, 2, p, training, rng, channels_last)


def dropout3d(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Array | None = None,
    channels_last: bool = False,
) -> Array:
    """`dropout` of whole channels of `(N, C, D, H, W)` or `(C, D, H, W)`."""
    return drop_channels(input, 3, p, training, rng, channels_last)


def alpha_dropout(
    input: Array,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    rng: Array | None = None,
) -> Array:
    """Dropout to the floor of `selu`, then the map that restores mean 0 and variance 1."""
    input = as_array(input)
    return _drop(input, input.shape, p, training, rng, is_alpha=True)


def feature_alpha_dropout(
    input: Array,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    rng: Array | None = None,
    channels_last: bool = False,
) -> Array:
    """`alpha_dropout` of whole channels of `(N, C, ...)`."""
    input = as_array(input)
    axes = 0, channel_axis(input, channels_last, 2)
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(input.shape))
    return _drop(input, shape, p, training, rng, is_alpha=True)
