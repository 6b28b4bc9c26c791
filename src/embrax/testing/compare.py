"""Comparing pytrees of arrays on the host."""

from typing import Any

import chex  # type: ignore[import-untyped, unused-ignore]
import jax
import jax.numpy as jnp
import numpy as np

DOUBLE = 1e-9
SINGLE = 1e-4


class NotApplicable(Exception):
    """Raised by a check that has nothing to look at. The message says why."""


def require(condition: object, message: str) -> None:
    """`assert`, which `python -O` cannot remove."""
    if not condition:
        raise AssertionError(message)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def to_host(tree: Any) -> Any:
    """A NumPy copy of every leaf."""

    def copy(x: Any) -> Any:
        x = jax.random.key_data(x) if is_key(x) else x
        # JAX cannot assemble an empty output of pmap from its shards.
        return np.array(x) if np.size(x) else np.zeros(x.shape, x.dtype)

    return jax.tree.map(copy, tree)


def by_name(tree: Any, root: str = "") -> dict[str, Any]:
    return {root + jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def assert_close(actual: Any, expected: Any, what: str, tolerance: float = DOUBLE) -> None:
    """Compares leaf by leaf. Errors count against the largest finite value of the leaf, or 1."""
    named, wanted = by_name(to_host(actual)), jax.tree.leaves(to_host(expected))
    require(len(named) == len(wanted), f"{what}: {len(named)} arrays, not {len(wanted)}.")
    for (name, got), want in zip(named.items(), wanted, strict=True):
        where = f"{what} at {name}" if name else what
        require(got.shape == want.shape, f"{where}: shape {got.shape}, not {want.shape}.")
        got, want = (x.astype(complex if x.dtype.kind == "c" else float) for x in (got, want))
        scale = np.max(np.abs(want), initial=1.0, where=np.isfinite(want))
        try:
            chex.assert_trees_all_close(got, want, rtol=0, atol=tolerance * scale)
        except AssertionError:
            with np.errstate(invalid="ignore"):
                same = (got == want) | (np.isnan(got) & np.isnan(want))
                worst = np.argmax(np.where(same, 0, np.abs(got - want)))
            index = tuple(map(int, np.unravel_index(worst, got.shape)))
            raise AssertionError(
                f"{where}: {got[index]:.12g}, not {want[index]:.12g}, at index {index} "
                f"(tolerance {tolerance * scale:.1g})."
            ) from None


def is_close(actual: Any, expected: Any) -> bool:
    try:
        assert_close(actual, expected, "")
    except AssertionError:
        return False
    return True
