"""Which inputs each output of an interpolation reads along one axis, and with what weights."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = NDArray[Any]


class Stretch(NamedTuple):
    """One axis of `size` values becomes `outputs`. `factor` is the scale factor, if it counts."""

    size: int
    outputs: int
    factor: float | None

    def step(self, align_corners: bool = False) -> float:
        """The distance between two outputs, in inputs."""
        if align_corners:
            return (self.size - 1) / (self.outputs - 1) if self.outputs > 1 else 0.0
        return 1 / self.factor if self.factor else self.size / self.outputs


def nearest(stretch: Stretch, exact: bool) -> Table:
    """The input that each output copies. `exact` measures from the pixels' centres."""
    # PyTorch rounds in float32, which decides outputs that fall on a border between two inputs.
    places = (np.arange(stretch.outputs) + exact / 2) * float(np.float32(stretch.step()))
    return np.asarray(places, np.float32).astype(int).clip(0, stretch.size - 1)


def _triangle(distance: Table) -> Table:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(distance: Table, a: float) -> Table:
    """Keys' cubic kernel, whose slope at distance 1 is `a`."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def sampled(stretch: Stretch, mode: str, align_corners: bool) -> tuple[Table, Table]:
    """Positions and weights, `(outputs, taps)`, of the neighbours. The edge values repeat."""
    index, step = np.arange(stretch.outputs)[:, None], stretch.step(align_corners)
    centres = index * step if align_corners else (index + 0.5) * step - 0.5
    reach = 2 if mode == "bicubic" else 1
    positions = np.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)
    distance = abs(positions - centres)
    weights = _cubic(distance, -0.75) if mode == "bicubic" else _triangle(distance)
    return positions.clip(0, stretch.size - 1), weights


def filtered(stretch: Stretch, mode: str, align_corners: bool) -> tuple[Table, Table]:
    """As `sampled`, but the kernel widens when the axis shrinks, and is cut off at the edges."""
    step = stretch.step(align_corners)
    width = max(step, 1)
    reach = {"bilinear": 1, "bicubic": 2, "lanczos": 3}[mode] * width
    centres = (np.arange(stretch.outputs)[:, None] + 0.5) * step
    starts = np.maximum((centres - reach + 0.5).astype(int), 0)
    ends = np.minimum((centres + reach + 0.5).astype(int), stretch.size)
    positions = starts + np.arange((ends - starts).max())
    distance = abs(positions + 0.5 - centres) / width
    if mode == "lanczos":
        weights = np.sinc(distance) * np.sinc(distance / 3)
    else:
        weights = _cubic(distance, -0.5) if mode == "bicubic" else _triangle(distance)
    weights = weights * (positions < ends)
    return np.minimum(positions, ends - 1), weights / weights.sum(1, keepdims=True)
