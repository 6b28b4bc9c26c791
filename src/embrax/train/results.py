"""What a loss or a metric function returns, as means that can be merged."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.apply import Outcome, run
from embrax.core.arrays import widen
from embrax.core.errors import ConfigError
from embrax.core.mean import Mean, PerExample, Sum
from embrax.core.node import Node
from embrax.core.precision import wide_losses
from embrax.core.replicas import REPLICA_AXIS, MissingAxisError, as_only_replica
from embrax.core.tracing import has_axis

_RESERVED = "loss", "skipped", "loss_scale"


def call_loss(model: Node, fn: Callable[..., Any], batch: Any, key: Array) -> Outcome:
    """Runs `fn(model, batch)` under `apply`. Code that names `REPLICA_AXIS` always finds one."""

    def call() -> Outcome:
        with wide_losses():
            return run(model, lambda bound: fn(bound, batch), key)

    try:
        return call()
    except (NameError, MissingAxisError):  # JAX raises the first. Any other cause comes again.
        if has_axis(REPLICA_AXIS):
            raise
    return Outcome(*as_only_replica(lambda: call()[:2]), False)


def _checked(value: Any, name: str) -> Any:
    parts = (value.total, value.count) if isinstance(value, Mean) else (value,)
    parts = (value.values,) if isinstance(value, PerExample) else parts
    if not all(isinstance(x, jax.Array | np.ndarray | np.generic | int | float) for x in parts):
        raise ConfigError(
            f"{name} must be a scalar, an array of per-example values or an ex.Mean, "
            f"but got {type(value).__name__}."
        )
    return value


def read_metrics(metrics: Any, source: str = "The result of metric_fn") -> dict[str, Any]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise ConfigError(
            f"{source} must be a dict of name to value, such as {{'accuracy': hits}}, "
            f"but got {type(metrics).__name__}."
        )
    return {name: _checked(value, f"The metric {name!r}") for name, value in metrics.items()}


def read_loss(output: Any) -> dict[str, Any]:
    """What a loss function returned, with the loss under `"loss"`."""
    loss, metrics = output if isinstance(output, tuple) and len(output) == 2 else (output, {})
    metrics = read_metrics(metrics, "The second result of loss_fn")
    if taken := [name for name in _RESERVED if name in metrics]:
        raise ConfigError(f"The step reports {taken[0]!r} itself. Give your metric another name.")
    loss = Sum(jnp.sum(_checked(loss, "The loss").total)) if isinstance(loss, Sum) else loss
    return {"loss": _checked(loss, "The loss"), **metrics}


def as_mean(value: Any, rows: int) -> Mean:
    """A scalar counts once for each row, and an array once for each of its values."""
    if isinstance(value, PerExample):
        raise ConfigError("ex.PerExample is for ex.evaluate. In a step, return the array itself.")
    if isinstance(value, Sum):
        return Sum(widen(jnp.asarray(value.total)))
    if isinstance(value, Mean):
        total, count = (widen(jnp.asarray(x)).sum() for x in (value.total, value.count))
        return type(value)(total, jax.lax.stop_gradient(count))
    value = widen(jnp.asarray(value))
    return Mean(value.sum(), float(value.size)) if value.ndim else Mean(value * rows, float(rows))
