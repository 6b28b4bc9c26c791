"""Checks and conversions of what a loss is given."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_floating
from embrax.core.errors import ConfigError, IndexRangeError, ShapeError
from embrax.core.forward.faults import require_valid
from embrax.core.numerics.precision import has_wide_losses
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_traced


def result_dtype(*values: Array | None) -> np.dtype[Any]:
    """The dtype of a loss of `values`. Integers and booleans do not take part."""
    dtype = common_dtype(*values)
    return wide_dtype(dtype) if has_wide_losses() else dtype


def common_dtype(*values: Array | None) -> np.dtype[Any]:
    present = [value for value in values if value is not None]
    if any(jnp.iscomplexobj(value) for value in present):
        raise ShapeError("Losses take real numbers, but got complex ones. Pass their two parts.")
    floating = [value for value in present if is_floating(value)]
    return np.dtype(jnp.result_type(*floating) if floating else jnp.float32)


def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What a loss of this dtype is computed in."""
    return np.dtype(jnp.float32) if dtype.itemsize < 4 else dtype


def widen_to(dtype: np.dtype[Any], *values: Array) -> list[Array]:
    return [value.astype(wide_dtype(dtype)) for value in values]


def optional(value: Any, name: str) -> Array | None:
    return None if value is None else as_array(value, name)


def same_shape(**named: Any) -> list[Array]:
    """The arguments as arrays, if all have the first one's shape."""
    arrays = {name: as_array(value, name) for name, value in named.items()}
    first, shape = next((name, array.shape) for name, array in arrays.items())
    for name, array in arrays.items():
        if array.shape != shape:
            raise ShapeError(
                f"{name} must have the shape of {first}, {shape}, but got {array.shape}. "
                "Reshape one of them, or use jnp.broadcast_to if you mean to broadcast."
            )
    return list(arrays.values())


def stretch(name: str, value: Array, like: Array) -> Array:
    """`value` in the shape and dtype of `like`, if it broadcasts to that shape."""
    sizes = zip(value.shape[::-1], like.shape[::-1], strict=False)
    if value.ndim > like.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(
            f"{name} must broadcast to the input's shape {like.shape}, but got {value.shape}."
        )
    return jnp.broadcast_to(value.astype(like.dtype), like.shape)


def class_weights(weight: Any, classes: int) -> Array | None:
    array = optional(weight, "weight")
    if array is not None and array.shape != (classes,):
        raise ShapeError(
            f"weight must have one entry for each class, shape ({classes},), but got {array.shape}."
        )
    return array


def require_number(name: str, value: Any, low: float = -math.inf, *, strict: bool = False) -> float:
    """`value` as a float, if it is a number of at least `low` (above it, if `strict`)."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if number > low or (number == low and not strict):
        return number
    bounds = f" {'above' if strict else 'of at least'} {low:g}" if low > -math.inf else ""
    raise ConfigError(f"{name} must be a number{bounds}, but got {value!r}.")


def require_index(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{name} must be a whole number, but got {value!r}.")
    return int(value)


def on_host(value: Any) -> np.ndarray[Any, Any] | None:
    """The values themselves, or `None` where they are traced or lie on another process."""
    for leaf in jax.tree.leaves(value):
        if is_traced(leaf) or not getattr(leaf, "is_fully_addressable", True):
            return None
    return np.asarray(value)


def poison(valid: Array, values: Array) -> Array:
    """`values`, with NaN in both the value and the gradient wherever `valid` is false."""
    return values * jnp.where(valid, 1.0, jnp.nan).astype(values.dtype)


def check_values(
    name: str, values: Array, valid: Array, wanted: str, error: type[ShapeError] = ShapeError
) -> Array:
    """Refuses a value that is not `valid`, and returns `valid` for `poison` to use."""
    require_valid(valid, values, f"{name} must be {wanted}, but holds {{}}.", error)
    return valid


def check_signs(target: Array) -> Array:
    """`check_values` for floating labels of two classes."""
    fix = "1 or -1 (2 * target - 1 converts labels of 0 and 1)"
    return check_values("target", target, jnp.abs(target) == 1, fix, IndexRangeError)


def as_target(value: Any, name: str = "target") -> Array:
    """`as_array`, which here also refuses Python integers that do not fit."""
    if isinstance(value, int | list | tuple | np.generic) and (host := on_host(value)) is not None:
        value = host if host.size else host.astype(np.int32)
    return as_array(value, name)


def as_integers(value: Any, name: str) -> Array:
    array = as_target(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ShapeError(
            f"{name} must hold integers, but got dtype {array.dtype}. Use {name}.astype(int)."
        )
    return array


def within(values: Any, low: int, high: int) -> Any:
    """`low <= values <= high`, also for bounds that the integer dtype cannot hold."""
    if is_symbolic(high):
        return (values.astype(int) >= low) & (values.astype(int) <= high)
    limits = np.iinfo(values.dtype)
    low, high = max(low, int(limits.min)), min(high, int(limits.max))
    if low > high:
        return values != values
    return (values >= values.dtype.type(low)) & (values <= values.dtype.type(high))


class Labels(NamedTuple):
    """Class labels that are safe to index with."""

    index: Array  # type: ignore[assignment]
    """int32, and 0 in place of a label that is out of range."""
    counted: Array
    """False at `ignore_index`."""
    valid: Array
    """Whether the label is a class."""


def read_labels(
    target: Any, classes: int, ignore_index: int | None = None, marker: str = "ignore_index"
) -> Labels:
    """Refuses bad labels. For a plain `jax.jit`, the caller must `poison` what one gives."""

    def masks(labels: Any) -> tuple[Any, Any]:
        ignored = (1, 0) if ignore_index is None else (ignore_index, ignore_index)
        return ~within(labels, *ignored), within(labels, 0, classes - 1)

    labels = as_integers(target, "target")
    counted, valid = masks(labels)
    host = on_host(target)
    given = labels if host is None or not host.size else host
    is_counted, is_class = masks(given)
    also = "" if ignore_index is None else f" or {marker} ({ignore_index})"
    require_valid(
        is_class | ~is_counted,
        given,
        f"target holds the label {{}}, but with {classes} classes a label must be from 0 to "
        f"{classes - 1}{also}.",
    )
    return Labels(jnp.where(valid, labels.astype(jnp.int32), 0), counted, valid)


def one_hot(index: Array, classes: int, axis: int) -> Array:
    """A boolean mask with a new class axis."""
    return jax.nn.one_hot(index, classes, dtype=bool, axis=axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def pick(scores: Array, index: Array, axis: int) -> Array:
    """The score of each label. The derivative is a mask, which fuses where a scatter would not."""
    if not scores.shape[axis]:
        return scores.sum(axis)
    return jnp.take_along_axis(scores, jnp.expand_dims(index, axis), axis, mode="clip").squeeze(
        axis
    )


@pick.defjvp
def _pick_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    scores, index = primals
    mask = one_hot(index, scores.shape[axis], axis)
    return pick(scores, index, axis), jnp.where(mask, tangents[0], 0).sum(axis)
