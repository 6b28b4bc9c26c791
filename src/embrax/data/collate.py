"""Turning other libraries' arrays into NumPy, and samples into a batch."""

import mmap
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from embrax.core.arrays import require_fits
from embrax.core.errors import ShapeError

Collate: TypeAlias = Callable[[list[Any]], Any]
Path: TypeAlias = tuple[Any, ...]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy, JAX or torch array, or a table that converts to one."""
    return (
        isinstance(value, np.ndarray | jax.Array)
        or is_tensor(value)
        or hasattr(type(value), "to_numpy")
    )


def is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def spread(size: int, count: int = 64) -> list[int]:
    """Up to `count` evenly spaced indices, with the first and the last."""
    return sorted({i * (size - 1) // (count - 1) for i in range(count) if size})


def to_numpy(value: Any) -> NDArray[Any]:
    """`value` in NumPy, sharing its memory where it is on the host."""
    if is_tensor(value):
        if str(value.dtype) == "torch.bfloat16":  # torch cannot export it.
            bits = value.detach().view(sys.modules["torch"].int16)
            return np.asarray(to_numpy(bits).view(jnp.bfloat16))
        value = value.numpy(force=True)
    elif isinstance(value, np.ma.MaskedArray):
        raise ShapeError(
            "A masked array would lose its mask in a batch. "
            "Pass array.filled(value), and the mask as an array of its own."
        )
    # NumPy's own string dtypes drop trailing zero bytes.
    return np.asarray(value, object if isinstance(value, str | bytes) else None)


def as_tree(value: Any) -> Any:
    """JAX sees only true dicts as trees, but `.npz` files and tokenizers give other mappings."""
    if isinstance(value, Mapping) and jax.tree_util.all_leaves([value]):
        return dict(value)
    return value


def _is_vector(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return not value or isinstance(value[0], numbers.Number | np.generic) or _is_vector(value[0])


def flatten_sample(sample: Any) -> tuple[list[Any], Any]:
    """A sample's leaves and structure. A list of numbers is one leaf."""
    if isinstance(sample, list) and any(map(is_array, sample)):
        sample_is_leaf = False  # [label, image]
    else:
        sample_is_leaf = _is_vector(sample)
    return jax.tree.flatten(
        as_tree(sample), lambda node: sample_is_leaf if node is sample else _is_vector(node)
    )


def leaf_paths(structure: Any) -> list[Path]:
    return [
        x for x, _ in jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    ]


def leaf_names(root: str, structure: Any) -> list[str]:
    """How errors spell each leaf: `data['x']`."""
    return [root + jax.tree_util.keystr(path) for path in leaf_paths(structure)]


def dotted(path: Path) -> str:
    """How `pad` spells a field: `text.ids`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def pad_for(path: Path) -> str:
    """The argument that pads one field, for an error to suggest."""
    name = dotted(path)
    return f"pad={{{name if name.isdigit() else repr(name)}: 0}}" if path else "pad=0"


def checked(batch: Any) -> Any:
    def check(path: Any, leaf: Any) -> Any:
        leaf = to_numpy(leaf) if is_tensor(leaf) else leaf
        array = np.asarray(leaf) if isinstance(leaf, np.generic) else leaf
        require_fits(array, f"batch{jax.tree_util.keystr(path)}")
        return leaf

    batch = as_tree(batch)
    return jax.tree.map_with_path(check, batch)


def assemble(samples: list[Any], indices: Sequence[int], collate_fn: Collate | None) -> Any:
    return checked(collate(samples, indices) if collate_fn is None else collate_fn(samples))


def collate(samples: Sequence[Any], indices: Sequence[int], root: Path = ()) -> Any:
    """Stacks samples of one structure, or their parts at `root`. `indices` name them in errors."""
    rows, structures = zip(*map(flatten_sample, samples), strict=True)
    for index, sample, structure in zip(indices, samples, structures, strict=True):
        if not structure.num_leaves and not root:
            raise ShapeError(f"Sample {index} is {sample!r}, which holds no array.")
        if structure != structures[0]:
            raise structures_differ(root, (structure, structures[0]), (index, indices[0]))
    columns = zip(leaf_paths(structures[0]), zip(*rows, strict=True), strict=True)
    return structures[0].unflatten([_stack(root + path, x, indices) for path, x in columns])


def structures_differ(root: Path, pair: tuple[Any, Any], indices: tuple[int, int]) -> ShapeError:
    stem = "sample" + jax.tree_util.keystr(root)
    odd = sorted(set(leaf_names(stem, pair[0])) ^ set(leaf_names(stem, pair[1])))
    return ShapeError(
        f"Sample {indices[0]} has the structure {pair[0]}, but sample {indices[1]} has {pair[1]}"
        f"{f': only one has {odd[0]}' if odd else ''}. Give all samples one structure, name a "
        "ragged field in pad=, or pass collate_fn=."
    )


def row_to_numpy(value: Any, name: str, index: int) -> NDArray[Any]:
    try:
        return to_numpy(value)
    except ValueError as error:
        if not isinstance(value, list | tuple):
            raise
        raise ShapeError(
            f"{name} is ragged within sample {index}: its items differ in shape. pad evens out "
            "the first axis only, so make them alike, or pass a collate_fn= instead."
        ) from error


def _stack(path: Path, values: Sequence[Any], indices: Sequence[int]) -> NDArray[Any]:
    name = "sample" + jax.tree_util.keystr(path)
    try:
        arrays = [to_numpy(value) for value in values]
    except ValueError:  # Only now is it worth knowing which sample each one is.
        arrays = [row_to_numpy(x, name, index) for x, index in zip(values, indices, strict=True)]
    first = arrays[0]
    for index, value, array in zip(indices, values, arrays, strict=True):
        if array.dtype == object and not isinstance(value, str | bytes | np.ndarray):
            raise ShapeError(
                f"{name} is a {type(value).__name__} in sample {index}, which no numeric "
                "array can hold. Convert it in the dataset, or pass collate_fn=."
            )
        if array.shape != first.shape or (array.dtype.kind in "OSU") != (first.dtype.kind in "OSU"):
            raise ShapeError(
                f"{name} has shape {array.shape} and dtype {array.dtype} in sample {index}, "
                f"but shape {first.shape} and dtype {first.dtype} in sample {indices[0]}. "
                + fix_for_shapes(path, array.shape, first.shape)
            )
    if len({array.dtype for array in arrays}) > 1:  # Integers may be promoted to floats.
        for array in arrays:
            require_fits(array, name)
    return np.stack(arrays)


def fix_for_shapes(path: Path, one: tuple[int, ...], other: tuple[int, ...]) -> str:
    if one and other and one != other and (one[1:] == other[1:] or (0,) in (one, other)):
        return f"Name it in pad, as in {pad_for(path)}, or pass a collate_fn= that pads."
    return "Make them alike, or pass a collate_fn= that pads. pad= evens out a first axis only."
