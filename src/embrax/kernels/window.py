"""The geometry of a sliding window, which convolutions, pools and their tuned forms share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from embrax.core.errors import ShapeError
from embrax.core.symbolic import is_symbolic, surely_exceeds

Ints: TypeAlias = tuple[int, ...]
Pairs: TypeAlias = tuple[tuple[int, int], ...]


def sizes_of(input: Array | np.ndarray, axes: Ints) -> Ints:
    return tuple(input.shape[axis] for axis in axes)


def spread(values: Sequence[Any], axes: Ints, ndim: int, rest: Any) -> tuple[Any, ...]:
    """One item for each of `ndim` axes: `values` on `axes`, and `rest` on the others."""
    given = dict(zip(axes, values, strict=True))
    return tuple(given.get(axis, rest) for axis in range(ndim))


class Window(NamedTuple):
    """A window that slides along `axes`. Every field has one item for each of them."""

    axes: Ints
    kernel: Ints
    stride: Ints
    dilation: Ints
    padding: Pairs

    @property
    def spans(self) -> Ints:
        """How far the window reaches, gaps included."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.kernel)

    @property
    def channel_axis(self) -> int:
        """Where the channels of a batched input are."""
        return 1 if self.axes[0] == 2 else self.axes[-1] + 1

    def counts(self, sizes: Ints) -> Ints:
        """The number of places that the window takes along axes of these sizes."""
        along = zip(sizes, self.padding, self.spans, self.stride, strict=True)
        return tuple((size + sum(pad) - span) // step + 1 for size, pad, span, step in along)

    def require_fit(self, input: Array | np.ndarray) -> None:
        sizes = sizes_of(input, self.axes)
        if any(surely_exceeds(1, count) for count in self.counts(sizes)):
            padded = tuple(size + sum(pad) for size, pad in zip(sizes, self.padding, strict=True))
            raise ShapeError(
                f"The kernel spans {self.spans}, but the input of shape {input.shape} has only "
                f"{padded} with its padding. Use a larger input or padding, or a smaller kernel."
            )

    def trimmed(self, sizes: Ints) -> "Window":
        """A pool's window, without what lies past the input wherever it takes one place only."""
        if is_symbolic(*sizes):
            return self
        kernel, padding = list(self.kernel), list(self.padding)
        for i, (size, count) in enumerate(zip(sizes, self.counts(sizes), strict=True)):
            before, gap = padding[i][0], self.dilation[i]
            if count == 1 and self.spans[i] > size + before:
                kernel[i], padding[i] = (size + before - 1) // gap + 1, (before, 0)
        stride = (
            max(1, min(step, size + sum(pad)))
            for step, size, pad in zip(self.stride, sizes, padding, strict=True)
        )
        new = self._replace(kernel=tuple(kernel), padding=tuple(padding), stride=tuple(stride))
        return new if new.counts(sizes) == self.counts(sizes) else self

    def taps(self) -> Iterator[Ints]:
        """The positions within the kernel, in row-major order."""
        return itertools.product(*map(range, self.kernel))

    def reduce(self, operand: Any, start: Any, combine: Any, ndim: int) -> Any:
        """`lax.reduce_window` with this window."""
        return lax.reduce_window(
            operand,
            start,
            combine,
            spread(self.kernel, self.axes, ndim, 1),
            spread(self.stride, self.axes, ndim, 1),
            spread(self.padding, self.axes, ndim, (0, 0)),
            window_dilation=spread(self.dilation, self.axes, ndim, 1),
        )


def lowest(dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """The value that no maximum is below."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(np.iinfo(dtype).min, dtype)
    raise ShapeError(f"The input must be floating or integer, but got {dtype}.")
