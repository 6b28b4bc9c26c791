"""Folds a scaling of each channel, as BatchNorm's in inference, into the convolution before it."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp

from embrax.core.tracing import Equation, Program
from embrax.kernels.rewrite.channels_last import CONVOLUTION, Held, run_held


class Fold(NamedTuple):
    """A convolution, and the additions to each channel that lie between it and the scaling."""

    convolution: Equation
    shifts: list[Equation]


def folds_in(program: Program) -> dict[int, Fold]:
    """By the number of each product that may end one. Nothing else reads what leads to it."""
    readers = collections.defaultdict(list)
    for equation in program.equations:
        for number in equation.inputs:
            readers[number].append(equation)
    folds = {}
    for first in program.equations:
        if first.name != CONVOLUTION or first.types[0].dtype.itemsize < 4:
            continue
        shifts, (number,) = list[Equation](), first.outputs
        while len(readers[number]) == 1 and number not in program.outputs:
            (reader,) = readers[number]
            if reader.inputs[0] != number or reader.name not in ("add", "sub", "mul"):
                break
            if reader.name == "mul":
                folds[reader.outputs[0]] = Fold(first, shifts)
                break
            shifts.append(reader)
            (number,) = reader.outputs
    return folds


def folded(fold: Fold, scale: Held, values: dict[int, Held]) -> Held | None:
    """The product with `scale`, or `None` unless that and the shifts have one value a channel."""
    convolution, (result,) = fold.convolution, fold.convolution.types
    _, of_kernel, of_result = convolution.params["dimension_numbers"]
    wanted = [size if axis == of_result[1] else 1 for axis, size in enumerate(result.shape)]
    shifts = [values[equation.inputs[1]] for equation in fold.shifts]
    input, kernel = (values[number] for number in convolution.inputs)
    if any(x.shape != wanted or x.array.dtype != kernel.array.dtype for x in (scale, *shifts)):
        return None
    factors = scale.array.ravel()
    along = jax.lax.broadcast_in_dim(factors, kernel.array.shape, kernel.places(of_kernel[:1]))
    (output,) = run_held(convolution, [input, Held(kernel.array * along, kernel.last)])
    offset = jnp.zeros_like(factors)
    for equation, shift in zip(fold.shifts, shifts, strict=True):
        (offset,) = equation.run(offset, shift.array.ravel())
    offset = jax.lax.broadcast_in_dim(
        offset * factors, output.array.shape, output.places(of_result[1:2])
    )
    return Held(output.array + offset, output.last)
