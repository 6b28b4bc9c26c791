"""Holding many like arrays as a few stacks. No other file knows which arrays share one.

A step's cost on a model of many small layers is that of passing and launching on each array. So a
state is *packed*: arrays of one shape lie in one stack, each in a *lane* of it. The optimiser is
still traced array by array; then the operations that it repeats for a stack run as one `vmap`.
Nothing is assumed about it: whatever treats arrays differently, or mixes them, sees single ones.

A user's own Orbax call stores the packed arrays, so a change of the rules here needs a migration.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from embrax.core.arrays import is_array, is_key
from embrax.core.node import Node, leaves, modules, repeats_children
from embrax.core.paths import is_under
from embrax.core.processes import to_host
from embrax.core.tracing import as_program, is_traced

_SMALL = 4096  # Above this many values, copying in and out of a stack costs more than it saves.
_FEW = 4
_take_lane = jax.jit(jax.lax.dynamic_index_in_dim, static_argnums=(2, 3))


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """One array of a state, which is taken out of its `source` and cast only when it is needed."""

    source: Any
    dtype: Any
    lane: int | None = None
    axis: int = 0
    is_constant: bool = False
    """Whether no step reuses the source's memory."""

    @classmethod
    def of(cls, array: Any, lane: int | None = None, axis: int = 0) -> "Tensor":
        array = jax.random.key_data(array) if is_key(array) else array
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        return cls(array, array.dtype, lane, axis)

    def _without_lanes(self, axes: Any) -> tuple[Any, ...]:
        return tuple(x for i, x in enumerate(axes) if self.lane is None or i != self.axis)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._without_lanes(self.source.shape)

    @property
    def sharding(self) -> Any:
        """Where the array lives, or `None` if JAX is free to choose."""
        held = self.source.sharding if getattr(self.source, "committed", False) else None
        if isinstance(held, NamedSharding):
            return held.update(spec=PartitionSpec(*self._without_lanes(held.spec)))
        return held

    def taken(self) -> Any:
        """The array where its source is, in the source's dtype."""
        if self.lane is None:
            return self.source
        if isinstance(self.source, jax.Array):
            return _take_lane(self.source, np.int32(self.lane), self.axis, False)
        return self.source[(slice(None),) * self.axis + (self.lane,)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(to_host(self.taken()), self.dtype)


@dataclasses.dataclass(frozen=True)
class _Stacks:
    """For each packed array, the indices of the arrays in it. A lone one is not stacked."""

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, families: Sequence[Hashable | None], ranks: Sequence[int]) -> "_Stacks":
        """Stacks the arrays of each family in the order of their ranks. `None` is no family."""
        groups: dict[Hashable, list[int]] = {}
        for index, family in enumerate(families):
            groups.setdefault((index,) if family is None else (None, family), []).append(index)
        return cls(tuple(tuple(sorted(x, key=ranks.__getitem__)) for x in groups.values()))

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __add__(self, other: "_Stacks") -> "_Stacks":
        shift = len(self)
        return _Stacks(self.groups + tuple(tuple(i + shift for i in g) for g in other.groups))

    def pack(self, arrays: Sequence[Any], axis: int) -> tuple[Any, ...]:
        return tuple(_stack([arrays[i] for i in group], axis) for group in self.groups)

    def unpack(self, packed: Sequence[Any], axis: int, as_tensors: bool) -> list[Any]:
        found: dict[int, Any] = {}
        for group, array in zip(self.groups, packed, strict=True):
            if len(group) == 1:
                lanes: Any = [Tensor.of(array) if as_tensors else array]
            elif as_tensors:
                whole = Tensor.of(array, axis=axis)
                lanes = [dataclasses.replace(whole, lane=lane) for lane in range(len(group))]
            else:
                lanes = (_unstack if is_traced(array) else _unstack_compiled)(array, axis)
            found.update(zip(group, lanes, strict=True))
        return [found[index] for index in range(len(found))]


@dataclasses.dataclass(frozen=True)
class Packing:
    """Turns the trained arrays by path, and the optimiser's state, into flat tuples and back.

    `pack` gives new arrays, and also takes `PartitionSpec`s. `axis` counts the leading axes of
    replicas or of an ensemble's members, behind which the lanes lie.
    """

    paths: tuple[str, ...]
    opt_structure: Any
    _weights: _Stacks
    _moments: _Stacks

    @classmethod
    def of(cls, model: Node, opt_state: Any, places: Mapping[str, Hashable]) -> "Packing":
        """Arrays with different `places` never share a stack."""
        stacks = [path for path, node in modules(model) if repeats_children(node)]
        kinds: dict[str, Any] = {}
        for path, value, *_ in (leaf for leaf in leaves(model) if leaf.trainable):
            home = next((stack for stack in stacks if is_under(path, stack)), None)
            role = home is not None and (home, path[len(home) :].lstrip(".").partition(".")[2])
            kinds[path] = role, value.shape, value.dtype
        counts = collections.Counter(kinds.values())
        families = {
            path: (kind, places[path])
            for path, kind in kinds.items()
            if kind[0] or (counts[kind] >= _FEW and math.prod(kind[1]) <= _SMALL)
        }
        # An optimiser's array is stacked as the weight that it is filed under, in the same lane.
        rank_of, moments, ranks = {path: i for i, path in enumerate(kinds)}, list[Any](), []
        for keys, x in jax.tree.leaves_with_path(opt_state):
            own = path_among(keys, families)
            others = tuple(None if getattr(key, "key", None) == own else key for key in keys)
            moments.append(own and (families[own], others, jnp.shape(x), jnp.result_type(x)))
            ranks.append(rank_of[own] if own else -1)
        weights = _Stacks.of(list(map(families.get, kinds)), range(len(kinds)))
        return cls(tuple(kinds), jax.tree.structure(opt_state), weights, _Stacks.of(moments, ranks))

    def pack(self, by_path: Mapping[str, Any], axis: int = 0) -> tuple[Any, ...]:
        return self._weights.pack([by_path[path] for path in self.paths], axis)

    def unpack(self, packed: Any, axis: int = 0, as_tensors: bool = False) -> dict[str, Any]:
        return dict(zip(self.paths, self._weights.unpack(packed, axis, as_tensors), strict=True))

    def first_paths(self) -> list[str]:
        """For each packed weight, a path that stands for it: all in it have one dtype and place."""
        return [self.paths[group[0]] for group in self._weights.groups]

    def pack_moments(self, opt_state: Any, axis: int = 0) -> tuple[Any, ...]:
        return self._moments.pack(jax.tree.leaves(opt_state), axis)

    def unpack_moments(self, packed: Any, axis: int = 0, as_tensors: bool = False) -> Any:
        return self.opt_structure.unflatten(self._moments.unpack(packed, axis, as_tensors))

    def moment(self, packed: Any, index: int, axis: int) -> Array:
        """A copy of the optimiser's array with that index, without unpacking the others."""
        at, group = next(x for x in enumerate(self._moments.groups) if index in x[1])
        return (
            jnp.take(packed[at], group.index(index), axis)
            if len(group) > 1
            else jnp.copy(packed[at])
        )

    def unpack_inside(self, tree: Any, weights: Sequence[Array], axis: int) -> Any:
        """A strategy's arrays, with `{"": by path}` for each tuple shaped as the `weights` are."""
        shapes = [x.shape[axis:] for x in weights]

        def lead(items: Any) -> int | None:
            if type(items) is not tuple or len(items) != len(shapes) or not items:
                return None
            count = max(0, items[0].ndim - len(shapes[0])) if all(map(is_array, items)) else -1
            return count if count >= 0 and [x.shape[count:] for x in items] == shapes else None

        def unpack(item: Any) -> Any:
            return item if (count := lead(item)) is None else {"": self.unpack(item, count)}

        return jax.tree.map(unpack, tree, is_leaf=lambda x: lead(x) is not None)

    def pack_inside(self, tree: Any, first_ndim: int) -> Any:
        """Undoes `unpack_inside`. `first_ndim` is that of the first weight in the model."""

        def pack(item: Any) -> Any:
            if is_array(item):
                return copy_array(item)
            return self.pack(item[""], item[""][self.paths[0]].ndim - first_ndim)

        return jax.tree.map(pack, tree, is_leaf=lambda x: type(x) is dict and "" in x)

    def run(self, update: Callable[..., Any], grads: Any, moments: Any, weights: Any) -> Any:
        """An optimiser's `update(grads, opt_state, params)`, on packed arrays."""
        count = len(self.paths)

        def array_by_array(arrays: list[Array]) -> list[Array]:
            params, gradient = (
                dict(zip(self.paths, arrays[start : start + count], strict=True))
                for start in (0, count)
            )
            opt_state = self.opt_structure.unflatten(arrays[2 * count :])
            updates, opt_state = update(gradient, opt_state, params)
            return [*(updates[path] for path in self.paths), *jax.tree.leaves(opt_state)]

        outputs, arrays = self._weights + self._moments, [*weights, *grads, *moments]
        results = _run_stacked(array_by_array, self._weights + outputs, arrays, outputs)
        return results[: len(weights)], results[len(weights) :]


def path_among(keys: Sequence[Any], paths: Mapping[str, Any]) -> str | None:
    """The weight's path, if any, that an optimiser's array with this key path is filed under."""
    return next((key.key for key in keys if getattr(key, "key", None) in paths), None)


def _unstack(array: Array, axis: int) -> list[Array]:
    # A split transposes to one concatenation, where indexing would give a padded sum.
    return [jax.lax.squeeze(x, [axis]) for x in jax.lax.split(array, [1] * array.shape[axis], axis)]


_unstack_compiled = jax.jit(_unstack, static_argnums=1)


def _is_plain(leaf: Any) -> bool:
    """Whether NumPy can stand in for JAX, which would compile a program for each shape."""
    if not isinstance(leaf, jax.Array):
        return True
    return not (is_traced(leaf) or is_key(leaf) or leaf.committed)


def copy_array(leaf: Any) -> Array:
    """A copy with a definite dtype, which donating leaves the original alone."""
    if _is_plain(leaf):
        return jax.device_put(np.array(leaf))  # type: ignore[no-any-return]
    is_weak = getattr(leaf, "weak_type", False)
    return jnp.array(leaf, dtype=leaf.dtype, copy=True) if is_weak else leaf.copy()


def _stack(leaves: list[Any], axis: int) -> Any:
    if isinstance(spec := leaves[0], PartitionSpec):
        return PartitionSpec(None, *spec) if len(leaves) > 1 and len(spec) else spec
    if len(leaves) == 1:
        return copy_array(leaves[0])
    if all(map(_is_plain, leaves)):
        return jax.device_put(np.stack(leaves, axis))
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


def _run_stacked(
    fn: Callable[[list[Array]], list[Array]],
    inputs: _Stacks,
    arrays: Sequence[Array],
    outputs: _Stacks,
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
