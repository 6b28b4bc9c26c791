"""A run's states: one `TrainState`, or any pytree of them, which may hold models and arrays too."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import is_array, is_floating, widen
from embrax.core.errors import ConfigError
from embrax.core.node import Node, leaves
from embrax.core.paths import join
from embrax.core.processes import to_host
from embrax.train.state.guard import all_finite
from embrax.train.state.packed import Packed, local
from embrax.train.state.state import TrainState, packed_of


def _is_item(value: Any) -> bool:
    return isinstance(value, TrainState | Node)


def map_items(fn: Callable[[str, Any], Any], tree: Any) -> Any:
    """Maps `fn(name, item)` over the states, models and arrays. A lone state's name is empty."""

    def visit(path: Any, item: Any) -> Any:
        return fn(jax.tree_util.keystr(path, simple=True, separator="."), item)

    return jax.tree.map_with_path(visit, tree, is_leaf=_is_item)


def items_of(tree: Any) -> dict[str, Any]:
    items: dict[str, Any] = {}

    def add(name: str, item: Any) -> None:
        if name in items:
            raise ConfigError(f"Two parts of the states are both called {name!r}. Rename one.")
        items[name] = item

    map_items(add, tree)
    return items


def states_of(tree: Any, taker: str) -> dict[str, Packed]:
    """The states in what a user gave to `taker`, by name."""
    states = {name: x for name, x in items_of(tree).items() if isinstance(x, TrainState)}
    return {name: packed_of(x, taker) for name, x in (states or {"": tree}).items()}


def step_of(tree: Any) -> int:
    """The lowest step count."""
    return min(int(np.min(local(x.step))) for x in states_of(tree, "fit").values())


def copy_states(tree: Any) -> Any:
    """The same states, in memory that a step may reuse."""

    def copy(name: str, item: Any) -> Any:
        if isinstance(item, TrainState):
            return TrainState(packed_of(item, "fit").copy())
        return jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, item)

    return map_items(copy, tree)


def state_named(tree: Any, name: str, taker: str) -> Packed:
    if isinstance(tree, TrainState) and not name:
        return packed_of(tree, taker)
    states = states_of(tree, taker)
    if name not in states:
        known = ", ".join(map(repr, states)) if "" not in states else "one, so leave of= out"
        raise ConfigError(f"{taker} has of={name!r}, but the run's states are {known}. Name one.")
    return states[name]


@jax.jit
def _finite_sums(arrays: Any) -> Any:
    """Several times quicker than a test of each value, but a sum may overflow."""
    return jnp.array([jnp.isfinite(widen(x).sum()) for x in arrays], bool)


def _trained_arrays(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Node):
        yield from ((join(name, x.path), x.value) for x in leaves(item) if x.trainable)
    elif isinstance(item, TrainState):
        state = packed_of(item, "fit")
        structure, (weights, moments, _, _) = state.structure, state.variables
        for group, x in zip(structure.weight_packing.groups, weights, strict=True):
            yield join(name, structure.weights[group[0]].path), x
        for group, x in zip(structure.moment_packing.groups, moments, strict=True):
            if (path := structure.moment_paths[group[0]]) and is_floating(x):
                yield f"the optimiser's state for {join(name, path)}", x


def first_spoiled(tree: Any) -> str | None:
    """The first weight that is not finite, or whose arrays in the optimiser are not."""
    for name, item in items_of(tree).items():
        arrays = [pair for pair in _trained_arrays(name, item) if is_array(pair[1])]
        for index in np.flatnonzero(~to_host(_finite_sums([x for _, x in arrays]))):
            if not to_host(all_finite(arrays[index][1])):
                return arrays[index][0]
    return None
