"""Turning other libraries' arrays into NumPy, and samples into a batch."""

import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from embrax.core.errors import ShapeError
from embrax.data.checks import require_fits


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


def leaf_names(root: str, structure: Any) -> list[str]:
    """How errors spell each leaf: `data['x']`."""
    pairs = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return [root + jax.tree_util.keystr(path) for path, _ in pairs]


def collate(samples: Sequence[Any], indices: Sequence[int]) -> Any:
    """Stacks samples of one structure, leaf by leaf. `indices` name them in errors."""
    rows, structures = zip(*map(flatten_sample, samples), strict=True)
    for index, sample, structure in zip(indices, samples, structures, strict=True):
        if not structure.num_leaves:
            raise ShapeError(f"Sample {index} is {sample!r}, which holds no array.")
        if structure != structures[0]:
            raise ShapeError(
                f"Sample {index} has the structure {structure}, but sample {indices[0]} has "
                f"{structures[0]}. Give all samples one structure, or pass collate_fn=."
            )
    columns = zip(leaf_names("", structures[0]), zip(*rows, strict=True), strict=True)
    return structures[0].unflatten([_stack(name, column, indices) for name, column in columns])


def _stack(name: str, values: Sequence[Any], indices: Sequence[int]) -> NDArray[Any]:
    arrays = [to_numpy(value) for value in values]
    first = arrays[0]
    for index, value, array in zip(indices, values, arrays, strict=True):
        if array.dtype == object and not isinstance(value, str | bytes | np.ndarray):
            raise ShapeError(
                f"sample{name} is a {type(value).__name__} in sample {index}, which no numeric "
                "array can hold. Convert it in the dataset, or pass collate_fn=."
            )
        if array.shape != first.shape or (array.dtype.kind in "OSU") != (first.dtype.kind in "OSU"):
            raise ShapeError(
                f"sample{name} has shape {array.shape} and dtype {array.dtype} in sample {index}, "
                f"but shape {first.shape} and dtype {first.dtype} in sample {indices[0]}. "
                "Make them alike, or pass a collate_fn= that pads."
            )
    if len({array.dtype for array in arrays}) > 1:  # Integers may be promoted to floats.
        for array in arrays:
            require_fits(f"sample{name}", array)
    return np.stack(arrays)
