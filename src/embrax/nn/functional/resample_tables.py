"""Which inputs each output of an interpolation reads along one axis, and with what weights."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.symbolic import numpy_for

Table: TypeAlias = Any
"""A NumPy array, or for symbolic sizes a JAX array."""


class Stretch(NamedTuple):
    """One axis of `size` values becomes `outputs`. `factor` is the scale factor, if one is given.

    It does not count where `outputs` is one of the `forgetting` multiples of `size`.
    """

    size: int
    outputs: int
    factor: float | None
    forgetting: tuple[int, ...] = ()

    @property
    def xp(self) -> Any:
        return numpy_for(self.size, self.outputs)

    def step(self, align_corners: bool = False) -> Any:
        """The distance between two outputs, in inputs."""
        xp = self.xp
        size, outputs = xp.asarray(self.size), xp.asarray(self.outputs)
        if xp is jnp:  # XLA would multiply by a known divisor's inverse, which rounds twice.
            size, outputs = jax.lax.optimization_barrier((size * 1.0, outputs * 1.0))
        if align_corners:
            return (size - 1) / xp.maximum(outputs - 1, 1) * (outputs > 1)
        is_forgotten = (outputs == size * xp.array(self.forgetting)).any()
        return (
            xp.where(is_forgotten, size / outputs, 1 / self.factor)
            if self.factor
            else size / outputs
        )


def nearest(stretch: Stretch, exact: bool) -> Table:
    """The input that each output copies. `exact` measures from the pixels' centres."""
    # PyTorch rounds in float32, which decides outputs that fall on a border between two inputs.
    places = (stretch.xp.arange(stretch.outputs) + exact / 2) * stretch.step().astype(np.float32)
    return places.astype(np.float32).astype(int).clip(0, stretch.size - 1)


def _triangle(distance: Table) -> Table:
    return (1 - distance).clip(0)


def _cubic(distance: Table, a: float) -> Table:
    """Keys' cubic kernel, whose slope at distance 1 is `a`."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return near * (distance < 1) + far * ((distance >= 1) & (distance < 2))


def sampled(stretch: Stretch, mode: str, align_corners: bool) -> tuple[Table, Table]:
    """Positions and weights, `(outputs, taps)`, of the neighbours. The edge values repeat."""
    index, step = stretch.xp.arange(stretch.outputs)[:, None], stretch.step(align_corners)
    centres = index * step if align_corners else (index + 0.5) * step - 0.5
    reach = 2 if mode == "bicubic" else 1
    positions = stretch.xp.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)[None]
    distance = abs(positions - centres)
    weights = _cubic(distance, -0.75) if mode == "bicubic" else _triangle(distance)
    return positions.clip(0, stretch.size - 1), weights


def filtered(stretch: Stretch, mode: str, align_corners: bool) -> tuple[Table, Table]:
    """As `sampled`, but the kernel widens when the axis shrinks, and is cut off at the edges."""
    xp, step = stretch.xp, stretch.step(align_corners)
    width, lobes = xp.maximum(step, 1), {"bilinear": 1, "bicubic": 2, "lanczos": 3}[mode]
    centres = (xp.arange(stretch.outputs)[:, None] + 0.5) * step
    starts = xp.maximum((centres - lobes * width + 0.5).astype(int), 0)
    ends = xp.minimum((centres + lobes * width + 0.5).astype(int), stretch.size)
    widest_step = stretch.size // jax.core.max_dim(stretch.outputs - 1, 1) + 1
    taps = (ends - starts).max() if xp is np else 2 * lobes * widest_step + 1
    positions = starts + xp.arange(taps)[None]
    distance = abs(positions + 0.5 - centres) / width
    if mode == "lanczos":
        weights = xp.sinc(distance) * xp.sinc(distance / 3)
    else:
        weights = _cubic(distance, -0.5) if mode == "bicubic" else _triangle(distance)
    weights = weights * (positions < ends)
    return xp.minimum(positions, ends - 1), weights / weights.sum(1, keepdims=True)
