"""Checking a batch, and spreading its rows over devices and processes."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from embrax.core.arrays import require_fits
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.node import Node, leaves
from embrax.core.processes import exchange, loader_claims
from embrax.core.tracing import is_traced
from embrax.parallel.devices import by_rows, described
from embrax.parallel.virtual import is_virtual, require_real

_AS_EXTRA = "step(state, batch, value), or extra=(value,) for fit and evaluate"


def _names(batch: Any) -> list[str]:
    return ["batch" + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batch)]


def require_no_model(batch: Any) -> None:
    for path, item in jax.tree.leaves_with_path(batch, lambda x: isinstance(x, Node)):
        if isinstance(item, Node) and any(leaf.kind == "param" for leaf in leaves(item)):
            raise ShapeError(
                f"batch{jax.tree_util.keystr(path)} is a model, whose weights would be split by "
                f"rows across devices and slices. Pass it as an extra argument: {_AS_EXTRA}."
            )


def check_batch(batch: Any, *, is_cut: bool = True, may_be_empty: bool = False) -> tuple[Any, int]:
    """The batch as a pytree of arrays that nobody else changes, and its number of rows.

    One that is not cut may be any pytree of arrays. It has 0 rows unless all agree on a count.
    """
    arrays, structure = jax.tree.flatten(batch)
    for index, leaf in enumerate(arrays):
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            if isinstance(leaf, Mapping):  # A tokenizer's output, which JAX takes for a leaf.
                arrays[index] = dict(leaf)
                opened = jax.tree.unflatten(structure, arrays)
                return check_batch(opened, is_cut=is_cut, may_be_empty=may_be_empty)
            # JAX reads NumPy's memory in its own time, by when the caller may have refilled it.
            leaf = arrays[index] = np.asarray(leaf).copy()
            if leaf.dtype.kind in "OSUMm":
                raise ShapeError(
                    f"{_names(batch)[index]} must be a numeric array, but has dtype {leaf.dtype}. "
                    "Encode it, or leave it out of the batch."
                )
            if leaf.dtype.itemsize == 8 and leaf.dtype.kind in "iu":
                require_fits(leaf, _names(batch)[index])
    sizes = {leaf.shape[:1] for leaf in arrays}
    if sizes == {(0,)} and not may_be_empty:
        raise _empty()
    has_rows = len(sizes) == 1 and () not in sizes
    if is_cut and not has_rows:
        raise _cannot_cut(batch, arrays)
    return jax.tree.unflatten(structure, arrays), sizes.pop()[0] if has_rows else 0


def _cannot_cut(batch: Any, arrays: list[Any]) -> ShapeError:
    require_no_model(batch)
    sizes = (
        f"{name} has {x.shape[0]}" if x.ndim else f"{name} is a scalar"
        for name, x in zip(_names(batch), arrays, strict=True)
    )
    return ShapeError(
        "To be cut across devices or slices, each array of a batch needs the same number of rows, "
        f"but {', '.join(sizes) or 'the batch is empty'}. Put the examples on the first axis of "
        f"each. Pass what is the same for all examples as an extra argument: {_AS_EXTRA}."
    )


def _empty() -> ShapeError:
    return ShapeError("The batch is empty: it has 0 rows. Pass at least one example.")


def describe_batch(batch: Any, *, with_rows: bool = True) -> str:
    """Each leaf's name, dtype and shape."""
    return ", ".join(
        f"{name} {jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)}"
        f"[{','.join(map(str, leaf.shape if with_rows else ('rows', *leaf.shape[1:])))}]"
        for name, leaf in zip(_names(batch), jax.tree.leaves(batch), strict=True)
    )


def split_sizes(rows: int, parts: int) -> tuple[int, ...]:
    """The sizes that `np.array_split` gives."""
    return tuple(rows // parts + (part < rows % parts) for part in range(parts))


class Rows(NamedTuple):
    """Where the real rows of a padded batch are: the start and count of each process's share.

    A batch without rows, such as a graph or `None`, has a total of 0, and is never cut.
    """

    spans: tuple[tuple[int, int], ...] = ((0, 0),)

    @property
    def total(self) -> int:
        return sum(count for _, count in self.spans)

    def unpadded(self, batch: Any) -> Any:
        if not self.total:
            return batch
        return jax.tree.map(
            lambda x: jnp.concatenate([x[start : start + n] for start, n in self.spans]), batch
        )

    def micro_sizes(self, replicas: int, accumulate: int) -> list[tuple[int, ...]]:
        """For each replica, its rows in each of the `accumulate` slices of the batch."""
        slices = [split_sizes(size, replicas) for size in split_sizes(self.total, accumulate)]
        return [tuple(sizes[replica] for sizes in slices) for replica in range(replicas)]

    def dealt(self, batch: Any, replicas: int, accumulate: int) -> Any:
        """The batch in equal blocks, each holding one replica's rows of every slice in turn."""
        if not self.total:
            return batch
        real = np.concatenate([np.arange(start, start + count) for start, count in self.spans])
        slices = [np.array_split(part, replicas) for part in np.array_split(real, accumulate)]
        hands = [np.concatenate([parts[r] for parts in slices]) for r in range(replicas)]
        order = np.concatenate([np.pad(hand, (0, len(hands[0]) - len(hand))) for hand in hands])
        return jax.tree.map(
            lambda x: x if np.array_equal(order, np.arange(len(x))) else x[order], batch
        )


def _padded(leaf: Any, rows: int) -> Any:
    if len(leaf) == rows:
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf[np.arange(rows) % len(leaf)]
    pad = jnp.pad if is_traced(leaf) else np.pad
    return pad(leaf, [(0, rows - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))


def _is_cut(batch: Any, mesh: Mesh | None, slices: int) -> bool:
    return slices > 1 or (mesh is not None and mesh.size > 1 and bool(jax.tree.leaves(batch)))


def describe_placed(batch: Any, mesh: Mesh | None, slices: int) -> tuple[Any, Rows]:
    """The shapes and places that `place_batch` gives, if every process has a share like `batch`.

    For virtual devices `batch` is the whole.
    """
    batch, rows = check_batch(batch, is_cut=_is_cut(batch, mesh, slices))
    if mesh is None or not rows:
        return jax.tree.map(described, batch), Rows(((0, rows),))
    is_shared = mesh.is_multi_process and not is_virtual(mesh.devices.flat[0])
    shares = jax.process_count() if is_shared else 1
    each = rows + -rows % (mesh.size // shares)

    def place(leaf: Any) -> Any:
        return described(leaf, by_rows(mesh)).update(shape=(each * shares, *leaf.shape[1:]))

    return jax.tree.map(place, batch), Rows(tuple((i * each, rows) for i in range(shares)))


def place_batch(
    batch: Any,
    mesh: Mesh | None,
    activity: str,
    shares: tuple[int, ...] | None = None,
    slices: int = 1,
    **must_agree: object,
) -> tuple[Any, Rows]:
    """The batch padded to split by rows over the mesh, and where its real rows are.

    With several processes `batch` is this one's share. Unless `shares` gives every process's row
    count, the processes exchange theirs, and check that they agree on everything else.
    """
    require_real(mesh)
    spans_processes = mesh is not None and mesh.is_multi_process
    is_cut = _is_cut(batch, mesh, slices)
    batch, rows = check_batch(batch, is_cut=is_cut, may_be_empty=spans_processes)
    if mesh is None or not (rows or is_cut):
        return batch, Rows(((0, rows),))
    sharding = by_rows(mesh)
    if not spans_processes:

        def place(leaf: Any) -> Any:
            leaf = _padded(leaf, rows + -rows % mesh.size)
            is_placed = isinstance(leaf, np.ndarray) or is_traced(leaf) or leaf.sharding == sharding
            return leaf if is_placed else jax.device_put(leaf, sharding)

        return jax.tree.map(place, batch), Rows(((0, rows),))
    owned = collections.Counter(device.process_index for device in mesh.devices.flat)
    counts = [owned[process] for process in range(jax.process_count())]
    if not all(counts):
        raise ConfigError("devices must be all this process's own, or include every process's.")
    if any(
        is_traced(x) or not getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(batch)
    ):
        raise ConfigError(
            "With several processes, pass this process's share of the batch as ordinary arrays, "
            "and call the step outside any jax.jit."
        )
    if shares is None:
        shape = describe_batch(batch, with_rows=False)
        shares = tuple(exchange(activity, rows, batch_shape=shape, **loader_claims, **must_agree))
    if not any(shares):
        raise _empty()
    each = max(-(-share // count) for share, count in zip(shares, counts, strict=True))
    starts = (each * np.cumsum([0, *counts[:-1]])).tolist()

    def assemble(leaf: Any) -> Any:
        local = _padded(np.asarray(leaf), each * counts[jax.process_index()])
        shape = (each * mesh.size, *leaf.shape[1:])
        return jax.make_array_from_process_local_data(sharding, local, shape)

    return jax.tree.map(assemble, batch), Rows(tuple(zip(starts, shares, strict=True)))
