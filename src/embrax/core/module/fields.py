"""The field specifiers: `param`, `buffer` and `skip`."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from embrax.core.arrays import as_dtype
from embrax.core.errors import ConfigError

_MISSING: Any = dataclasses.MISSING
_NUMBER_WORDS = {"class", "float", "int", "None", "tuple", "typing", "Optional", "Union"}


class Role(NamedTuple):
    """How a field was declared."""

    kind: Literal["param", "buffer", "skip", "unmarked"]
    saved_as: np.dtype[Any] | None = None
    is_number: bool = False
    """Whether it is unmarked and annotated as `float`: a setting, even if given a 0-d array."""


def role_of(field: dataclasses.Field[Any]) -> Role:
    words = set(re.findall(r"\w+", str(field.type)))
    is_number = "float" in words and words <= _NUMBER_WORDS
    role: Role = field.metadata.get("embrax", Role("unmarked", is_number=is_number))
    return role


def _field(role: Role, default: Any, default_factory: Callable[[], Any]) -> Any:
    if default is not _MISSING:
        if default_factory is not _MISSING:
            raise ConfigError(f"{role.kind}() takes default or default_factory, but got both.")
        if type(default).__hash__ is None:
            # dataclasses refuses arrays and lists as defaults, but a module freezes what it holds.
            return _field(role, _MISSING, lambda: default)
    return dataclasses.field(
        default=default, default_factory=default_factory, metadata={"embrax": role}
    )


def param(*, default: Any = _MISSING, default_factory: Callable[[], Any] = _MISSING) -> Any:
    """Declares a field that is trained, saved and counted.

    It holds an array, a placeholder from `lazy`, `None`, or any pytree of those: a list, a dict,
    or another library's layer.
    """
    return _field(Role("param"), default, default_factory)


def buffer(
    *,
    default: Any = _MISSING,
    default_factory: Callable[[], Any] = _MISSING,
    saved_as: DTypeLike | None = None,
) -> Any:
    """Declares a field that is saved but not trained. A layer changes it with `update_buffer`.

    `saved_as=jnp.int64` declares a counter. It is held as float32, because `jax.grad` refuses
    integer leaves, is left out of casts, and has the given dtype in records. To reach 2**24,
    where float32 stops counting, is an error.
    """
    stored = None if saved_as is None else as_dtype(saved_as)
    return _field(Role("buffer", stored), default, default_factory)


def skip(*, default: Any = _MISSING, default_factory: Callable[[], Any] = _MISSING) -> Any:
    """Declares a field that is never trained, saved or counted: a setting or a constant."""
    return _field(Role("skip"), default, default_factory)
