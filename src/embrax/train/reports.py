"""The further metrics that a step gives on request."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import widen
from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError
from embrax.train.health import squared_norm


class Update(NamedTuple):
    grads: Sequence[Array]
    before: Sequence[Array]
    after: Sequence[Array]
    replicas: int
    """The length of the weights' leading axis of replicas, or 0 if they have none."""


def _norm(arrays: Iterable[Array], replicas: int = 0) -> Array:
    """Over replicas, the root of the mean square."""
    return jnp.sqrt(squared_norm(list(arrays)) / max(replicas, 1))


def _grad_norm(update: Update) -> Array:
    pairs = zip(update.grads, update.before, strict=True)
    return _norm(g.sum(0) if update.replicas or g.ndim > w.ndim else g for g, w in pairs)


def _update_norm(update: Update) -> Array:
    pairs = zip(update.after, update.before, strict=True)
    return _norm((widen(new) - widen(old) for new, old in pairs), update.replicas)


_REPORTS: dict[str, Callable[[Update], Array]] = {
    "grad_norm": _grad_norm,
    "param_norm": lambda update: _norm(update.after, update.replicas),
    "update_norm": _update_norm,
}


def as_reports(names: str | Iterable[str]) -> tuple[str, ...]:
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return tuple(dict.fromkeys(require_choice("report", x, tuple(_REPORTS)) for x in listed))


def add_reports(metrics: dict[str, Array], names: Sequence[str], update: Update) -> None:
    for name in names:
        if name in metrics:
            raise ConfigError(f"report has {name!r} already. Give your metric another name.")
        metrics[name] = _REPORTS[name](update)
