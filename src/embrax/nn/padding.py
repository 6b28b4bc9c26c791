"""Padding layers.

`padding` is one number for every side, or `(left, right, top, bottom, front, back)` as far as
the layer has axes. Negative amounts crop.
"""

import numbers
from typing import ClassVar

import numpy as np
from jax import Array

from embrax.core.arrays import as_array
from embrax.core.errors import ConfigError
from embrax.core.module.base import Module, WritesInit
from embrax.kernels.window import Ints
from embrax.nn.functional.padding import pad
from embrax.nn.functional.spatial import Size, is_whole, per_axis, spatial_axes

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _Pad(Module, metaclass=WritesInit):
    _dims: ClassVar[int]
    _mode: ClassVar[str]

    padding: Ints

    def __init__(self, padding: Size) -> None:
        sides = 2 * self._dims
        amounts = per_axis(padding, 1 if np.iterable(padding) else sides)
        # As in PyTorch, constant padding takes pairs for any number of axes.
        fits = len(amounts) % 2 == 0 if self._mode == "constant" else len(amounts) == sides
        if not fits or not all(map(is_whole, amounts)):
            raise ConfigError(
                f"padding must be a whole number, or a sequence of {sides}, but got {padding!r}."
            )
        self.padding = tuple(map(int, amounts))

    def __call__(self, input: Array) -> Array:
        input = as_array(input)
        spatial_axes(input, self._dims)
        return pad(input, self.padding, self._mode)


class _ConstantPad(_Pad):
    _mode = "constant"

    value: float

    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        if not isinstance(value, numbers.Real):
            raise ConfigError(f"value must be a number, but got {value!r}.")
        self.value = value.item() if isinstance(value, np.generic) else value

    def __call__(self, input: Array) -> Array:
        return pad(input, self.padding, self._mode, self.value)


class _ZeroPad(_ConstantPad):
    def __init__(self, padding: Size) -> None:
        super().__init__(padding, 0.0)


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`."""

    _dims = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`."""

    _dims = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`."""

    _dims = 3


class ZeroPad1d(_ZeroPad, ConstantPad1d):
    """Pads the last axis with zeros."""


class ZeroPad2d(_ZeroPad, ConstantPad2d):
    """Pads the last two axes with zeros."""


class ZeroPad3d(_ZeroPad, ConstantPad3d):
    """Pads the last three axes with zeros."""


class ReflectionPad1d(_Pad):
    """Pads the last axis with a mirror image that leaves out the edge."""

    _dims, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with a mirror image that leaves out the edge."""

    _dims, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes with a mirror image that leaves out the edge."""

    _dims, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis by repeating the edge."""

    _dims, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes by repeating the edge."""

    _dims, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes by repeating the edge."""

    _dims, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis with values from the other end."""

    _dims, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes with values from the other end."""

    _dims, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes with values from the other end."""

    _dims, _mode = 3, "circular"
