"""The arrays of the example call: their names, and which of their axes are free."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.errors import ConfigError

Axes: TypeAlias = Mapping[int, str | None]
Dynamic: TypeAlias = Axes | Mapping[str, Axes] | Sequence[Axes | None]

_SIZE = re.compile(r"(?:([1-9]\d*) *\* *)?([A-Za-z]\w*)")


class Free(NamedTuple):
    """An axis whose size is `multiple` times the one called `name`."""

    name: str
    multiple: int = 1

    def __str__(self) -> str:
        return self.name if self.multiple == 1 else f"{self.multiple}*{self.name}"


class Input(NamedTuple):
    name: str
    example: np.ndarray[Any, Any]
    free: dict[int, Free]

    def shape(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        """The shape for these sizes of the free axes."""
        free = {axis: x.multiple * sizes[x.name] for axis, x in self.free.items()}
        return tuple(free.get(axis, size) for axis, size in enumerate(self.example.shape))

    def as_traced(self, sizes: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
        """That shape, and the dtype in which JAX takes the example."""
        dtype = jax.dtypes.canonicalize_dtype(self.example.dtype)
        return jax.ShapeDtypeStruct(self.shape(sizes), dtype)


def named_leaves(tree: Any, root: str = "") -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(tree)
    spelled = ((jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in paths)
    return {".".join(filter(None, (root, path))): x for path, x in spelled}


def read_example(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, np.ndarray[Any, Any]], Callable[..., Any]]:
    """The call's arrays by name, and a function that gives `(args, kwargs)` with other arrays.

    `function` takes the model first. An array is named after the parameter that it is given for.
    """
    _, *parameters = inspect.signature(function).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{i}" if i else "input" for i in range(len(names), len(args))]
    named: dict[str, Any] = {}
    for name, value in [*zip(names, args, strict=False), *sorted(kwargs.items())]:
        named |= named_leaves(value, name)
    structure = jax.tree.structure((tuple(args), dict(kwargs)))
    arrays = {name: _as_numpy(name, x) for name, x in named.items() if hasattr(x, "__array__")}
    if not arrays:
        raise ConfigError(
            "ex.to_onnx needs an example of the model's inputs, as NumPy or JAX arrays: "
            "ex.to_onnx(model, path, example)."
        )

    def arguments(others: Sequence[Any]) -> Any:
        return jax.tree.unflatten(
            structure, (named | dict(zip(arrays, others, strict=True))).values()
        )

    return arrays, arguments


def _as_numpy(name: str, value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise ConfigError(
            f"{name} is a random key, which ONNX cannot take. Pass the noise instead."
        )
    array = np.asarray(value)
    # ONNX Runtime cannot be fed bfloat16 from NumPy.
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def with_free_axes(
    arrays: Mapping[str, np.ndarray[Any, Any]], dynamic: Dynamic | None, is_batch_first: bool
) -> list[Input]:
    """The batch is on the first axis of the first array, and of each that is as long."""
    chosen, inputs, batch_size = _by_input(arrays, dynamic), [], None
    for name, array in arrays.items():
        axes, default = chosen[name], 0 if is_batch_first or array.ndim < 3 else 1
        if array.ndim and batch_size is None:
            first = (axis for axis, size in axes.items() if size == "batch")
            batch_size = array.shape[next(first, default)]
        if array.ndim and array.shape[default] == batch_size and "batch" not in axes.values():
            axes = {default: "batch", **axes}
        free = {axis: _free(size) for axis, size in axes.items() if size is not None}
        inputs.append(Input(name, array, free))
    return inputs


def _by_input(
    arrays: Mapping[str, np.ndarray[Any, Any]], dynamic: Any
) -> dict[str, dict[int, Any]]:
    if isinstance(dynamic, list | tuple):
        dynamic = {index: axes or {} for index, axes in enumerate(dynamic)}
    if dynamic is not None and not isinstance(dynamic, Mapping):
        raise _bad_form(dynamic)
    chosen: dict[str, dict[int, Any]] = {name: {} for name in arrays}
    known: dict[Any, str] = {**{name: name for name in arrays}, **dict[Any, str](enumerate(arrays))}
    for key, value in (dynamic or {}).items():
        if not isinstance(value, Mapping):
            names, value = list(arrays), {key: value}
        elif key in known:
            names = [known[key]]
        else:
            raise ConfigError(f"dynamic names the input {key!r}, but there are {list(arrays)}.")
        for axis, size in value.items():
            if not isinstance(axis, int):
                raise _bad_form(dynamic)
            having = [name for name in names if -arrays[name].ndim <= axis < arrays[name].ndim]
            if not having:
                shapes = " and ".join(f"{name} has shape {arrays[name].shape}" for name in names)
                raise ConfigError(f"dynamic names the axis {axis}, but {shapes}.")
            for name in having:
                chosen[name][axis % arrays[name].ndim] = size
    return chosen


def _bad_form(dynamic: Any) -> ConfigError:
    return ConfigError(
        'dynamic takes {1: "length"} for an axis of every input, or {"input_ids": {1: "length"}} '
        f"for one input, but got {dynamic!r}."
    )


def _free(size: Any) -> Free:
    found = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if not found or keyword.iskeyword(found[2]) or found[2] in ("min", "max", "mod", "floordiv"):
        raise ConfigError(
            'In dynamic, a size is a name such as "length", a multiple such as "16*rows", or None '
            f"to keep the example's, but got {size!r}."
        )
    return Free(found[2], int(found[1] or 1))


def example_sizes(inputs: Sequence[Input]) -> dict[str, int]:
    """The size that each name has in the example."""
    sizes: dict[str, int] = {}
    for input in inputs:
        for axis, free in input.free.items():
            size = input.example.shape[axis]
            if (
                not size
                or sizes.setdefault(free.name, size // free.multiple) * free.multiple != size
            ):
                raise ConfigError(
                    f"Axis {axis} of {input.name} is called {free}, but has size {size} in the "
                    "example. Axes of one name must be equally long, and not empty, and a "
                    "multiple must divide its axis."
                )
    return sizes
