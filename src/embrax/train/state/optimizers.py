"""Calling any optax optimiser with what it asks for, and refusing those that need more."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from embrax.core.errors import ConfigError, warn
from embrax.core.static import entries

_REFUSED = {
    "DifferentiallyPrivateAggregateState": "takes a gradient for each example, and a step has only "
    "their mean. Call it in a loop of your own, on jax.vmap(ex.grad(loss), (None, 0))",
    "LookaheadState": "keeps two copies of the parameters. Call it in a loop of your own, on "
    "optax.LookaheadParams.init_synced(ex.trainable(model))",
}


def states_in(value: Any) -> Iterator[Any]:
    """The named states inside an optimiser's state, outermost first."""
    if hasattr(value, "_fields"):
        yield value
    for _, item in entries(value) or ():
        yield from states_in(item)


def _of_kind(opt_state: Any, name: str) -> list[Any]:
    return [state for state in states_in(opt_state) if type(state).__name__ == name]


def require_supported(opt_state: Any) -> None:
    for name, reason in _REFUSED.items():
        if _of_kind(opt_state, name):
            raise ConfigError(f"An optimiser with a {name} {reason}.")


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
    elif _of_kind(state, "SAMState"):  # It takes no others, even at the end of a chain.
        offered = {name: x for name, x in offered.items() if name == "grad_fn"}
    else:  # A line search would hand these on to its value_fn.
        unwanted = {"grad_fn"} if _of_kind(state, "HutchinsonState") else {"grad_fn", "obj_fn"}
        offered = {name: x for name, x in offered.items() if name not in unwanted}
    try:
        return optimizer.update(grads, state, params, **offered)
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"The optimiser cannot update from the gradients and {list(offered) or 'no more'}: "
            f"{error} To give it more, call state.apply_gradients(grads, **arguments) yourself."
        ) from error


def warn_of_plateaus(optimizer: Any, params: Any) -> None:
    """`reduce_on_plateau` gets each batch's loss, which is noise unless it averages many."""

    def counts(params: Any) -> list[Any]:
        state = update_with(optimizer, params, optimizer.init(params), params, {"value": 1.0})[1]
        return [x.count for x in _of_kind(state, "ReduceLROnPlateauState")]

    if _of_kind(jax.eval_shape(optimizer.init, params), "ReduceLROnPlateauState"):
        with jax.ensure_compile_time_eval():
            is_noisy = not all(counts({k: jnp.ones(x.shape, x.dtype) for k, x in params.items()}))
        if is_noisy:
            warn(
                "reduce_on_plateau gets each batch's training loss, so noise will lower the rate. "
                "Give it accumulation_size=, such as the steps in an epoch."
            )


def evaluation_weights(opt_state: Any, params: dict[str, Any]) -> dict[str, Any]:
    """Where a schedule-free optimiser's run is to be evaluated."""
    for state in _of_kind(opt_state, "ScheduleFreeState"):
        own = {path: params[path] for path, x in state.z.items() if hasattr(x, "shape")}
        state = state._replace(z={path: state.z[path] for path in own})
        params = params | optax.contrib.schedule_free_eval_params(state, own)
    return params


def schedule_count(opt_state: Any) -> Any:
    """The count that the optimiser's first schedule reads, or `None` if it has no schedule."""
    kinds = "ScaleByScheduleState", "WrappedScheduleState", "InjectHyperparamsState"
    return next((x.count for x in states_in(opt_state) if type(x).__name__ in kinds), None)
