"""A state's arrays in their two forms: by path, and packed for the step."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import is_key, widen
from embrax.core.tracing import is_traced
from embrax.train.packing import Tensor, copy_array
from embrax.train.structure import Structure


class Arrays(NamedTuple):
    """By path. Under `LocalSGD` the first three have a leading axis of replicas.

    Attributes:
        weights: The trained arrays, or their float32 masters.
        strategy: What a strategy keeps, such as a queue of gradients.
        scaling: The loss scale of float16.
        fixed: Frozen arrays and constants.
    """

    weights: dict[str, Any]
    opt_state: Any
    buffers: dict[str, Any]
    strategy: dict[str, Any]
    step: Any
    scaling: dict[str, Any]
    fixed: dict[str, Any]
    key: Any


class Variables(NamedTuple):
    """What a strategy updates: the trained arrays, the optimiser's, the buffers, and its own."""

    weights: tuple[Array, ...]
    moments: tuple[Array, ...]
    buffers: tuple[Array, ...]
    own: dict[str, Any]


class Packed(NamedTuple):
    """The same arrays in flat tuples, so that a step walks no modules."""

    variables: Variables
    step: Array
    scaling: dict[str, Array]
    fixed: tuple[Array, ...]
    key: Array

    @property
    def changing(self) -> tuple[Any, ...]:
        """What a step replaces."""
        return self[:3]

    @property
    def constant(self) -> tuple[Any, ...]:
        return self[3:]

    @property
    def member_axes(self) -> int:
        """How many axes `replicate` or `vmap` has put in front of every array."""
        return len(getattr(self.step, "shape", ()))


def pack(structure: Structure, arrays: Arrays) -> Packed:
    """What a step changes is copied, so that it can be donated."""
    packing, axis = structure.packing, jnp.ndim(arrays.step) + structure.has_replicas
    first_ndim = next((len(structure.arrays[path].shape) for path in structure.weights), 0)
    variables = Variables(
        packing.pack(arrays.weights, axis),
        packing.pack_moments(arrays.opt_state, axis),
        tuple(copy_array(arrays.buffers[path]) for path in structure.buffers),
        packing.pack_inside(arrays.strategy, first_ndim),
    )
    step, scaling = jax.tree.map(copy_array, (arrays.step, arrays.scaling))
    fixed = tuple(arrays.fixed[path] for path in structure.fixed)
    return Packed(variables, step, scaling, fixed, arrays.key)


def unpack(structure: Structure, packed: Packed, as_tensors: bool) -> Arrays:
    packing, axis = structure.packing, packed.member_axes + structure.has_replicas
    weights, moments, buffers, own = packed.variables
    rest = (
        dict(zip(structure.buffers, buffers, strict=True)),
        packing.unpack_inside(own, weights, axis),
        packed.step,
        packed.scaling,
        dict(zip(structure.fixed, packed.fixed, strict=True)),
        packed.key,
    )
    arrays = Arrays(
        packing.unpack(weights, axis, as_tensors),
        packing.unpack_moments(moments, axis, as_tensors),
        *(jax.tree.map(Tensor.of, rest) if as_tensors else rest),
    )
    constant = functools.partial(dataclasses.replace, is_constant=True)
    return arrays._replace(fixed=jax.tree.map(constant, arrays.fixed)) if as_tensors else arrays


def averaged(structure: Structure, packed: Packed, name: str) -> tuple[Array, ...]:
    """One of the `Variables` without its axis of replicas, if it has one."""
    arrays = tuple(getattr(packed.variables, name))
    if not structure.has_replicas:
        return arrays
    counters = [structure.arrays[x].is_counter for x in structure.buffers if name == "buffers"]
    sharding = None if is_traced(packed.step) else getattr(packed.step, "sharding", None)
    is_spread = sharding is not None and len(sharding.device_set) > 1
    flags = tuple(counters or [False] * len(arrays))
    return tuple(_averaged(arrays, flags, sharding if is_spread else None))


def _average(array: Array, is_counter: bool) -> Array:
    """The mean over the leading axis, exact where replicas agree. Counters take the maximum."""
    if is_key(array):
        return array[0]
    if is_counter or not jnp.issubdtype(array.dtype, jnp.inexact):
        return array.max(0)
    wide = widen(array)
    offsets = jnp.where(wide == wide[:1], 0, wide - wide[:1])
    return (wide[0] + offsets.mean(0)).astype(array.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _averaged(arrays: tuple[Array, ...], counters: tuple[bool, ...], sharding: Any) -> Any:
    means = tuple(map(_average, arrays, counters))
    return means if sharding is None else jax.lax.with_sharding_constraint(means, sharding)
