"""Putting a state on a strategy's devices, with the arrays that the strategy keeps in it."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from embrax.core.errors import ConfigError, warn
from embrax.core.forward.replicas import SPLIT_AXES
from embrax.core.processes import checksum, exchange
from embrax.core.tracing import is_traced
from embrax.parallel.devices import described, put
from embrax.train.state.packed import Owner, Packed, Variables, local
from embrax.train.state.packing import Packing
from embrax.train.strategies.protocol import Strategy


def shardings(strategy: Strategy, state: Packed) -> tuple[Any, Any]:
    """Where the `changing` and the `constant` arrays of a state live."""
    structure, variables = state.structure, state.variables
    specs, whole = strategy.partitions(structure.outline()), PartitionSpec()
    shapes = {entry.path: entry.shape for entry in structure.weights}

    def packed(packing: Packing, paths: Sequence[str], arrays: Any) -> tuple[Any, ...]:
        found = []
        for group, array in zip(packing.groups, arrays, strict=True):
            lead = [None] * (len(group) > 1)
            shape, own = array.shape[len(lead) :], [paths[index] for index in group]
            agreed = {specs[path] if shapes.get(path) == shape else None for path in own}
            spec = agreed.pop() if len(agreed) == 1 else None
            spec = strategy.partition(own[0], shape) if spec is None else spec
            found.append(PartitionSpec(*lead, *spec) if len(spec) else whole)
        return tuple(found)

    trained: Any
    if state.has_replicas:
        trained = jax.tree.map(lambda _: PartitionSpec(strategy.batch_axes), variables[:3])
    else:
        trained = (
            packed(structure.weight_packing, list(shapes), variables.weights),
            packed(structure.moment_packing, structure.moment_paths, variables.moments),
            (whole,) * len(variables.buffers),
        )
    own = jax.tree.map(lambda x: strategy.partition_own(x.shape), variables.own)
    changing = Variables._make((*trained, own)), whole, dict.fromkeys(state.scaling, whole)
    constant = tuple(specs[entry.path] for entry in structure.fixed), whole
    return jax.tree.map(functools.partial(NamedSharding, strategy.mesh), (changing, constant))  # type: ignore[no-any-return]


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


def _owned(state: Packed, strategy: Strategy | None) -> Packed:
    """The state as `strategy` holds it, with shapes in place of the variables."""
    if strategy is None:
        if state.owner is not None:
            raise state.cannot_continue("a step without a strategy")
        return state

    def start(variables: Variables) -> Variables:
        one = jax.tree.map(lambda x: x[0] if state.has_replicas else x, variables._replace(own={}))
        return _started(strategy, one)

    wanted = jax.eval_shape(start, jax.tree.map(described, state.variables))
    keeps = wanted.own or strategy.keeps_replicas
    owner = Owner(type(strategy).__name__, strategy.keeps_replicas) if keeps else None
    if state.owner and (state.owner, _outline(state.variables)) != (owner, _outline(wanted)):
        raise state.cannot_continue(f"this {type(strategy).__name__}")
    return dataclasses.replace(state, variables=wanted, owner=owner)


def describe_state(state: Packed, strategy: Strategy | None) -> Packed:
    """The shapes and places that `place_state` gives."""
    state = _owned(state, strategy)
    layout = () if strategy is None else (shardings(strategy, state),)
    return state.holding(*jax.tree.map(described, (state.changing, state.constant), *layout))


def place_state(state: Packed, strategy: Strategy | None) -> Packed:
    """The state as `strategy` needs it. The result may share memory with `state`."""
    wanted = _owned(state, strategy)
    if strategy is None:
        return state
    if strategy.mesh.is_multi_process:
        exchange(
            "starting to train",
            model=state.structure.description,
            optimiser_settings=state.structure.optimizer_settings,
            step_count=int(local(state.step)),
            weights_and_optimiser_checksum=checksum((state.changing, state.fixed)),
            random_key_or_seed=np.asarray(jax.random.key_data(state.rng())),
        )
    layout = shardings(strategy, state)
    if state.placed_for is None and state.owner is None:
        groups, paths = state.structure.weight_packing.groups, state.structure.weights
        names = [*(paths[x[0]].path for x in groups), *(x.path for x in state.structure.fixed)]
        arrays = dict(zip(names, (*state.variables.weights, *state.fixed), strict=True))
        warn_of_undone_splits(strategy, arrays, (*layout[0][0].weights, *layout[1][0]))
    state = state.holding(*jax.tree.map(put, (state.changing, state.constant), layout))
    if state.owner == wanted.owner:
        return state
    places = shardings(strategy, wanted)[0][0]
    start = jax.jit(functools.partial(_started, strategy), out_shardings=places)
    return dataclasses.replace(state, variables=start(state.variables), owner=wanted.owner)


def warn_of_undone_splits(
    strategy: Strategy, arrays: Mapping[str, Any], wanted: Iterable[NamedSharding]
) -> None:
    """Says so if an array that the user split by hand is about to be placed otherwise."""
    for (path, array), new in zip(arrays.items(), wanted, strict=True):
        old = None if is_traced(array) else getattr(array, "sharding", None)
        is_by_hand = isinstance(old, NamedSharding) and old.mesh.axis_names != SPLIT_AXES
        if is_by_hand and not (old.is_fully_replicated or old.is_equivalent_to(new, array.ndim)):  # type: ignore[union-attr]
            warn(
                f"{path} has the sharding {old.spec}, which {type(strategy).__name__} replaces "  # type: ignore[union-attr]
                f"with {new.spec}. To keep your own, pass no strategy, or say it with "
                "ex.Sharded(tensor=..., rules=...). To accept this, call strategy.place(model)."
            )
            return
