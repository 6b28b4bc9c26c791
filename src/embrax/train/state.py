"""Everything that a train step changes, as one pytree."""

import copy
from collections.abc import Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeVar

from embrax.core.arrays import is_half, widen
from embrax.core.checks import require_at_least
from embrax.core.edit.query import require_initialized, trainable
from embrax.core.errors import ConfigError
from embrax.core.forward.apply import detach
from embrax.core.module.bundle import Bundle, bundled, unbundled
from embrax.core.node import Node, layout_of, leaves, modules
from embrax.core.numerics.random import as_key
from embrax.core.processes import local_copy
from embrax.core.tracing import is_traced
from embrax.train import optimizers
from embrax.train.arrays import Arrays, Packed, Variables, averaged, pack, unpack
from embrax.train.by_hand import apply_gradients
from embrax.train.health import HEALTHY, Unread, drop_good, error_in, supervision
from embrax.train.packing import copy_array
from embrax.train.structure import Structure, part_of

M = TypeVar("M", default=Any)
T = TypeVar("T")

# Orbax files the leaves under these names.
_CHILDREN = "weights", "moments", "buffers", "step", "slot", "scaling", "fixed", "key"


@jax.tree_util.register_pytree_with_keys_class
class TrainState(Generic[M]):
    """A model, its optimiser's state, a key and a step count, as an immutable pytree.

    Make one with `create`, and read it through `model`, `opt_state`, `step` and `rng`. Reading
    raises the error of any step that led to it.

    >>> import optax
    >>> from embrax import nn
    >>> key = jax.random.key(0)
    >>> state = TrainState.create({"gain": jnp.ones(())}, optax.sgd(0.25), key)
    >>> state = state.apply_gradients({"gain": jnp.array(2.0)})
    >>> float(state.model["gain"]), int(state.step)
    (0.5, 1)
    """

    def __init__(self, structure: Structure, packed: Packed, after: "TrainState | None" = None):
        """For embrax's own use. It takes over what is not yet known of the steps before `after`."""
        self.structure, self.packed = structure, packed
        self.status: Any = after.status if after else HEALTHY
        self.unread: tuple[Unread, ...] = after.unread if after else ()
        self.placed_for: object = None
        self.is_donated = False
        self._lent: tuple[Any, list[Any]] | None = None

    @classmethod
    def create(
        cls,
        model: T,
        optimizer: Any,
        rng: Array,
        *,
        master_weights: bool = True,
        training: bool | None = None,
    ) -> "TrainState[T]":
        """A state at step 0, with copies of the model's arrays.

        Args:
            model: A module, or any pytree of modules and arrays, such as `{"net": net, "nu": nu}`.
            optimizer: One of optax's. It sees the trained arrays in a dict by path.
            rng: The key from which each step derives its own, as for dropout.
            master_weights: Whether the optimiser updates a float32 copy of each half-precision
                weight, so that small updates add up. `.model` keeps its own dtypes.
            training: False trains with dropout and BatchNorm off, and true turns them on. Without
                it the model keeps its modes, but one that is wholly in eval mode is refused.
        """
        module = _as_module(model, "TrainState.create")
        if training is None:
            _require_training_mode(module)
        module = module if training is None else module.train(training)
        weights = {
            k: widen(x) if master_weights and is_half(x) else x
            for k, x in trainable(module).items()
        }
        state = _assemble(
            module,
            weights,
            optimizers.started(optimizer, weights),
            optimizer,
            rng,
            np.int32(0),
            master_weights,
        )
        fixed, key = jax.tree.map(copy_array, state.packed.constant)
        return TrainState(state.structure, state.packed._replace(fixed=fixed, key=key))

    @property
    def model(self) -> M:
        """One ordinary model. Where a strategy keeps replicas, their average."""
        return unbundled(self.checked().module())  # type: ignore[no-any-return]

    @property
    def opt_state(self) -> Any:
        """The optimiser's state, as optax knows it, to read. Replicas are averaged here too."""
        found = self.checked()._opt_state()
        if self.structure.shows_average:  # So that optax finds the average in `.model` as it is.
            found = optimizers.map_states(lambda x: x._replace(b1=x.b1 * 0 + 1), found, "z")
        found = optimizers.read_only(found)
        self._lent = found, jax.tree.leaves(found)
        return found

    @property
    def step(self) -> Array:
        """How many steps were taken, skipped ones included."""
        return local_copy(self.checked().packed.step)  # type: ignore[no-any-return]

    @property
    def rng(self) -> Array:
        """The key from which each step derives its own."""
        return jax.random.wrap_key_data(local_copy(self.packed.key), impl=self.structure.key_impl)  # type: ignore[no-any-return]

    def apply_gradients(
        self, grads: Any, *, max_skipped: int | None = 0, **extra_args: Any
    ) -> "TrainState[M]":
        """The state after one update, from gradients by path as `ex.grad` gives them.

        `max_skipped` is as for `make_train_step`. `extra_args` go to the optimiser's `update`.
        """
        structure = self.checked(waits=False).structure.but(shows_average=False)
        if structure.owner is not None:
            raise cannot_continue(structure, "apply_gradients")
        packed, unread = apply_gradients(
            structure, self.packed, self.status, grads, max_skipped, extra_args
        )
        return TrainState(structure, packed, self).after_step(unread)

    def replace(
        self,
        *,
        model: Any = None,
        optimizer: Any = None,
        hyperparams: Mapping[str, Any] | None = None,
        opt_state: Any = None,
        step: Any = None,
        rng: Any = None,
    ) -> "TrainState[M]":
        """A copy with the given parts changed. Replicas are averaged, and queued gradients dropped.

        Args:
            model: It may train other arrays, as after `ex.unfreeze`. The optimiser keeps its
                counts, and its moments by path. Those of a new path start fresh.
            optimizer: One of the same kind, as with another rate, takes over the counts and
                moments. Any other starts afresh.
            hyperparams: New values by name, for an optimiser under `optax.inject_hyperparams`.
            opt_state: The optimiser's whole state.
            step: The step count.
            rng: The key.
        """
        self._lent = self._lent if opt_state is None else None
        structure, old = self.checked().structure, self._opt_state()
        module = self.module() if model is None else _as_module(model, "TrainState.replace")
        weights = self._weights_behind(module)
        if optimizer is not None or opt_state is None:
            fresh = optimizers.started(optimizer or structure.optimizer, weights)
        if opt_state is not None:  # It may have been made for the model's own dtypes.
            wanted = jax.eval_shape((optimizer or structure.optimizer).init, weights)
            opt_state = optimizers.as_held(
                opt_state, wanted, old if structure.shows_average else None
            )
        elif optimizer is None:
            opt_state = optimizers.carried_over(old, fresh)
        elif optimizers.outline_of(old) == optimizers.outline_of(fresh):
            opt_state = optimizers.carried_over(optimizers.without_settings(old), fresh)
        else:
            opt_state = fresh
        if hyperparams is not None:
            opt_state = optimizers.with_hyperparams(opt_state, hyperparams)
        if step is not None:
            step = (
                jnp.astype(step, np.int32)
                if is_traced(step)
                else np.int32(require_at_least("step", int(step), 0))
            )
        new = _assemble(
            module,
            weights,
            opt_state,
            optimizer or structure.optimizer,
            self.rng if rng is None else rng,
            self.step if step is None else step,
            structure.master_weights,
        )
        scaling = jax.tree.map(copy_array, self.packed.scaling)
        shown = new.structure.but(shows_average=structure.shows_average and optimizer is None)
        return TrainState(shown, new.packed._replace(scaling=scaling), self)

    # The rest is for embrax's own use.

    def checked(self, waits: bool = True) -> "TrainState[M]":
        """This state, unless it is used up, or an earlier step is known to have failed."""
        step = self.packed.step
        if self.is_donated or (
            isinstance(step, jax.Array) and not is_traced(step) and step.is_deleted()
        ):
            raise ConfigError(
                "This state was donated to a train step, which reused its memory. Go on with the "
                "state that the step returned (state, metrics = step(state, batch)), or build "
                "the step with donate=False."
            )
        if self._lent is not None and not waits:
            (lent, before), self._lent = self._lent, None
            if list(map(id, jax.tree.leaves(lent))) != list(map(id, before)):
                optimizers.refuse_writing()
        return self._raising(waits) if self.unread and supervision.get() is None else self

    def has_failed(self, waits: bool) -> bool:
        self.unread, has_failed = drop_good(self.unread, waits)
        return has_failed

    def _raising(self, waits: bool) -> "TrainState[M]":
        if self.has_failed(waits):
            with jax.core.eval_context():
                raise error_in(self.unread[0], TrainState(self.structure, self.packed))
        return self

    def after_step(self, unread: Unread | None) -> "TrainState[M]":
        """Notes the status of the step that made this state. A traced step has none."""
        if unread is not None:
            self.status, self.unread = unread.status, (*self.unread, unread)
        return self

    def arrays(self, as_tensors: bool = False) -> Arrays:
        """Every array by its path. `Tensor`s copy nothing until they are read."""
        return unpack(self.structure, self.packed, as_tensors)

    def merged(self, name: str) -> tuple[Array, ...]:
        """The packed `weights`, `moments` or `buffers` of one model, whatever the strategy."""
        return averaged(self.structure, self.packed, name)

    def moment(self, index: int) -> Array:
        """A copy of the optimiser's array that has that number in `numbered_moments`."""
        axis = self.packed.member_axes + self.structure.has_replicas
        return self.structure.packing.moment(self.packed.variables.moments, index, axis)

    def with_variables(self, **changes: Any) -> "TrainState[M]":
        """A state of one model, as without a strategy, with the given packed parts."""
        parts = {k: changes[k] if k in changes else self.merged(k) for k in Variables._fields[:3]}
        packed = self.packed._replace(variables=Variables(**parts, own={}))
        return TrainState(self.structure.but(owner=None), packed)

    def for_evaluation(self) -> "TrainState[M]":
        """This state, showing its average as `.model` if its optimiser is schedule-free."""
        if not optimizers.of_kind(self.structure.numbered_moments, "ScheduleFreeState"):
            return self
        return TrainState(self.structure.but(shows_average=True), self.packed, self)

    def module(self) -> Any:
        """`.model` as one module, unchecked."""
        packing, axis = self.structure.packing, self.packed.member_axes
        weights, buffers, fixed = (
            list(map(local_copy, x))
            for x in (self.merged("weights"), self.merged("buffers"), self.packed.fixed)
        )
        if self.structure.shows_average:
            average = optimizers.evaluation_weights(
                self._opt_state(), packing.unpack(weights, axis)
            )
            weights = list(packing.pack(average, axis))
        return self.structure.model(weights, buffers, fixed, axis)

    def _opt_state(self) -> Any:
        moments = list(map(local_copy, self.merged("moments")))
        return self.structure.packing.unpack_moments(moments, self.packed.member_axes)

    def _weights_behind(self, module: Node) -> dict[str, Any]:
        """What to hold for a module's weights. A value that is as `.model` shows it stays exact."""
        structure, given = self.structure, trainable(module)
        weights = {
            k: widen(x) if structure.master_weights and is_half(x) else x for k, x in given.items()
        }
        if structure.mastered or structure.shows_average:
            shown, packed = trainable(self.module()), list(map(local_copy, self.merged("weights")))
            for path, held in structure.packing.unpack(packed, self.packed.member_axes).items():
                if path in given and jax.typeof(held).shape == given[path].shape:
                    new = weights[path]
                    weights[path] = jnp.where(given[path] == shown[path], held, new).astype(
                        new.dtype
                    )
        return weights

    def __deepcopy__(self, memo: object) -> "TrainState[M]":
        """The same state, in memory that a step may reuse."""
        new, duplicate = (
            copy.copy(self.checked(waits=False)),
            jnp.copy if self.placed_for else copy_array,
        )
        new.packed = Packed(*jax.tree.map(duplicate, self.packed.changing), *self.packed.constant)
        return new

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        packed = (self._raising(True) if self.unread else self).packed
        *trained, own = packed.variables
        return (*trained, packed.step, own, packed.scaling, *packed.constant), self.structure

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, _CHILDREN), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, structure: Any, children: Any) -> "TrainState":
        weights, moments, buffers, step, own, *rest = children
        return cls(structure, Packed(Variables(weights, moments, buffers, own), step, *rest))

    def __repr__(self) -> str:
        step = "donated" if self.is_donated else f"step={self.packed.step}"
        return f"TrainState({step}, {len(self.structure.weights)} trainable arrays)"


def require_state(state: object, taker: str) -> TrainState:
    if not isinstance(state, TrainState):
        raise ConfigError(
            f"{taker} takes a TrainState, but got {type(state).__name__}. "
            "Make one with ex.TrainState.create(model, optimizer, rng)."
        )
    return state.checked(waits=False)


def cannot_continue(structure: Structure, under: str) -> ConfigError:
    return ConfigError(
        f"This state holds arrays of {structure.owner and structure.owner.name}, which {under} "
        "cannot continue from. Go on with the same strategy and device count, or call "
        "state.replace() first, which averages any replicas and drops the rest."
    )


def _as_module(model: Any, taker: str) -> Any:
    require_initialized(taker, module := bundled(model, taker))
    return detach(module)


def _assemble(
    module: Node, weights: Any, opt_state: Any, optimizer: Any, rng: Any, step: Any, masters: bool
) -> TrainState:
    key, places = as_key(rng), {path: _place_of(x) for path, x in weights.items()}
    rest = {"optimizer": optimizer, "key_impl": jax.random.key_impl(key), "master_weights": masters}
    structure = Structure.of(module, opt_state, places, **rest)
    buffers, fixed = (
        {x.path: x.value for x in leaves(module) if part_of(x) == part}
        for part in ("buffers", "fixed")
    )
    arrays = Arrays(weights, opt_state, buffers, {}, step, {}, fixed, jax.random.key_data(key))
    return TrainState(structure, pack(structure, arrays))


def _place_of(array: Any) -> Any:
    sharding = None if is_traced(array) else getattr(array, "sharding", None)
    return None if sharding is None or sharding.is_fully_replicated else sharding


def _require_training_mode(model: Node) -> None:
    """A pretrained model comes in eval mode, and would train without dropout or statistics."""
    roots = model.trained.values() if isinstance(model, Bundle) else [model]
    for root in (x for x in roots if isinstance(x, Node) and not layout_of(x).training):
        idle = [
            x.path
            for x in leaves(root)
            if x.name == "running_mean" and not x.frozen and not layout_of(x.owner).training
        ]
        for path, node in modules(root):
            layout, is_dropout = layout_of(node), "Dropout" in type(node).__name__
            rates = (
                x.value
                for k, x in layout.statics.items()
                if "drop" in k or (is_dropout and k == "p")
            )
            idle += [path] * (
                not layout.training and any(type(x) is float and x > 0 for x in rates)
            )
        if idle and any(x.trainable for x in leaves(root)):
            raise ConfigError(
                "The model is in eval mode, so it would train with dropout and batch statistics "
                f"off, as at {idle[0] or 'its root'}. Pass model.train(), or if that is meant, "
                "training=False."
            )
