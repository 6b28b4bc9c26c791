"""Keeping a bad step from changing the state, and raising its error without waiting for it.

Each step passes a *status* on to the next: a fault (see `core/forward/faults.py`), and the count of
steps in a row that were not finite. After a fault no step changes anything, so the host can read
the statuses late, and still holds the last good state.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import is_floating, widen
from embrax.core.errors import EmbraxError, NonFiniteError
from embrax.core.forward.faults import NOT_FINITE, error_of, fault_of, is_error, worst

HEALTHY = np.zeros(3, np.int32)
HAS_STATE = "The last good state is this exception's .state."
_MOST_UNREAD = 64
_LAG_OF_PROCESSES = 8


def all_finite(arrays: Any) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(arrays)], bool).all()


def squared_norm(arrays: Any) -> Any:
    return sum((x * x.conj()).real.sum() for x in map(widen, jax.tree.leaves(arrays)))


def is_usable(loss: Any, grads: Any) -> Array:
    """Whether the loss and the gradient's squared norm are finite.

    That is quicker than a test of each value, and refuses what would overflow in the optimiser.
    """
    return jnp.isfinite(loss) & jnp.isfinite(squared_norm(grads))


def stays_finite(new: Any, old: Any) -> Any:
    """Whether no value that was finite has ceased to be. A running maximum may start at -inf."""
    pairs = [(a, b) for a, b in zip(new, old, strict=True) if a is not b and is_floating(a)]
    if not pairs:
        return True
    now, before = (jnp.concatenate([x.ravel() for x in part]) for part in zip(*pairs, strict=True))
    return (jnp.isfinite(now) | (jnp.isinf(before) & (now == before))).all()


def choose(condition: Any, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def next_status(
    status: Array, fault: Array | None, finite: Array, is_excused: Any, max_skipped: int | None
) -> Array:
    streak = jnp.where(finite, 0, status[2] + ~jnp.asarray(is_excused))
    is_too_long = max_skipped is not None and streak > max_skipped
    fault = worst(fault, fault_of(is_too_long * NOT_FINITE))
    return jnp.where(is_error(status), status, jnp.append(fault, streak))  # type: ignore[arg-type]


class Unread(NamedTuple):
    """A step's status, and a function of the last good state that finds what was not finite."""

    status: Any
    explain: Callable[[Any], str]


def drop_good(unread: tuple[Unread, ...], waits: bool) -> tuple[tuple[Unread, ...], bool]:
    """What is left after the good steps that have finished, and whether its first step failed."""
    for index, (status, _) in enumerate(unread):
        behind = len(unread) - index
        # Processes must all raise in the same call, whichever of them is ahead.
        is_due = status.is_ready() if status.is_fully_addressable else behind > _LAG_OF_PROCESSES
        if not (waits or is_due or behind > _MOST_UNREAD):
            return unread[index:], False
        if is_error(np.asarray(status)):
            return unread[index:], True
    return (), False


def error_in(failed: Unread, state: Any) -> EmbraxError:
    """The error of a step, with `state`, which that step was given and did not change."""
    status, step = np.asarray(failed.status), int(np.min(state.step)) + 1
    if status[0] == NOT_FINITE:
        others = f", nor in the {status[2] - 1} before it" * int(status[2] > 1)
        error: EmbraxError = NonFiniteError(
            f"The loss, the gradient or the update was not finite in step {step}{others}. "
            f"{failed.explain(state)} Check the data, or lower the learning rate. To pass over up "
            f"to n such steps in a row, give max_skipped=n. {HAS_STATE}"
        )
    else:
        error = error_of(status)
        error.args = (f"{error} That was in step {step}. {HAS_STATE}",)
    error.state = state
    return error


@dataclasses.dataclass
class Supervision:
    """What `fit` and the steps that run inside it tell each other about one batch.

    Attributes:
        shares: Each process's rows of `batch`, if the loader knows them.
        max_skipped: That of `fit`, for the steps that have none of their own.
        rows: Those of the whole batch, once a step that raises its own errors has run on it.
        parts: By the `id` of a metric's value, that value and the `Mean` that it was made from.
        verdicts: The status of each such step, and whether it was skipped.
    """

    batch: Any
    shares: tuple[int, ...] | None
    max_skipped: int | None
    rows: int | None = None
    parts: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    verdicts: list[tuple[Array, Array]] = dataclasses.field(default_factory=list)


supervision: contextvars.ContextVar[Supervision | None] = contextvars.ContextVar(
    "embrax_supervision", default=None
)


@contextlib.contextmanager
def supervising(current: Supervision) -> Iterator[None]:
    """Within the block, reading a state waits for nothing: the caller checks it later."""
    token = supervision.set(current)
    try:
        yield
    finally:
        supervision.reset(token)
