"""What a loader reads from: a pytree of arrays, a dataset that is indexed, or a stream."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from numpy.typing import NDArray

from embrax.core.arrays import require_fits
from embrax.core.errors import ConfigError, ShapeError
from embrax.data.collate import (
    Collate,
    as_tree,
    checked,
    fix_for_shapes,
    flatten_sample,
    is_array,
    is_mapped,
    leaf_names,
    leaf_paths,
    pad_for,
    spread,
    to_numpy,
)
from embrax.data.identity import held_data
from embrax.data.order import Indices
from embrax.data.parts import epoch_takers, is_stream
from embrax.data.stream import Stream

_HASHED_WHOLE = 2**20
_HASHED_ROWS = 64


def _fingerprint(arrays: Iterable[NDArray[Any]]) -> str:
    """A hash of small arrays, and of evenly spread parts of large ones."""
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        if array.dtype.hasobject:
            digest.update(ascii([x for x in array.flat[:_HASHED_ROWS] if type(x) is str]).encode())
        elif array.nbytes <= _HASHED_WHOLE or not array.ndim:
            digest.update(array.tobytes())
        else:
            for row in spread(len(array)):
                part = array[row : row + 1]
                digest.update(part.flat[:: 1 + part.size // 4096].tobytes())
    return digest.hexdigest()


def _layout(names: Iterable[str], arrays: Iterable[NDArray[Any]]) -> str:
    return ", ".join(
        f"{name}: {x.dtype}{list(x.shape)}" for name, x in zip(names, arrays, strict=True)
    )


class Arrays:
    """A pytree of arrays with one row for each sample."""

    def __init__(self, data: Any, collate_fn: Collate | None) -> None:
        leaves, structure = jax.tree.flatten(data)
        self._structure: Any = structure
        self._names = leaf_names("data", self._structure)
        self._collate_fn = collate_fn
        if not leaves:
            raise ConfigError(f"data must hold at least one array, but got {data!r}.")
        for name, leaf in zip(self._names, leaves, strict=True):
            if not is_array(leaf) or not len(leaf.shape):
                found = "an array of shape ()" if is_array(leaf) else f"a {type(leaf).__name__}"
                raise ShapeError(
                    f"{name} must be an array with a row for each sample, but is {found}. "
                    "Convert each column with np.asarray, or pass a list of samples."
                )
        self._arrays = [to_numpy(leaf) for leaf in leaves]
        self.size = len(self._arrays[0])
        self.in_memory = not any(map(is_mapped, self._arrays))
        for name, array in zip(self._names, self._arrays, strict=True):
            if len(array) != self.size:
                raise ShapeError(
                    f"The arrays must have one length, but {self._names[0]} has {self.size} rows "
                    f"and {name} has {len(array)}. Put the samples on the first axis of each."
                )
            if not is_mapped(array):
                require_fits(array, name)

    @property
    def data(self) -> Any:
        return self._structure.unflatten(self._arrays)

    def read(self, indices: Indices) -> Any:
        # np.take would first copy the whole of a strided array.
        columns = [array[indices] for array in self._arrays]
        if self._collate_fn is not None:
            rows = zip(*columns, strict=True)
            return checked(self._collate_fn([self._structure.unflatten(row) for row in rows]))
        for name, column in zip(self._names, columns, strict=True):
            require_fits(column, name)
        return self._structure.unflatten(columns)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        layout = _layout(self._names, self._arrays)
        return {"length": self.size, "layout": layout, "fingerprint": _fingerprint(self._arrays)}


def _flatten_columns(data: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(data, lambda node: isinstance(node, list))


class _Columns:
    """A pytree of lists and arrays, each with an item for each sample, seen as the samples."""

    def __init__(self, data: Any) -> None:
        leaves, self._structure = _flatten_columns(data)
        if not leaves:
            raise ConfigError(f"data must hold at least one column, but got {data!r}.")
        names = leaf_names("data", self._structure)
        for name, leaf in zip(names, leaves, strict=True):
            if not (isinstance(leaf, list | range) or (is_array(leaf) and len(leaf.shape))):
                raise ShapeError(
                    f"{name} must be a list or an array with an item for each sample, but is "
                    f"{leaf!r:.40}. Make each column a list, or pass a list of samples."
                )
            if len(leaf) != len(leaves[0]):
                raise ShapeError(
                    f"The columns must have one length, but {names[0]} has {len(leaves[0])} items "
                    f"and {name} has {len(leaf)}. Make each a list with an item for each sample."
                )
        self._columns = [to_numpy(leaf) if is_array(leaf) else leaf for leaf in leaves]

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: int) -> Any:
        return self._structure.unflatten([column[index] for column in self._columns])


@held_data.register
def _data_of(columns: _Columns) -> Any:
    return columns._structure.unflatten(columns._columns)


class Dataset:
    """Anything with `__len__` and `__getitem__`."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.in_memory = isinstance(data, list | range | _Columns)
        self.has_epochs = bool(epoch_takers(data))
        self.reads_many = callable(getattr(type(data), "__getitems__", None))

    @property
    def size(self) -> int:
        return len(self.data)

    def samples(self, indices: list[int]) -> list[Any]:
        """Several samples at once, from a dataset that `reads_many`."""
        try:
            return list(self.data.__getitems__(indices))
        except Exception as error:
            error.add_note(f"Raised while the DataLoader read the samples {indices}.")
            raise

    def held(self) -> Iterator[Any]:
        """Every sample of data that is in memory."""
        return map(self.data.__getitem__, range(self.size))

    def sample(self, index: int) -> Any:
        try:
            return self.data[index]
        except Exception as error:
            error.add_note(f"Raised while the DataLoader read sample {index}.")
            raise

    @property
    def identity(self) -> dict[str, Any]:
        if not self.in_memory:
            # Reading a sample may be slow, be random, or be another process's job.
            return {"length": self.size, "layout": f"a {type(self.data).__name__}"}
        return {"length": self.size, **self._contents}

    @functools.cached_property
    def _contents(self) -> dict[str, str]:
        layout, arrays = "", []
        for index in spread(self.size):
            with contextlib.suppress(TypeError, ValueError):  # Only a collate_fn can read it.
                leaves, structure = flatten_sample(self.data[index])
                arrays += (found := [to_numpy(leaf) for leaf in leaves])
                layout = layout or _layout(leaf_names("sample", structure), found)
        return {"layout": layout, "fingerprint": _fingerprint(arrays)}


def _holds_columns(data: list[Any], batch_size: int) -> bool:
    """Whether a list is `[x, y]` and not `[sample, sample]`. Refuses one that could be either."""
    if not data or not all(is_array(item) and len(item.shape) for item in data):
        return False
    shapes = [tuple(item.shape) for item in data]
    alike = len(set(shapes)) == 1
    if len({shape[0] for shape in shapes}) == 1 and shapes[0][0] > len(data):
        if not alike or len({item.dtype for item in data}) > 1:
            return True
        if len(data) <= min(batch_size, 3):
            raise ConfigError(
                f"data is a list of {len(data)} arrays of shape {shapes[0]}, which could be "
                f"{len(data)} samples or {shapes[0][0]}. Pass np.stack(data) for {len(data)}, "
                f"or tuple(data) for {shapes[0][0]}."
            )
    if not alike and batch_size > 1:
        other = next(i for i, shape in enumerate(shapes) if shape != shapes[0])
        raise ShapeError(
            f"data[0] has shape {shapes[0]}, but data[{other}] has shape {shapes[other]}. "
            f"{fix_for_shapes((), shapes[0], shapes[other])} Arrays with a row for each "
            "sample need one length, and go in a tuple or dict."
        )
    return False


def _refuse_ragged_columns(data: Any) -> None:
    leaves, structure = _flatten_columns(data)
    for path, column in zip(leaf_paths(structure), leaves, strict=True):
        rows = column if isinstance(column, list) else ()
        lengths = {len(x) for x in rows if isinstance(x, list) or (is_array(x) and len(x.shape))}
        if len(lengths) > 1:
            raise ShapeError(
                f"data{jax.tree_util.keystr(path)} is ragged: its rows have lengths from "
                f"{min(lengths)} to {max(lengths)}. Name it in pad, as in {pad_for(path)}."
            ) from None


def as_source(
    data: Any, batch_size: int, collate_fn: Collate | None, by_sample: bool
) -> Arrays | Dataset | Stream:
    """`by_sample` says that samples are padded or transformed, so they need not be alike."""
    if isinstance(data, list):
        columns = collate_fn is None and not by_sample and _holds_columns(data, batch_size)
        return Arrays(data, None) if columns else Dataset(data)
    data = as_tree(data)
    if is_array(data) or not jax.tree_util.all_leaves([data]):
        if by_sample:
            return Dataset(_Columns(data))
        try:
            return Arrays(data, collate_fn)
        except ShapeError:
            _refuse_ragged_columns(data)
            raise
    if is_stream(data):
        return Stream(data)
    if isinstance(data, str | bytes) or not all(
        hasattr(data, method) for method in ("__len__", "__getitem__")
    ):
        fix = "Call it, and pass the result." if callable(data) else "Pass a list of samples."
        raise ConfigError(
            "data must be a pytree of arrays, have __len__ and __getitem__, or be a stream of "
            f"samples in a fixed order, but got a {type(data).__name__}. {fix}"
        )
    return Dataset(data)
