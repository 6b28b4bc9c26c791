"""Calling any optax optimiser with what it asks for, and refusing those that need more."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from embrax.core.arrays import is_key
from embrax.core.errors import ConfigError
from embrax.core.module.bundle import bundled
from embrax.core.static import entries
from embrax.train.packing import Packing
from embrax.train.structure import Structure

_REFUSED = {
    "DifferentiallyPrivateAggregateState": "takes a gradient for each example, and a step has only "
    "their mean. Give the state a plain optimiser, and fit a train_step that passes "
    "jax.vmap(ex.grad(loss), (None, 0)) through optax.contrib.differentially_private_aggregate "
    "to state.apply_gradients, as in the recipe for private training in docs/recipes.md",
    "LookaheadState": "keeps two copies of the parameters. Call it in a loop of your own, on "
    "optax.LookaheadParams.init_synced(ex.trainable(model))",
}


def states_in(value: Any) -> Iterator[Any]:
    """The named states inside an optimiser's state, outermost first."""
    if hasattr(value, "_fields"):
        yield value
    for _, item in entries(value) or ():
        yield from states_in(item)


def of_kind(opt_state: Any, name: str) -> list[Any]:
    return [state for state in states_in(opt_state) if type(state).__name__ == name]


def offers(value: Any, loss_at: Callable[..., Any] | None) -> dict[str, Any]:
    """The extra arguments that optax's optimisers take, under the names that they use."""
    if loss_at is None:
        return {"value": value}

    def grad_fn(params: Any, _: Any) -> Any:
        return jax.tree.map(jnp.conj, jax.grad(loss_at)(params))

    return {"value": value, "value_fn": loss_at, "obj_fn": loss_at, "grad_fn": grad_fn}


def update_with(optimizer: Any, grads: Any, state: Any, params: Any, offered: Any) -> Any:
    """`optimizer.update` with those of the `offered` arguments that it takes."""
    offered = {"grad": grads, **offered} if "value_fn" in offered else offered
    taken = inspect.signature(optimizer.update).parameters
    if all(x.kind != x.VAR_KEYWORD for x in taken.values()):
        offered = {name: x for name, x in offered.items() if name in taken}
    elif of_kind(state, "SAMState"):  # It takes no others, even at the end of a chain.
        offered = {name: x for name, x in offered.items() if name == "grad_fn"}
    else:  # A line search would hand these on to its value_fn.
        unwanted = {"grad_fn"} if of_kind(state, "HutchinsonState") else {"grad_fn", "obj_fn"}
        offered = {name: x for name, x in offered.items() if name not in unwanted}
    try:
        return optimizer.update(grads, state, params, **offered)
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"The optimiser cannot update from the gradients and {list(offered) or 'no more'}: "
            f"{error} To give it more, call state.apply_gradients(grads, **arguments) yourself."
        ) from error


def updated(
    structure: Structure, weights: Any, moments: Any, grads: Any, update: Callable[..., Any]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The packed weights and moments after `update(grads, opt_state, params)`."""
    # JAX's gradient of a complex weight points downhill only once it is conjugated.
    grads = [g.conj().astype(w.dtype) for g, w in zip(grads, weights, strict=True)]
    updates, new = structure.packing.run(update, grads, moments, weights)
    return optax.apply_updates(tuple(weights), updates), tuple(map(_like, new, moments))


def _like(new: Array, old: Array) -> Array:
    """Keeps a floating leaf's dtype, and any leaf's strong type, so that steps do not retrace."""
    if is_key(old):
        return new
    return new.astype(old.dtype if jnp.issubdtype(old.dtype, jnp.inexact) else new.dtype)


def map_states(fn: Callable[[Any], Any], opt_state: Any, field: str) -> Any:
    """Maps `fn` over the named states that have that field."""

    def has_field(value: Any) -> bool:
        return field in getattr(value, "_fields", ())

    def visit(value: Any) -> Any:
        if not has_field(value):
            return value
        return fn(value._make(map_states(fn, item, field) for item in value))

    return jax.tree.map(visit, opt_state, is_leaf=has_field)


def outline_of(opt_state: Any) -> str:
    """The state classes in order, which tell optimisers apart even where their arrays agree."""

    def names(value: Any) -> list[str]:
        own = [type(value).__name__] if hasattr(value, "_fields") else []
        inner = [name for _, item in entries(value) or () for name in names(item)]
        return own + (list(dict.fromkeys(inner)) if isinstance(value, dict) else inner)

    return ", ".join(names(opt_state))


def carried_over(old: Any, fresh: Any) -> Any:
    """A `fresh` state with the counts and moments of `old`, wherever that has them."""
    known = dict(jax.tree.leaves_with_path(old))

    def carry(keys: Any, new: Any) -> Any:
        if keys not in known or jnp.shape(known[keys]) != jnp.shape(new):
            return new
        return known[keys] if is_key(new) else jnp.astype(known[keys], jnp.result_type(new))

    return jax.tree.map_with_path(carry, fresh)


def schedule_count(opt_state: Any) -> Any:
    """The count that the optimiser's first schedule reads, or `None` if it has no schedule."""
    kinds = "ScaleByScheduleState", "WrappedScheduleState", "InjectHyperparamsState"
    return next((x.count for x in states_in(opt_state) if type(x).__name__ in kinds), None)


def settable_hyperparams(opt_state: Any) -> dict[str, Any]:
    """By name, those under `optax.inject_hyperparams` that no schedule sets."""
    states = (x for x in states_in(opt_state) if "hyperparams" in x._fields)
    return {
        name: value
        for state in states
        for name, value in state.hyperparams.items()
        if name not in getattr(state, "hyperparams_states", ())
    }


def without_settings(opt_state: Any) -> Any:
    """A state less what belongs to the optimiser that made it, and not to the run."""
    opt_state = map_states(lambda x: x._replace(hyperparams={}), opt_state, "hyperparams")
    return map_states(lambda x: x._replace(b1=None), opt_state, "z")


def with_hyperparams(opt_state: Any, values: Mapping[str, Any]) -> Any:
    settable = settable_hyperparams(opt_state).keys()
    if unknown := values.keys() - settable:
        raise ConfigError(
            f"The optimiser has no hyperparameter {min(unknown)!r} to set, but only "
            f"{sorted(settable)}. Build it as optax.inject_hyperparams(optax.adam)(1e-3), with a "
            "number and not a schedule, or pass another optimizer=."
        )

    def set_in(state: Any) -> Any:
        old = state.hyperparams
        return state._replace(
            hyperparams={k: jnp.full_like(x, values.get(k, x)) for k, x in old.items()}
        )

    return map_states(set_in, opt_state, "hyperparams")


def evaluation_weights(opt_state: Any, params: dict[str, Any]) -> dict[str, Any]:
    """Where a schedule-free optimiser's run is to be evaluated."""
    for state in of_kind(opt_state, "ScheduleFreeState"):
        own = {path: params[path] for path, x in state.z.items() if hasattr(x, "shape")}
        state = state._replace(z={path: state.z[path] for path in own})
        params = params | optax.contrib.schedule_free_eval_params(state, own)
    return params


def _miniature(structure: Structure) -> dict[str, Any]:
    """Weights of the model's paths and ranks, with sizes of 2 at most."""
    rng, arrays = np.random.default_rng(0), structure.arrays
    shapes = {path: [min(size, 2) for size in arrays[path].shape] for path in structure.weights}
    return {path: np.asarray(rng.random(x) + 0.5, np.float32) for path, x in shapes.items()}


def require_patient_plateau(structure: Structure) -> None:
    """`reduce_on_plateau` gets each batch's loss, which is noise unless it averages many."""
    if not of_kind(structure.numbered_moments, "ReduceLROnPlateauState"):
        return
    optimizer, params = structure.optimizer, _miniature(structure)
    with jax.core.eval_context():
        _, state = update_with(optimizer, params, optimizer.init(params), params, {"value": 1.0})
        if not all(x.count for x in of_kind(state, "ReduceLROnPlateauState")):
            raise ConfigError(
                "reduce_on_plateau would judge each batch's loss alone, and noise would lower the "
                "rate to nothing. Give it accumulation_size=, such as the steps in an epoch."
            )


def behaviour_of(structure: Structure) -> list[float]:
    """Numbers that tell optimisers apart by what they do, in any release of optax or JAX.

    They come from updates of a miniature model, by gradients of many sizes, at counts that span a
    long schedule. Empty if the optimiser cannot run on that model.
    """
    optimizer, params = structure.optimizer, _miniature(structure)
    counts = np.unique(np.r_[0:12, 2 ** np.arange(3.5, 21, 0.5)]).astype(np.int32)

    def trajectory() -> Any:
        start = optimizer.init(params)
        packing = Packing.of(bundled(params, ""), start, dict.fromkeys(params))
        weights = packing.pack(params)

        def turn(moments: Any, given: Any) -> Any:
            index, count = given
            grads = [jnp.sin(7 * x * (index + 1)) * 100.0 ** (index % 4 - 2) for x in weights]

            def update(grads: Any, state: Any, params: Any) -> Any:
                state = map_states(lambda x: _at_count(x, count), state, "count")
                return update_with(
                    optimizer, grads, state, params, offers(1 + 1 / (index + 1), _bowl)
                )

            updates, new = packing.run(update, grads, moments, weights)
            sizes = (abs(u * x).sum() for u, x in zip(updates, weights, strict=True))
            return tuple(map(_like, new, moments)), sum(sizes)

        given = np.arange(len(counts), dtype=np.float32), counts
        return jax.lax.scan(turn, packing.pack_moments(start), given)[1]

    try:
        return np.nan_to_num(jax.jit(trajectory)()).tolist()  # type: ignore[no-any-return]
    except (TypeError, ValueError, IndexError, AssertionError):  # It was made for certain shapes.
        return []


def _at_count(state: Any, count: Array) -> Any:
    is_window = type(state).__name__ == "ReduceLROnPlateauState"
    return state if is_window else state._replace(count=jnp.astype(count, state.count.dtype))


def _bowl(params: dict[str, Array]) -> Any:
    return sum((x * x).sum() for x in params.values())


def offering(optimizer: Any, offered: dict[str, Any]) -> Callable[..., Any]:
    return functools.partial(update_with, optimizer, offered=offered)


def started(optimizer: Any, weights: dict[str, Any]) -> Any:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ConfigError(
            f"optimizer must be from optax, as optax.adamw(1e-3) is, but got {optimizer!r}."
        )
    try:
        opt_state = optimizer.init(weights)
    except ValueError as error:
        raise ConfigError(
            f"The optimiser does not fit the trained arrays: {error!s:.300} Make its masks for "
            "this model. After freezing or unfreezing, pass it as optimizer= beside model=."
        ) from error
    for name, reason in _REFUSED.items():
        if of_kind(opt_state, name):
            raise ConfigError(f"An optimiser with a {name} {reason}.")
    return opt_state


def as_held(opt_state: Any, wanted: Any, behind: Any) -> Any:
    """A user's optimiser state, in the form in which it is held."""
    opt_state = jax.tree.map(lambda x: x, opt_state)  # Its dicts become plain ones.
    if jax.tree.structure(opt_state) != jax.tree.structure(wanted):  # type: ignore[operator]
        raise ConfigError(
            "opt_state is not a state of this optimiser for this model. Leave it out, and the "
            "counts and moments are carried over by path."
        )
    if behind is not None:
        rates = (x.b1 for x in of_kind(behind, "ScheduleFreeState"))
        opt_state = map_states(lambda x: x._replace(b1=next(rates)), opt_state, "z")
    return carried_over(opt_state, wanted)


def refuse_writing(*args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError(
        "Writing into state.opt_state changes nothing, since a state is immutable. Use "
        "state = state.replace(hyperparams={name: value}), or state.replace(opt_state=...)."
    )


class _ReadOnly(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = update = pop = clear = refuse_writing

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def read_only(opt_state: Any) -> Any:
    return map_states(
        lambda x: x._replace(hyperparams=_ReadOnly(x.hyperparams)), opt_state, "hyperparams"
    )


jax.tree_util.register_pytree_with_keys(
    _ReadOnly,
    lambda table: (
        [(jax.tree_util.DictKey(k), table[k]) for k in sorted(table)],
        tuple(sorted(table)),
    ),
    lambda names, values: dict(zip(names, values, strict=True)),  # type: ignore[arg-type, return-value]
)
