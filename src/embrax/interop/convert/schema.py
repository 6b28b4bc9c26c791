"""An operator's arguments, as its rule gets them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

_PLACEMENT = ("device", "layout", "memory_format", "pin_memory", "non_blocking", "generator")


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def rule_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], operand: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every argument of the schema, defaults included, but for those that say where a tensor lives.

    Lists become tuples and dtypes NumPy's. `operand` converts whatever is not a plain value.
    """

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(convert, value))
        if isinstance(value, torch.dtype):
            return numpy_dtype(value)
        is_plain = value is None or isinstance(value, bool | int | float | complex | str)
        return value if is_plain else operand(value)

    positional, named = [], {}
    for index, argument in enumerate(schema_of(operator).arguments):
        if argument.name in _PLACEMENT:
            continue
        value = args[index] if index < len(args) else kwargs.get(argument.name, _default(argument))
        if argument.kwarg_only:
            named[argument.name] = convert(value)
        else:
            positional.append(convert(value))
    return tuple(positional), named


def schema_of(operator: Any) -> Any:
    return getattr(operator, "_schema")  # noqa: B009


def _default(argument: Any) -> Any:
    """A schema gives a default dtype as its number, which is always that of int64."""
    is_dtype = "ScalarType" in str(argument.real_type) and argument.default_value is not None
    return torch.int64 if is_dtype else argument.default_value
