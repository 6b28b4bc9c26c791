"""Keeps channels last in memory between convolutions, whatever order the model gives them.

XLA's CPU convolutions take their channels last. Around each one it transposes a channels-first
array, and it fuses the neighbouring operations into those transposes, where they are not
vectorised. So each convolution's result is left as it comes. The operations in `_RULES` follow it
with their axes renumbered, and any other gets the usual order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from embrax.core.tracing import ELEMENTWISE, Equation
from embrax.kernels.loops import native_convolution

CONVOLUTION = "conv_general_dilated"


def _order(ndim: int, last: int | None) -> list[int]:
    """The axes as they are stored."""
    return sorted(range(ndim), key=lambda axis: axis == last)


class Held(NamedTuple):
    """A value that is stored with its axis `last` moved to the end, or as it is for `None`."""

    array: Any
    last: int | None

    @property
    def order(self) -> list[int]:
        return _order(jnp.ndim(self.array), self.last)

    @property
    def shape(self) -> list[int]:
        return [size for _, size in sorted(zip(self.order, jnp.shape(self.array), strict=True))]

    def places(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.order.index, axes))

    def with_last(self, last: int | None) -> Any:
        """The array, stored in another order."""
        if last == self.last or not jnp.ndim(self.array):
            return self.array
        return lax.transpose(self.array, self.places(_order(self.array.ndim, last)))


def _held(array: Any, last: int) -> Held:
    return Held(array, None if last == array.ndim - 1 else last)


def run_held(equation: Equation, operands: list[Held]) -> list[Held]:
    name, params = equation.name, equation.params
    results = None
    if not any(any(getattr(x, "spec", ())) for x in params.values()):  # Those name axes by place.
        if name == CONVOLUTION:
            results = _convolution(equation, *operands)
        elif name in _RULES and (moved := [x for x in operands if x.last is not None]):
            results = _RULES[name](equation, operands, max(moved, key=lambda x: x.array.size))
    if results is None:
        results = [Held(x, None) for x in equation.run(*(x.with_last(None) for x in operands))]
    return results


def _convolution(equation: Equation, input: Held, kernel: Held) -> list[Held]:
    of_input, of_kernel, (batch, last, *space) = equation.params["dimension_numbers"]
    (output,) = equation.run(
        lax.transpose(input.array, input.places([of_input[0], *of_input[2:], of_input[1]])),
        lax.transpose(kernel.array, kernel.places([*of_kernel[2:], of_kernel[1], of_kernel[0]])),
        dimension_numbers=native_convolution(len(of_input)),
    )
    places = [[batch, *space, last].index(axis) for axis in _order(output.ndim, last)]
    return [_held(lax.transpose(output, places), last)]


# A rule takes the equation, its operands, and the operand whose order the results follow.
_Rule: TypeAlias = Callable[[Equation, list[Held], Any], list[Held] | None]


def _keeping_axes(*listed: str, axis: str | None = None) -> _Rule:
    """For an operation whose parameters are `listed` by axis, or name one `axis`."""

    def rule(equation: Equation, operands: list[Held], lead: Held) -> list[Held]:
        params = equation.params
        changes: dict[str, Any] = {
            name: tuple(params[name][i] for i in lead.order) for name in listed if params[name]
        }
        if axis:
            changes[axis] = lead.order.index(params[axis])
        arrays = (x.with_last(lead.last) for x in operands)
        return [Held(x, lead.last) for x in equation.run(*arrays, **changes)]

    return rule


def _dropping_axes(param: str) -> _Rule:
    """For an operation that removes the axis or axes in `param`."""

    def rule(equation: Equation, _: list[Held], input: Any) -> list[Held]:
        given = equation.params[param]
        axes = given if isinstance(given, Sequence) else [given]
        places = tuple(sorted(input.places(axes)))
        results = equation.run(input.array, **{param: places if axes is given else places[0]})
        if input.last in axes:
            return [Held(x, None) for x in results]
        return [_held(x, input.last - sum(axis < input.last for axis in axes)) for x in results]

    return rule


def _stack(equation: Equation, operands: list[Held], lead: Any) -> list[Held]:
    axis = equation.params["axis"]
    last = lead.last + (axis <= lead.last)
    place = _order(lead.array.ndim + 1, last).index(axis)
    return [_held(equation.run(*(x.with_last(lead.last) for x in operands), axis=place)[0], last)]


def _transpose(equation: Equation, _: list[Held], input: Any) -> list[Held]:
    sources = equation.params["permutation"]
    last = sources.index(input.last)
    places = input.places([sources[axis] for axis in _order(len(sources), last)])
    return [_held(lax.transpose(input.array, places), last)]


def _broadcast(equation: Equation, _: list[Held], input: Any) -> list[Held]:
    shape, targets = equation.params["shape"], equation.params["broadcast_dimensions"]
    order = _order(len(shape), targets[input.last])
    places = [order.index(targets[axis]) for axis in input.order]
    return [_held(lax.broadcast_in_dim(input.array, [shape[i] for i in order], places), order[-1])]


def _reshape(equation: Equation, _: list[Held], input: Any) -> list[Held] | None:
    """Follows the channels if they stay one whole axis."""
    old, new = input.shape, equation.params["new_sizes"]
    wanted = math.prod(old[: input.last]), old[input.last]
    for last, size in enumerate(new):
        if (math.prod(new[:last]), size) == wanted and equation.params["dimensions"] is None:
            return [_held(input.array.reshape([new[i] for i in _order(len(new), last)]), last)]
    return None


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ELEMENTWISE, _keeping_axes()),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _dropping_axes("axes")),
    "pad": _keeping_axes("padding_config"),
    "slice": _keeping_axes("start_indices", "limit_indices", "strides"),
    "concatenate": _keeping_axes(axis="dimension"),
    "split": _keeping_axes(axis="axis"),
    "squeeze": _dropping_axes("dimensions"),
    "unstack": _dropping_axes("axis"),
    "stack": _stack,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
}
