"""The arguments of a loss beside the batch, which every device sees whole."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from embrax.core.arrays import require_fits
from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError
from embrax.core.forward.apply import map_modules
from embrax.core.node import Node
from embrax.core.processes import checksum, exchange
from embrax.core.tracing import is_top_level, is_traced
from embrax.parallel.devices import described, put, replicated

_NUMERIC = np.ndarray, np.generic, bool, int, float, complex


def as_extra(extra: Any) -> tuple[Any, ...]:
    if not isinstance(extra, tuple | list):
        raise ConfigError(
            f"extra is a tuple of further arguments, but got a {type(extra).__name__}. "
            "For one, write extra=(value,)."
        )
    return tuple(extra)


def _checked(extra: Any) -> tuple[list[Any], Any]:
    arrays, structure = jax.tree.flatten(extra)
    for index, leaf in enumerate(arrays):
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            continue
        require_fits(leaf, "An extra argument")
        if isinstance(leaf, np.ndarray):  # JAX may read it after the caller has refilled it.
            arrays[index] = leaf.copy()
        if not isinstance(leaf, _NUMERIC) or np.dtype(getattr(leaf, "dtype", int)).kind in "OSU":
            map_modules(_require_initialized, extra)
            path = jax.tree_util.keystr(jax.tree.leaves_with_path(extra)[index][0])
            raise ConfigError(
                f"extra{path} is a {type(leaf).__name__}, but extras hold only arrays, numbers and "
                "models. Bind a setting to the function instead, with functools.partial."
            )
    return arrays, structure


def _require_initialized(model: Node) -> None:
    require_initialized("An extra argument", model)


class ExtraPlacer:
    """Puts extras on a mesh. An array that comes again, as a teacher's do, is moved only once."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh = mesh
        self._moved: dict[int, tuple[Any, Any]] = {}

    def _is_placed(self, leaf: Any) -> bool:
        """An array that is split over the mesh stays so, and is gathered where it is used."""
        held = None if is_traced(leaf) else getattr(leaf, "sharding", None)
        return is_traced(leaf) or (isinstance(held, NamedSharding) and held.mesh == self._mesh)

    def place(self, extra: Any) -> Any:
        arrays, structure = _checked(extra)
        if self._mesh is None or not is_top_level():
            return jax.tree.unflatten(structure, arrays)
        known, loose = self._moved, [x for x in arrays if not self._is_placed(x)]
        fresh = [x for x in loose if id(x) not in known]
        if self._mesh.is_multi_process:
            values = [x if isinstance(x, jax.Array) else np.asarray(x) for x in fresh]
            sums = exchange("passing extra arguments", [len(values), checksum(values)])
            if len({total for count, total in sums if count == len(values)}) > 1:
                raise ConfigError(
                    "The processes pass different extra arguments, which would leave each device "
                    "with its own. Pass the same in all, and put what differs in the batch."
                )
        # JAX places a number itself, and keeps its weak type.
        moved = {
            id(x): known.get(id(x)) or (x, put(x, replicated(self._mesh)))
            for x in loose
            if isinstance(x, jax.Array)
        }
        self._moved = moved
        return jax.tree.unflatten(structure, [moved.get(id(x), (x, x))[1] for x in arrays])

    def describe(self, extra: Any) -> Any:
        """The shapes and places that `place` gives."""

        def describe(leaf: Any) -> Any:
            if not hasattr(leaf, "dtype"):
                return leaf
            is_kept = self._mesh is None or self._is_placed(leaf)
            return described(leaf, None if is_kept else replicated(self._mesh))  # type: ignore[arg-type]

        _checked(extra)
        return jax.tree.map(describe, extra)
