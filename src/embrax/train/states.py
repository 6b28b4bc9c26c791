"""A run's states: one `TrainState`, or any pytree of them, which may hold models and arrays too."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import is_array, is_floating, widen
from embrax.core.errors import ConfigError
from embrax.core.module.bundle import named_items
from embrax.core.node import Node, leaves
from embrax.core.paths import join
from embrax.core.processes import to_host
from embrax.train.health import all_finite
from embrax.train.packing import Tensor, path_among
from embrax.train.state import TrainState, require_state


def items_of(tree: Any) -> dict[str, Any]:
    """The states, models and arrays by name. A lone state's name is empty."""
    return {"": tree} if isinstance(tree, TrainState) else named_items(tree, TrainState | Node)[0]


def map_named(fn: Callable[[str, Any], Any], tree: Any) -> Any:
    """Maps `fn(name, item)` over the `items_of` a tree."""
    if isinstance(tree, TrainState | Node):
        return fn("", tree)
    items, structure = named_items(tree, TrainState | Node)
    return structure.unflatten([fn(name, item) for name, item in items.items()])


def states_of(tree: Any, taker: str = "") -> dict[str, TrainState]:
    """The states by name. What a user gave to a `taker` is checked."""
    states = {name: x for name, x in items_of(tree).items() if isinstance(x, TrainState)}
    return (
        {k: require_state(x, taker) for k, x in (states or {"": tree}).items()} if taker else states
    )


def for_evaluation(tree: Any) -> Any:
    return map_named(lambda _, x: x.for_evaluation() if isinstance(x, TrainState) else x, tree)


def last_good(tree: Any) -> Any:
    """The states as a failed step left them, ready to go on. `None` if a step has used one up."""
    if any(x.is_donated for x in states_of(tree).values()):
        return None
    return for_evaluation(
        map_named(
            lambda _, x: TrainState(x.structure, x.packed) if isinstance(x, TrainState) else x, tree
        )
    )


def step_of(tree: Any) -> int:
    """The lowest step count."""
    return min(int(np.min(x.step)) for x in states_of(tree, "fit").values())


def copy_states(tree: Any) -> Any:
    """The same states, in memory that a step may reuse."""

    def duplicate(_: str, item: Any) -> Any:
        if isinstance(item, TrainState):
            return copy.deepcopy(item)
        return jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, item)

    return map_named(duplicate, tree)


def state_named(tree: Any, name: str, taker: str) -> TrainState:
    states = states_of(tree)
    if name not in states:
        known = ", ".join(map(repr, states)) if "" not in states else "one, so leave of= out"
        raise ConfigError(f"{taker} has of={name!r}, but the run's states are {known}. Name one.")
    return states[name]


@jax.jit
def _has_finite_sums(arrays: Any) -> Any:
    """Several times quicker than a test of each value, but a sum may overflow."""
    return jnp.array([jnp.isfinite(widen(x).sum()) for x in arrays], bool).all()


def _trained_tensors(name: str, item: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Node):
        trained = (x for x in leaves(item) if x.trainable and is_array(x.value))
        yield from ((join(name, x.path), Tensor.of(x.value)) for x in trained)
    elif isinstance(item, TrainState):
        weights, opt_state, *_ = item.arrays(as_tensors=True)
        yield from ((join(name, path), x) for path, x in weights.items())
        for keys, x in jax.tree.leaves_with_path(opt_state):
            if (path := path_among(keys, weights)) and is_floating(x):
                yield f"the optimiser's state for {join(name, path)}", x


def first_non_finite(tree: Any) -> str | None:
    """The first weight that is not finite, or whose arrays in the optimiser are not."""
    for name, item in items_of(tree).items():
        tensors = list(_trained_tensors(name, item))
        if not to_host(
            _has_finite_sums(list({id(x.source): x.source for _, x in tensors}.values()))
        ):
            for path, tensor in tensors:
                if not to_host(all_finite(tensor.taken())):
                    return path
    return None
