"""Moving one model's weights towards another's, as for a target network."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from embrax.core.arrays import is_array, widen
from embrax.core.checks import require_probability
from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.apply import refresh
from embrax.core.node import Leaf, N, Node, leaves, rebuild, ties
from embrax.core.tracing import is_traced


def incremental_update(new: Node, old: N, rate: ArrayLike) -> N:
    """`old`, with `rate * new + (1 - rate) * old` for each parameter and floating buffer.

    Counters and other integers are copied from `new`. The mode, frozen flags, settings, constants
    and dtypes stay those of `old`. Hold it in float32: half precision rounds a small step away.

    >>> import jax
    >>> import embrax as ex
    >>> online = ex.nn.PReLU(init=1.0).init(jax.random.key(0))
    >>> target = ex.freeze(ex.nn.PReLU(init=0.0).init(jax.random.key(0))).eval()
    >>> incremental_update(online, target, 0.25).weight
    Array([0.25], dtype=float32)
    """
    for model in (new, old):
        require_initialized("ex.incremental_update", model)
    if jnp.shape(rate):
        raise ShapeError(f"rate must be one number, but has shape {jnp.shape(rate)}.")
    if not is_traced(rate):
        require_probability("rate", float(rate) if is_array(rate) else rate)  # type: ignore[arg-type]
    goals = _saved(new)
    _require_alike(goals, _saved(old))

    def moved(leaf: Leaf) -> Any:
        if leaf.kind == "constant":
            return leaf.value
        start, goal = leaf.value, goals[leaf.path]
        if leaf.saved_as is not None or not jnp.issubdtype(start.dtype, jnp.inexact):
            return jnp.copy(goal)  # A train step may be given the memory of `new`.
        mixed = rate * widen(goal) + (1 - rate) * widen(start)
        # Rounding must not make a weight drift that the two share.
        return jnp.where((goal == start) | (rate == 1), goal, mixed).astype(start.dtype)

    return rebuild(refresh(old), moved)


def _saved(model: Node) -> dict[str, Any]:
    """The parameters and buffers, a tied one under each of its paths."""
    arrays = {x.path: x.value for x in leaves(refresh(model)) if x.kind != "constant"}
    return arrays | {alias: arrays[source] for alias, source in ties(model).items()}


def _require_alike(new: dict[str, Any], old: dict[str, Any]) -> None:
    for path in new | old:
        found = [f"has shape {x[path].shape}" if path in x else "is missing" for x in (new, old)]
        if found[0] != found[1]:
            raise ConfigError(
                f"ex.incremental_update needs two models with the same arrays, but {path} "
                f"{found[0]} in the new one and {found[1]} in the old. Start the old one as a "
                "copy, such as model.eval()."
            )
