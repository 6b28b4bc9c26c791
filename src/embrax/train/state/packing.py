"""Holding many small arrays as a few stacks, and running leaf-by-leaf code on the stacks.

A step's cost on a model of many small layers is that of passing and launching on each array. So
the state keeps arrays of one shape in a stack. The optimiser is still traced leaf by leaf; then
the operations that it repeats for the leaves of a stack run as one `vmap`. Nothing is assumed
about the optimiser: whatever treats leaves differently, or mixes them, sees single leaves.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.tracing import as_program, is_traced


@dataclasses.dataclass(frozen=True)
class Packing:
    """For each packed array, the indices of the leaves in it. A lone leaf is not stacked."""

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, families: Sequence[Hashable | None]) -> "Packing":
        """Stacks the leaves of each family. `None` belongs to no family."""
        groups: dict[Hashable, list[int]] = {}
        for index, family in enumerate(families):
            groups.setdefault((index,) if family is None else (None, family), []).append(index)
        return cls(tuple(map(tuple, groups.values())))

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __add__(self, other: "Packing") -> "Packing":
        shift = len(self)
        return Packing(self.groups + tuple(tuple(i + shift for i in g) for g in other.groups))

    def pack(self, leaves: Sequence[Any], axis: int = 0) -> tuple[Array, ...]:
        """New arrays, which share no memory with the leaves."""
        return tuple(
            copy_array(leaves[group[0]])
            if len(group) == 1
            else _stack([leaves[i] for i in group], axis)
            for group in self.groups
        )

    def unpack(self, arrays: Sequence[Array], axis: int = 0) -> list[Array]:
        leaves: dict[int, Array] = {}
        for group, array in zip(self.groups, arrays, strict=True):
            split = _unstack if is_traced(array) else _unstack_compiled
            leaves.update(
                zip(group, split(array, axis) if len(group) > 1 else [array], strict=True)
            )
        return [leaves[index] for index in range(len(leaves))]


def _unstack(array: Array, axis: int) -> list[Array]:
    # A split transposes to one concatenation, where indexing would give a padded sum.
    return [jax.lax.squeeze(x, [axis]) for x in jax.lax.split(array, [1] * array.shape[axis], axis)]


_unstack_compiled = jax.jit(_unstack, static_argnums=1)


def _is_plain(leaf: Any) -> bool:
    """Whether NumPy can stand in for JAX, which would compile a program for each shape."""
    if not isinstance(leaf, jax.Array):
        return True
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return not (is_traced(leaf) or is_key or leaf.committed)


def copy_array(leaf: Any) -> Array:
    """A copy with a definite dtype, which donating leaves the original alone."""
    if _is_plain(leaf):
        return jax.device_put(np.array(leaf))  # type: ignore[no-any-return]
    is_weak = getattr(leaf, "weak_type", False)
    return jnp.array(leaf, dtype=leaf.dtype, copy=True) if is_weak else leaf.copy()


def _stack(leaves: list[Any], axis: int) -> Array:
    if all(map(_is_plain, leaves)):
        return jax.device_put(np.stack(leaves, axis))  # type: ignore[no-any-return]
    return jnp.stack(leaves, axis)


class _Value(NamedTuple):
    """`array[lane]`, or all of `array`. Values of one `family` are lanes of one array."""

    family: Hashable
    array: Any
    lane: int | None


def _gather(values: Sequence[_Value]) -> Array:
    """The values as one stack."""
    positions: dict[Hashable, list[int]] = {}
    for position, value in enumerate(values):
        positions.setdefault(value.family, []).append(position)
    parts = []
    for members in positions.values():
        _, array, lane = values[members[0]]
        if lane is None:
            parts.append(jnp.broadcast_to(array, (len(members), *jnp.shape(array))))
        else:
            parts.append(_take(array, [values[position].lane for position in members]))
    order = np.argsort([position for members in positions.values() for position in members])
    return _take(parts[0] if len(parts) == 1 else jnp.concatenate(parts), order.tolist())


def _take(array: Array, lanes: list[Any]) -> Array:
    return array if lanes == list(range(len(array))) else array[np.array(lanes)]


def _single(value: _Value) -> Any:
    if value.lane is None:
        return value.array
    return jax.lax.index_in_dim(value.array, value.lane, keepdims=False)


def run_packed(
    fn: Callable[[list[Array]], list[Array]],
    inputs: Packing,
    arrays: Sequence[Array],
    outputs: Packing,
) -> tuple[Array, ...]:
    """`outputs.pack(fn(inputs.unpack(arrays)))`, without taking apart what need not be."""
    if len(inputs) == len(inputs.groups):
        return tuple(fn(list(arrays)))
    values: dict[int, _Value] = {}
    for slot, (group, array) in enumerate(zip(inputs.groups, arrays, strict=True)):
        for lane, index in enumerate(group):
            values[index] = _Value(("input", slot), array, lane if len(group) > 1 else None)
    shapes = [
        jax.ShapeDtypeStruct(array.shape[lane is not None :], array.dtype)
        for _, array, lane in map(values.__getitem__, range(len(values)))
    ]
    program = as_program(jax.make_jaxpr(fn)(shapes))
    values |= {i: _Value(("constant", i), x, None) for i, x in program.constants.items()}

    # Equations that do the same thing to the same families form a batch. A batch depends only
    # on batches that were opened before it, so that order is a valid one to run them in.
    family = {index: value.family for index, value in values.items()}
    numbers: dict[Hashable, int] = {}
    batches: dict[int, list[Any]] = {}
    for equation in program.equations:
        signature = equation.kind, tuple(family[index] for index in equation.inputs)
        number = numbers.setdefault(signature, len(numbers))
        batches.setdefault(number, []).append(equation)
        family |= {index: (number, i) for i, index in enumerate(equation.outputs)}

    for batch in batches.values():
        batch.sort(key=lambda equation: [values[index].lane or 0 for index in equation.inputs])
        columns = [
            [values[i] for i in column] for column in zip(*(e.inputs for e in batch), strict=True)
        ]
        axes = tuple(0 if len({value.lane for value in x}) > 1 else None for x in columns)
        operands = [
            _gather(x) if axis == 0 else _single(x[0])
            for x, axis in zip(columns, axes, strict=True)
        ]
        results = (jax.vmap(batch[0].run, axes) if 0 in axes else batch[0].run)(*operands)
        for lane, equation in enumerate(batch):
            for index, result in zip(equation.outputs, results, strict=True):
                values[index] = _Value(family[index], result, lane if 0 in axes else None)

    found = [[values[program.outputs[index]] for index in group] for group in outputs.groups]
    return tuple(_gather(x) if len(x) > 1 else jnp.asarray(_single(x[0])) for x in found)
