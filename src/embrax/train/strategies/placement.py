"""Putting a state on a strategy's devices, with the arrays that the strategy keeps in it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from embrax.core.errors import ConfigError, warn
from embrax.core.forward.replicas import SPLIT_AXES
from embrax.core.processes import checksum, exchange
from embrax.core.tracing import is_top_level
from embrax.parallel.devices import described, put
from embrax.train.arrays import Packed, Variables, pack, unpack
from embrax.train.optimizers import behaviour_of
from embrax.train.packing import Packing, path_among
from embrax.train.state import TrainState, cannot_continue
from embrax.train.strategies.protocol import Strategy
from embrax.train.structure import Owner, Structure


def _opt_shapes(structure: Structure, packed: Packed) -> Any:
    moments = tuple(map(described, packed.variables.moments))
    return jax.eval_shape(structure.packing.unpack_moments, moments)


def shardings(strategy: Strategy, structure: Structure, packed: Packed) -> Packed:
    """Where each array of a state lives."""
    specs, whole = strategy.partitions(structure.outline), PartitionSpec()

    def of_moment(keys: Any, array: Any) -> PartitionSpec:
        path = path_among(keys, specs)
        is_alike = path is not None and structure.arrays[path].shape == array.shape
        return specs[path] if path and is_alike else strategy.partition(path or "", array.shape)

    trained: Any
    if structure.has_replicas:
        trained = jax.tree.map(lambda _: PartitionSpec(strategy.batch_axes), packed.variables[:3])
    else:
        moments = jax.tree.map_with_path(of_moment, _opt_shapes(structure, packed))
        packing, buffers = structure.packing, (whole,) * len(structure.buffers)
        trained = packing.pack(specs), packing.pack_moments(moments), buffers
    own = jax.tree.map(lambda x: strategy.partition_own(x.shape), packed.variables.own)
    rest: Any = (
        whole,
        dict.fromkeys(packed.scaling, whole),
        tuple(map(specs.get, structure.fixed)),
        whole,
    )
    layout = Packed(Variables._make((*trained, own)), *rest)
    return jax.tree.map(functools.partial(NamedSharding, strategy.mesh), layout)  # type: ignore[no-any-return]


def _regrouped(state: TrainState, strategy: Strategy, abstractly: bool) -> tuple[Structure, Packed]:
    """The state, packed so that `strategy` can give each array a place of its own."""
    old, packed = state.structure, state.packed
    if old.has_replicas or strategy.keeps_replicas:
        return old, packed
    places = strategy.partitions(old.outline)
    new = old.but(packing=Packing.of(old.outline, _opt_shapes(old, packed), places))
    if new is old:
        return old, packed

    def repack(packed: Packed) -> Packed:
        return pack(new, unpack(old, packed, False))

    return new, jax.eval_shape(repack, packed) if abstractly else repack(packed)


def _started(strategy: Strategy, variables: Variables) -> Variables:
    own = strategy.init(variables.weights)
    if not isinstance(own, dict):
        raise ConfigError(f"{type(strategy).__name__}.init must return a dict, but gave {own!r}.")
    if strategy.keeps_replicas:
        count = strategy.num_devices
        variables = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), variables)
    return variables._replace(own=own)


def _outline(tree: Any) -> Any:
    return jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)]


def _owned(structure: Structure, packed: Packed, strategy: Strategy) -> tuple[Structure, Packed]:
    """The state as `strategy` holds it, with shapes in place of the variables."""

    def start(variables: Variables) -> Variables:
        plain = variables._replace(own={})
        return _started(
            strategy, jax.tree.map(lambda x: x[0] if structure.has_replicas else x, plain)
        )

    wanted = jax.eval_shape(start, jax.tree.map(described, packed.variables))
    keeps = wanted.own or strategy.keeps_replicas
    owner = Owner(type(strategy).__name__, strategy.keeps_replicas) if keeps else None
    if structure.owner and (structure.owner, _outline(packed.variables)) != (
        owner,
        _outline(wanted),
    ):
        raise cannot_continue(structure, f"this {type(strategy).__name__}")
    return structure.but(owner=owner), packed._replace(variables=wanted)


def describe_state(state: TrainState, strategy: Strategy | None) -> TrainState:
    """The shapes and places that `place_state` gives."""
    if strategy is None:
        return TrainState(place_state(state, None).structure, jax.tree.map(described, state.packed))
    structure, packed = _owned(*_regrouped(state, strategy, True), strategy)
    return TrainState(
        structure, jax.tree.map(described, packed, shardings(strategy, structure, packed))
    )


def place_state(state: TrainState, strategy: Strategy | None) -> TrainState:
    """The state as `strategy` needs it. The result may share memory with `state`."""
    if strategy is None:
        if state.structure.owner is not None:
            raise cannot_continue(state.structure, "a step without a strategy")
        return TrainState(state.structure, state.packed, state)
    if state.placed_for is None and state.structure.owner is None and is_top_level():
        arrays = state.arrays(as_tensors=True)
        warn_of_undone_splits(strategy, state.structure.outline, arrays.weights | arrays.fixed)
    structure, packed = _regrouped(state, strategy, False)
    wanted, shapes = _owned(structure, packed, strategy)
    if strategy.mesh.is_multi_process:
        exchange(
            "starting to train",
            model=structure.description,
            optimiser_settings=[f"{x:.3g}" for x in behaviour_of(structure)],
            step_count=int(state.step),
            weights_and_optimiser_checksum=checksum((packed.changing, packed.fixed)),
            random_key_or_seed=np.asarray(jax.random.key_data(state.rng)),
        )
    packed = jax.tree.map(put, packed, shardings(strategy, structure, packed))
    if structure.owner != wanted.owner:
        places = shardings(strategy, wanted, shapes).variables
        start = jax.jit(functools.partial(_started, strategy), out_shardings=places)
        packed = packed._replace(variables=start(packed.variables))
    return TrainState(wanted, packed, state)


def warn_of_undone_splits(strategy: Strategy, model: Any, arrays: Mapping[str, Any]) -> None:
    """Says so if an array that the user split by hand is about to be placed otherwise."""
    specs = strategy.partitions(model)
    for path, array in arrays.items():
        old, spec = getattr(array, "sharding", None), specs[path]
        if not isinstance(old, NamedSharding) or old.mesh.axis_names == SPLIT_AXES:
            continue
        new = NamedSharding(strategy.mesh, spec)
        if not (old.is_fully_replicated or old.is_equivalent_to(new, len(array.shape))):
            warn(
                f"{path} has the sharding {old.spec}, which {type(strategy).__name__} replaces "
                f"with {spec}. To keep your own, pass no strategy, or say it with "
                "ex.Sharded(tensor=..., rules=...). To accept this, call strategy.place(model)."
            )
            return
