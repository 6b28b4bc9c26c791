"""What a loss or a metric function returns, as means that can be merged."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import widen
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.apply import Outcome, run
from embrax.core.forward.replicas import REPLICA_AXIS, MissingAxisError, as_only_replica
from embrax.core.module.bundle import unbundled
from embrax.core.node import Node
from embrax.core.numerics.mean import Mean, PerExample, Sum
from embrax.core.numerics.precision import wide_losses
from embrax.core.tracing import has_axis

_RESERVED = "loss", "skipped", "loss_scale"


def call_loss(
    model: Node, fn: Callable[..., Any], arguments: Sequence[Any], key: Array, step: Array | None
) -> Outcome:
    """Runs `fn(model, *arguments)` under `apply`. Code that names `REPLICA_AXIS` finds one."""

    def call(bound: Node) -> Any:
        with wide_losses():
            return fn(unbundled(bound), *arguments)

    try:
        return run(model, call, key, step=step)
    except (NameError, MissingAxisError):  # JAX raises the first. Any other cause comes again.
        if has_axis(REPLICA_AXIS):
            raise
    return Outcome(*as_only_replica(lambda: run(model, call, key, step=step)[:2]), False)


def _checked(value: Any, name: str) -> Any:
    parts = (value.total, value.count) if isinstance(value, Mean) else (value,)
    parts = tuple(jax.tree.leaves(value)) if isinstance(value, PerExample) else parts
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
    if isinstance(loss, PerExample):
        raise ConfigError("ex.PerExample is for metrics. As the loss, return the array itself.")
    return {"loss": _checked(loss, "The loss"), **metrics}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bare(Mean):
    """A result that does not say how its parts combine. `parts.py` checks that they average."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BareScalar(Bare):
    """One that counts once for each row."""


def as_result(name: str, value: Any, rows: int) -> Any:
    """A scalar counts once for each row, and an array once for each of its values.

    `rows` is 0 for a batch that has none.
    """
    if isinstance(value, PerExample):
        shapes = map(jnp.shape, jax.tree.leaves(value))
        if wrong := [x for x in shapes if not x or (rows and x[0] != rows)]:
            raise ShapeError(
                f"{name} needs a row for each of the batch's {rows} examples, but has shape "
                f"{wrong[0]}. Keep the examples on the first axis."
            )
        return jax.tree.map(jnp.asarray, value)
    if isinstance(value, Sum):
        return jax.tree.map(_wide, value)
    if isinstance(value, Mean):
        total, count = (_wide(x).sum() for x in (value.total, value.count))
        return type(value)(total, jax.lax.stop_gradient(count))
    kind = (Bare if value.ndim else BareScalar) if isinstance(value, jax.Array) else Mean
    value, rows = _wide(value), max(rows, 1)
    total, size = (value.sum(), value.size) if value.ndim else (value * rows, rows)
    return kind(total, _wide(np.float32(size)))


def _wide(value: Any) -> Array:
    return widen(jnp.asarray(value))


@jax.tree_util.register_pytree_node_class
class Scattered(Sum):
    """Some examples' rows among zeros, so that adding slices and shards puts all in order."""

    def __init__(self, rows: PerExample, dtypes: tuple[Any, ...]) -> None:
        super().__init__(rows)
        object.__setattr__(self, "count", dtypes)

    @classmethod
    def of(cls, rows: PerExample, places: Any, total: int) -> "Scattered":
        def spread(x: Array) -> Array:
            if not total:
                return x
            x = x.astype(jnp.int32) if x.dtype == bool else x
            return jnp.zeros((total, *x.shape[1:]), x.dtype).at[places].set(x)

        return cls(jax.tree.map(spread, rows), tuple(x.dtype for x in jax.tree.leaves(rows)))

    def in_order(self) -> Any:
        """The `PerExample` of the whole batch, once all parts are added."""
        arrays, structure = jax.tree.flatten(self.total)
        return jax.tree.unflatten(structure, map(jnp.astype, arrays, self.count))

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.total,), self.count

    @classmethod
    def tree_unflatten(cls, dtypes: Any, children: Any) -> "Scattered":
        return cls(children[0], dtypes)
