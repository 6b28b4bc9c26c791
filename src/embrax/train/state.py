"""Everything that a train step changes, as one pytree."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.apply import detach
from embrax.core.arrays import widen
from embrax.core.checks import require_at_least
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.node import Node
from embrax.core.query import require_initialized, trainable
from embrax.core.random import as_key
from embrax.core.tracing import is_traced
from embrax.parallel.devices import put
from embrax.train.masters import masters_of, widened_as
from embrax.train.packing import copy_array
from embrax.train.plan import Plan, split_model


class Moving(NamedTuple):
    """The arrays that a step replaces, and may reuse the memory of.

    `slot` holds a strategy's own arrays. With `since_sync` in it, the first three fields have a
    leading replica axis.
    """

    weights: tuple[Array, ...]
    moments: tuple[Array, ...]
    buffers: tuple[Array, ...]
    step: Array
    slot: dict[str, Any]
    scaling: dict[str, Array]


class Still(NamedTuple):
    """The arrays that a step only reads."""

    fixed: tuple[Array, ...]
    key: Array


def average_replicas(array: Array, is_counter: bool = False) -> Array:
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
    means = tuple(map(average_replicas, arrays, counters))
    return means if sharding is None else jax.lax.with_sharding_constraint(means, sharding)


def _local(array: Array) -> Array:
    """This process's own copy of an array that all processes hold whole."""
    if not isinstance(array, jax.Array) or is_traced(array) or array.is_fully_addressable:
        return array
    return array.addressable_data(0) if array.is_fully_replicated else array


@jax.tree_util.register_pytree_with_keys_class
class TrainState:
    """A model, its optimiser's state, a key and a step count. Make one with `create`.

    It is an immutable pytree. Its leaves are an internal layout, so read it through `model`,
    `opt_state`, `step` and `rng`.
    """

    def __init__(self, plan: Plan, moving: Moving, still: Still, home: object = None) -> None:
        self._plan, self._moving, self._still = plan, moving, still
        self._home = home  # The step for which the arrays are known to be in place.
        self._donated = False

    @classmethod
    def create(
        cls, model: Node, optimizer: Any, rng: Array, *, master_weights: bool = True
    ) -> "TrainState":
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
        state = cls._assemble(model, optimizer, opt_state, rng, np.int32(0), masters)
        return cls(state._plan, state._moving, jax.tree.map(copy_array, state._still))

    @classmethod
    def _assemble(
        cls,
        model: Node,
        optimizer: Any,
        opt_state: Any,
        rng: Array,
        step: Any,
        masters: dict[str, Array] | None,
    ) -> "TrainState":
        model, key = detach(model), as_key(rng)
        plan = Plan.of(model, opt_state, optimizer, jax.random.key_impl(key), masters is not None)
        parts = {name: [x.value for x in part] for name, part in split_model(model).items()}
        moving = Moving(
            weights=plan.pack(trainable(model) | (masters or {})),
            moments=plan.moment_packing.pack(jax.tree.leaves(opt_state)),
            buffers=tuple(map(copy_array, parts["buffers"])),
            step=copy_array(step),
            slot={},
            scaling={},
        )
        return cls(plan, moving, Still(tuple(parts["fixed"]), jax.random.key_data(key)))

    def _alive(self) -> Moving:
        step = self._moving.step
        is_deleted = isinstance(step, jax.Array) and not is_traced(step) and step.is_deleted()
        if self._donated or is_deleted:
            raise ConfigError(
                "This state was donated to a train step, which reused its memory. Go on with the "
                "state that the step returned (state, metrics = step(state, batch)), or build "
                "the step with donate=False."
            )
        return self._moving

    def _copy(self) -> "TrainState":
        """The same state, in memory that a step may reuse."""
        is_placed = self._home is not None
        moving = jax.tree.map(jnp.copy if is_placed else copy_array, self._alive())
        return TrainState(self._plan, moving, self._still, self._home)

    def __deepcopy__(self, memo: object) -> "TrainState":
        return self._copy()

    @property
    def _stack_axis(self) -> int:
        """Stacks lie behind the axes that `replicate` or `vmap` put in front of every leaf."""
        return len(getattr(self._moving.step, "shape", ()))

    def _merged(self, name: str) -> tuple[Array, ...]:
        """The `weights`, `moments` or `buffers` of one model, whatever the strategy."""
        moving = self._alive()
        arrays: tuple[Array, ...] = getattr(moving, name)
        if "since_sync" not in moving.slot:
            return arrays
        counters = [x.is_counter for x in self._plan.buffers] if name == "buffers" else []
        flags = tuple(counters or [False] * len(arrays))
        sharding = None if is_traced(moving.step) else getattr(moving.step, "sharding", None)
        is_spread = sharding is not None and len(sharding.device_set) > 1
        return _averaged(arrays, flags, sharding if is_spread else None)  # type: ignore[no-any-return]

    def _model_with(self, weights: tuple[Array, ...]) -> Any:
        buffers, fixed = (
            list(map(_local, x)) for x in (self._merged("buffers"), self._still.fixed)
        )
        if self._plan.mastered:
            weights = tuple(map(jnp.astype, weights, self._plan.stack_dtypes))
        by_path = self._plan.by_path(list(map(_local, weights)), self._stack_axis)
        return self._plan.model(by_path, buffers, fixed)

    def _masters(self) -> dict[str, Array]:
        if not self._plan.mastered:
            return {}
        weights = self._plan.by_path(list(map(_local, self._merged("weights"))), self._stack_axis)
        return {path: weights[path] for path in self._plan.mastered}

    @property
    def model(self) -> Any:
        """One ordinary model. Under `LocalSGD`, the replicas' average."""
        return self._model_with(self._merged("weights"))

    @property
    def opt_state(self) -> Any:
        """The optimiser's state, as optax knows it. Under `LocalSGD`, the replicas' average."""
        packed = list(map(_local, self._merged("moments")))
        arrays = self._plan.moment_packing.unpack(packed, self._stack_axis)
        return jax.tree.unflatten(self._plan.opt_structure, arrays)

    @property
    def step(self) -> Array:
        """How many steps were taken, skipped ones included."""
        return _local(self._alive().step)

    @property
    def rng(self) -> Array:
        """The key from which each step derives its own."""
        return jax.random.wrap_key_data(_local(self._still.key), impl=self._plan.key_impl)  # type: ignore[no-any-return]

    def apply_gradients(self, grads: dict[str, Array], **extra_args: Any) -> "TrainState":
        """The state after one optimiser update, from gradients by path as `ex.grad` gives them.

        As in a train step, non-finite gradients advance `step` and change nothing else.
        `extra_args` go to the optimiser's `update`.
        """
        moving, plan = self._alive(), self._plan
        self._require_plain("apply_gradients")
        expected = {entry.path: entry.shape for entry in plan.weights}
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
        grads = dict(grads)
        for group, weight in zip(plan.weight_packing.groups, moving.weights, strict=True):
            if not is_traced(weight) and getattr(weight, "committed", False):
                for path in (plan.weights[index].path for index in group):
                    grads[path] = _beside(grads[path], weight)
        if any(map(callable, extra_args.values())):
            return TrainState(plan, _apply(plan, moving, grads, extra_args), self._still)
        return TrainState(plan, _apply_compiled(plan, moving, grads, extra_args), self._still)

    def replace(
        self, *, model: Any = None, opt_state: Any = None, step: Any = None, rng: Any = None
    ) -> "TrainState":
        """A copy with the given parts changed, and without any strategy's own state.

        Replicas are averaged and queued gradients dropped, so `state.replace()` lets any strategy
        go on. A new model must have the same trainable paths and shapes, or a new `opt_state`.
        """
        plan = self._plan
        model = self.model if model is None else model
        require_initialized("TrainState.replace", model)
        shapes = {path: value.shape for path, value in trainable(model).items()}
        if opt_state is None and shapes != {entry.path: entry.shape for entry in plan.weights}:
            raise ConfigError(
                "The new model trains other parameters, so the optimiser's state does not fit. "
                "Pass opt_state=optimizer.init(ex.trainable(model)), or use TrainState.create."
            )
        masters = masters_of(model, self._masters()) if plan.master_weights else None
        if masters and opt_state is not None:  # It may have been made from the model's own dtypes.
            wanted = jax.eval_shape(plan.optimizer.init, trainable(model) | masters)
            if jax.tree.structure(wanted) == jax.tree.structure(opt_state):
                opt_state = jax.tree.map(widened_as, opt_state, wanted)
        state = self._assemble(
            model,
            plan.optimizer,
            self.opt_state if opt_state is None else opt_state,
            self.rng if rng is None else rng,
            self.step if step is None else np.int32(require_at_least("step", int(step), 0)),
            masters,
        )
        scaling = jax.tree.map(copy_array, self._moving.scaling)
        return TrainState(state._plan, state._moving._replace(scaling=scaling), state._still)

    def _require_plain(self, wanted: str) -> None:
        if self._moving.slot:
            raise ConfigError(
                f"This state holds {describe_slot(self._moving)}, which {wanted} cannot continue "
                "from. Go on with that strategy, or call state.replace() first, which averages "
                "replicas and drops queued gradients."
            )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Plan]:
        parts = {**self._moving._asdict(), **self._still._asdict()}
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in parts.items()], self._plan

    def tree_flatten(self) -> tuple[tuple[Any, ...], Plan]:
        return (*self._moving, *self._still), self._plan

    @classmethod
    def tree_unflatten(cls, plan: Plan, children: Any) -> "TrainState":
        *moving, fixed, key = children
        return cls(plan, Moving(*moving), Still(fixed, key))

    def __repr__(self) -> str:
        step = "donated" if self._donated else f"step={self._moving.step}"
        return f"TrainState({step}, {len(self._plan.weights)} trainable arrays)"


def slot_shape(moving: Moving) -> tuple[str, int, int] | None:
    """The strategy that the slot belongs to, its device count and its staleness."""
    if "since_sync" in moving.slot:
        return "LocalSGD", len(moving.slot["since_sync"]), 0
    if "queue" in moving.slot:
        return "Asynchronous", len(moving.slot["queued"]), len(moving.slot["queue"])
    return None


def describe_slot(moving: Moving) -> str:
    name, devices, staleness = slot_shape(moving) or ("", 0, 0)
    if name == "LocalSGD":
        return f"the replicas of LocalSGD on {devices} devices"
    return f"the queued gradients of Asynchronous(staleness={staleness}) on {devices} devices"


def all_finite(arrays: Any) -> Array:
    # A sum is quicker than a reduction of booleans. Scaled so, finite values cannot overflow it.
    return jnp.isfinite(
        sum((widen(jnp.asarray(x)) * 2.0**-40).sum() for x in jax.tree.leaves(arrays))
    )


def choose(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def _beside(value: Any, weight: Array) -> Any:
    """`value` on the weight's devices."""
    held, wanted = getattr(value, "sharding", None), weight.sharding
    if is_traced(value) or held is None or held.device_set == wanted.device_set:
        return value
    if isinstance(wanted, jax.sharding.NamedSharding):
        wanted = wanted.update(spec=jax.sharding.PartitionSpec())
    return put(value, wanted)


def _apply(plan: Plan, moving: Moving, grads: dict[str, Array], extra: dict[str, Any]) -> Moving:
    packed, old = plan.pack(grads), (moving.weights, moving.moments)
    weights, moments = choose(all_finite(packed), plan.update(*old, packed, **extra), old)
    return moving._replace(weights=weights, moments=moments, step=moving.step + 1)


_apply_compiled = jax.jit(_apply, static_argnums=0)
