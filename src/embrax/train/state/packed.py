"""What a `TrainState` holds, as the step, the strategies and the checkpoint work on it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.core.edit.query import trainable
from embrax.core.errors import ConfigError
from embrax.core.forward.apply import detach
from embrax.core.node import Node
from embrax.core.numerics.random import as_key
from embrax.core.tracing import is_traced
from embrax.train.state.optimizers import evaluation_weights, require_supported, states_in
from embrax.train.state.packing import copy_array
from embrax.train.state.structure import Structure, split_model


class Variables(NamedTuple):
    """What a strategy updates: the trained arrays, the optimiser's, the buffers, and its own."""

    weights: tuple[Array, ...]
    moments: tuple[Array, ...]
    buffers: tuple[Array, ...]
    own: dict[str, Any]


class Owner(NamedTuple):
    """The strategy that keeps arrays of its own in a state."""

    name: str
    keeps_replicas: bool


@dataclasses.dataclass(eq=False, slots=True)
class Packed:
    """A step replaces `variables`, `step` and `scaling`, and only reads `fixed` and `key`."""

    structure: Structure
    variables: Variables
    step: Array
    scaling: dict[str, Array]
    fixed: tuple[Array, ...]
    key: Array
    owner: Owner | None = None
    placed_for: object = None
    """The step for which the arrays are known to be in place."""
    is_donated: bool = False

    @classmethod
    def of(
        cls,
        model: Node,
        optimizer: Any,
        opt_state: Any,
        rng: Array,
        step: Any,
        masters: dict[str, Array] | None,
    ) -> "Packed":
        require_supported(opt_state)
        model, key = detach(model), as_key(rng)
        impl = jax.random.key_impl(key)
        structure = Structure.of(model, opt_state, optimizer, impl, masters is not None)
        parts = {name: [x.value for x in part] for name, part in split_model(model).items()}
        variables = Variables(
            weights=structure.pack(trainable(model) | (masters or {})),
            moments=structure.moment_packing.pack(jax.tree.leaves(opt_state)),
            buffers=tuple(map(copy_array, parts["buffers"])),
            own={},
        )
        fixed, data = tuple(parts["fixed"]), jax.random.key_data(key)
        return cls(structure, variables, copy_array(step), {}, fixed, data)

    @property
    def changing(self) -> tuple[Variables, Array, dict[str, Array]]:
        return self.variables, self.step, self.scaling

    @property
    def constant(self) -> tuple[tuple[Array, ...], Array]:
        return self.fixed, self.key

    def holding(
        self, changing: Sequence[Any], constant: Any, placed_for: object = None
    ) -> "Packed":
        """This state with other arrays, or with whatever stands for them."""
        variables, step, scaling = changing
        fixed, key = constant
        return Packed(self.structure, variables, step, scaling, fixed, key, self.owner, placed_for)

    def alive(self) -> "Packed":
        step = self.step
        is_deleted = isinstance(step, jax.Array) and not is_traced(step) and step.is_deleted()
        if self.is_donated or is_deleted:
            raise ConfigError(
                "This state was donated to a train step, which reused its memory. Go on with the "
                "state that the step returned (state, metrics = step(state, batch)), or build "
                "the step with donate=False."
            )
        return self

    def copy(self) -> "Packed":
        """The same state, in memory that a step may reuse."""
        copy = copy_array if self.placed_for is None else jnp.copy
        changing = jax.tree.map(copy, self.alive().changing)
        return self.holding(changing, self.constant, self.placed_for)

    @property
    def has_replicas(self) -> bool:
        """Whether the weights, moments and buffers have a leading axis of replicas."""
        return self.owner is not None and self.owner.keeps_replicas

    def merged(self, name: str) -> tuple[Array, ...]:
        """The `weights`, `moments` or `buffers` of one model, whatever the strategy."""
        arrays = getattr(self.alive().variables, name)
        if not self.has_replicas:
            return tuple(arrays)
        counters = [x.is_counter for x in self.structure.buffers] if name == "buffers" else []
        sharding = None if is_traced(self.step) else getattr(self.step, "sharding", None)
        is_spread = sharding is not None and len(sharding.device_set) > 1
        flags = tuple(counters or [False] * len(arrays))
        return tuple(_averaged(arrays, flags, sharding if is_spread else None))

    @property
    def stack_axis(self) -> int:
        """Stacks lie behind the axes that `replicate` or `vmap` put in front of every leaf."""
        return len(getattr(self.step, "shape", ()))

    def model(self, weights: Sequence[Array] | None = None) -> Any:
        """The model, with other packed weights if they are given."""
        structure, weights = self.structure, self.merged("weights") if weights is None else weights
        buffers, fixed = (list(map(local, x)) for x in (self.merged("buffers"), self.fixed))
        if structure.mastered:
            weights = list(map(jnp.astype, weights, structure.stack_dtypes))
        by_path = structure.by_path(list(map(local, weights)), self.stack_axis)
        return structure.model(by_path, buffers, fixed)

    def weights_to_evaluate(self) -> dict[str, Array]:
        """Empty, unless the optimiser trains at one point and has its result at another."""
        names = (type(x).__name__ for x in states_in(self.structure.numbered_moments))
        if "ScheduleFreeState" not in names:
            return {}
        weights = self.structure.by_path(self.merged("weights"), self.stack_axis)
        return evaluation_weights(self.opt_state(), weights)

    def model_to_evaluate(self) -> Any:
        weights = self.weights_to_evaluate()
        return self.model(self.structure.pack(weights, self.stack_axis) if weights else None)

    def masters(self) -> dict[str, Array]:
        if not self.structure.mastered:
            return {}
        weights = self.structure.by_path(list(map(local, self.merged("weights"))), self.stack_axis)
        return {path: weights[path] for path in self.structure.mastered}

    def opt_state(self) -> Any:
        packed = list(map(local, self.merged("moments")))
        arrays = self.structure.moment_packing.unpack(packed, self.stack_axis)
        return jax.tree.unflatten(self.structure.opt_structure, arrays)

    def rng(self) -> Array:
        return jax.random.wrap_key_data(local(self.key), impl=self.structure.key_impl)  # type: ignore[no-any-return]

    def cannot_continue(self, under: object) -> ConfigError:
        return ConfigError(
            f"This state holds arrays of {self.owner and self.owner.name}, which {under} cannot "
            "continue from. Go on with the same strategy and device count, or call state.replace() "
            "first, which averages any replicas and drops the rest."
        )


def local(array: Array) -> Array:
    """This process's own copy of an array that all processes hold whole."""
    if not isinstance(array, jax.Array) or is_traced(array) or array.is_fully_addressable:
        return array
    return array.addressable_data(0) if array.is_fully_replicated else array


def _average(array: Array, is_counter: bool) -> Array:
    """The mean over the leading axis, exact where replicas agree. Counters take the maximum."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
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
