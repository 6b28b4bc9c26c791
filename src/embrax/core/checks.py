"""Checks of arguments and inputs, with errors that give the expected and the given value."""

import importlib
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.blame import blame
from embrax.core.node import Node

T = TypeVar("T")


def require_at_least(name: str, value: Any, minimum: int) -> int:
    """`value` as an int, if it is a whole number no less than `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(
            f"{name} must be a whole number of at least {minimum}, but got {value!r}."
        )
    return int(value)


def require_positive(name: str, value: Any) -> int:
    return require_at_least(name, value, 1)


def require_flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ConfigError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def require_probability(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{name} must be between 0 and 1, but got {value!r}.")
    return float(value)


def require_choice(name: str, value: T, choices: Collection[Any]) -> T:
    if value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise ConfigError(f"{name} must be one of {listed}, but got {value!r}.")
    return value


def require_features(module: Node, input: Any, features: int, axis: int = -1) -> None:
    """Checks the size of one axis of a layer's input."""
    shape = jnp.shape(input)
    if not -len(shape) <= axis < len(shape) or shape[axis] != features:
        where = "" if axis == -1 else f" on axis {axis}"
        raise blame(
            module, ShapeError, f"takes {features} input features{where}, but got shape {shape}."
        )


def require_module(function: str, model: object) -> None:
    if not isinstance(model, Node):
        raise ConfigError(f"{function} takes an ex.Module, but got {type(model).__name__}.")


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install it, or embrax's extra [{extra}]."
        ) from error
