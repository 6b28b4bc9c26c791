"""All contact with JAX's tracing machinery. No other file imports `jax.extend`."""

from typing import Any

import jax
from jax.extend import core


def trace_state() -> object:
    """A token that compares equal only within one level of JAX transforms."""
    return core.get_opaque_trace_state()


def is_traced(value: object) -> bool:
    """Whether `value` stands for an array inside a JAX transform."""
    return isinstance(value, jax.core.Tracer)


def has_axis(axis_name: Any) -> bool:
    """Whether the caller runs under a `pmap`, `shard_map` or `vmap` that names this axis."""
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def varying_axes(*trees: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf varies. Empty unless `check_vma` is on."""
    kinds = (jax.typeof(leaf) for leaf in jax.tree.leaves(trees) if is_traced(leaf))
    return frozenset().union(*(kind.manual_axis_type.varying for kind in kinds))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks every leaf as varying over `axes`, as `check_vma` asks of a scan's first carry."""

    def mark(leaf: Any) -> Any:
        missing = axes - varying_axes(leaf)
        return jax.lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def uses_primitive(jaxpr: Any, name: str) -> bool:
    """Whether a jaxpr, or any nested in it, holds the named primitive."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return any(eqn.primitive.name == name for eqn in jaxpr.eqns) or any(
        uses_primitive(inner, name) for inner in core.subjaxprs(jaxpr)
    )
