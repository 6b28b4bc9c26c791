"""Everything that a train step changes, as one pytree."""

import dataclasses
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeVar

from embrax.core.checks import require_at_least
from embrax.core.edit.query import require_initialized, trainable
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.node import N
from embrax.core.tracing import is_traced
from embrax.parallel.devices import put
from embrax.train.state.guard import all_finite, choose, is_usable
from embrax.train.state.masters import masters_of, widened_as
from embrax.train.state.packed import Packed, Variables, local
from embrax.train.state.packing import copy_array
from embrax.train.state.structure import Structure

M = TypeVar("M", default=Any)

# Orbax files the leaves under these names.
_CHILDREN = "weights", "moments", "buffers", "step", "slot", "scaling", "fixed", "key"


@jax.tree_util.register_pytree_with_keys_class
class TrainState(Generic[M]):
    """A model, its optimiser's state, a key and a step count. Make one with `create`.

    It is an immutable pytree. Its leaves are an internal layout, so read it through `model`,
    `opt_state`, `step` and `rng`.
    """

    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    @classmethod
    def create(
        cls, model: N, optimizer: Any, rng: Array, *, master_weights: bool = True
    ) -> "TrainState[N]":
        """A state at step 0, with copies of the model's arrays. `rng` seeds dropout.

        The optimiser sees `trainable(model)`, a dict keyed by path. With `master_weights` it sees
        and updates a float32 copy of each half-precision parameter, so that small updates add up.
        `.model` keeps its own dtypes.
        """
        require_initialized("TrainState.create", model)
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise ConfigError(
                f"optimizer must be from optax, as optax.adamw(1e-3) is, but got {optimizer!r}."
            )
        masters = masters_of(model) if master_weights else None
        opt_state = optimizer.init(trainable(model) | (masters or {}))
        new = Packed.of(model, optimizer, opt_state, rng, np.int32(0), masters)
        return cls(new.holding(new.changing, jax.tree.map(copy_array, new.constant)))  # type: ignore[return-value]

    def __deepcopy__(self, memo: object) -> "TrainState[M]":
        return TrainState(self._packed.copy())

    @property
    def model(self) -> M:
        """One ordinary model. Where a strategy keeps replicas, their average."""
        return self._packed.model()  # type: ignore[no-any-return]

    @property
    def opt_state(self) -> Any:
        """The optimiser's state, as optax knows it. Replicas are averaged here too."""
        return self._packed.opt_state()

    @property
    def step(self) -> Array:
        """How many steps were taken, skipped ones included."""
        return local(self._packed.alive().step)

    @property
    def rng(self) -> Array:
        """The key from which each step derives its own."""
        return self._packed.rng()

    def apply_gradients(self, grads: dict[str, Array], **extra_args: Any) -> "TrainState[M]":
        """The state after one optimiser update, from gradients by path as `ex.grad` gives them.

        As in a train step, a non-finite update advances `step` and changes nothing else.
        `extra_args` go to the optimiser's `update`.
        """
        state = self._packed.alive()
        if state.owner is not None:
            raise state.cannot_continue("apply_gradients")
        structure = state.structure
        expected = {entry.path: entry.shape for entry in structure.weights}
        if not hasattr(grads, "keys"):
            raise ConfigError(
                f"apply_gradients takes a dict of path to array, but got {type(grads).__name__}. "
                "Use ex.grad, or ex.trainable(grads) on what jax.grad gave."
            )
        given = {path: jnp.shape(value) for path, value in grads.items()}
        if given != expected:
            wrong = [p for p in {**expected, **given} if given.get(p) != expected.get(p)]
            lines = [
                f"{p} is {expected.get(p, 'not trainable')} in the model and "
                f"{given.get(p, 'missing')} in the gradients"
                for p in wrong
            ]
            raise ShapeError(f"The gradients do not fit ex.trainable(model): {'; '.join(lines)}.")
        grads, groups = dict(grads), structure.weight_packing.groups
        for group, weight in zip(groups, state.variables.weights, strict=True):
            if not is_traced(weight) and getattr(weight, "committed", False):
                for path in (structure.weights[index].path for index in group):
                    grads[path] = _beside(grads[path], weight)
        apply = _apply if any(map(callable, extra_args.values())) else _apply_compiled
        return TrainState(
            state.holding(apply(structure, state.changing, grads, extra_args), state.constant)
        )

    def replace(
        self, *, model: Any = None, opt_state: Any = None, step: Any = None, rng: Any = None
    ) -> "TrainState[M]":
        """A copy with the given parts changed, and without any strategy's own state.

        Replicas are averaged and queued gradients dropped, so `state.replace()` lets any strategy
        go on. A new model must have the same trainable paths and shapes, or a new `opt_state`.
        """
        state, structure = self._packed, self._packed.structure
        model = self.model if model is None else model
        require_initialized("TrainState.replace", model)
        shapes = {path: value.shape for path, value in trainable(model).items()}
        if opt_state is None and shapes != {x.path: x.shape for x in structure.weights}:
            raise ConfigError(
                "The new model trains other parameters, so the optimiser's state does not fit. "
                "Pass opt_state=optimizer.init(ex.trainable(model)), or use TrainState.create."
            )
        masters = masters_of(model, state.masters()) if structure.master_weights else None
        if masters and opt_state is not None:  # It may have been made from the model's own dtypes.
            wanted = jax.eval_shape(structure.optimizer.init, trainable(model) | masters)
            if len(set(map(jax.tree.structure, (wanted, opt_state)))) == 1:
                opt_state = jax.tree.map(widened_as, opt_state, wanted)
        new = Packed.of(
            model,
            structure.optimizer,
            self.opt_state if opt_state is None else opt_state,
            self.rng if rng is None else rng,
            self.step if step is None else np.int32(require_at_least("step", int(step), 0)),
            masters,
        )
        return TrainState(dataclasses.replace(new, scaling=jax.tree.map(copy_array, state.scaling)))

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        state = self._packed
        *trained, own = state.variables
        children = *trained, state.step, own, state.scaling, *state.constant
        return children, (state.structure, state.owner)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, _CHILDREN), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "TrainState":
        weights, moments, buffers, step, own, scaling, fixed, key = children
        variables = Variables(weights, moments, buffers, own)
        return cls(Packed(static[0], variables, step, scaling, fixed, key, static[1]))

    def __repr__(self) -> str:
        state = self._packed
        step = "donated" if state.is_donated else f"step={state.step}"
        return f"TrainState({step}, {len(state.structure.weights)} trainable arrays)"


def packed_of(state: object, taker: str) -> Packed:
    """The inside of the state that a user gave to `taker`."""
    if not isinstance(state, TrainState):
        raise ConfigError(
            f"{taker} takes a TrainState, but got {type(state).__name__}. "
            "Make one with ex.TrainState.create(model, optimizer, rng)."
        )
    return state._packed.alive()


def _beside(value: Any, weight: Array) -> Any:
    """`value` on the weight's devices."""
    held, wanted = getattr(value, "sharding", None), weight.sharding
    if is_traced(value) or held is None or held.device_set == wanted.device_set:
        return value
    if isinstance(wanted, jax.sharding.NamedSharding):
        wanted = wanted.update(spec=jax.sharding.PartitionSpec())
    return put(value, wanted)


def _apply(structure: Structure, changing: Any, grads: dict[str, Array], extra: Any) -> Any:
    variables, step, scaling = changing
    packed, old = structure.pack(grads), (variables.weights, variables.moments)
    new = structure.update(*old, packed, extra=extra)
    weights, moments = choose(is_usable(0, packed) & all_finite(new[0]), new, old)
    return variables._replace(weights=weights, moments=moments), step + 1, scaling


_apply_compiled = jax.jit(_apply, static_argnums=0)
