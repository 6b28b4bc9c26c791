"""Carries the settings of a trace to a function that JAX traces later.

A kernel's code is traced when the program is lowered, and a derivative's rule when it is needed.
By then a block such as `with jax.default_matmul_precision(...)` has ended.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax

_SETTINGS: tuple[Any, ...] = (
    jax.default_matmul_precision,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)


@dataclasses.dataclass(frozen=True)
class WithSettings:
    """`function`, under JAX's settings as they were when `current` was called."""

    function: Callable[..., Any]
    values: tuple[Any, ...]

    @classmethod
    def current(cls, function: Callable[..., Any]) -> Self:
        return cls(function, tuple(setting.value for setting in _SETTINGS))

    def but_for(self, function: Callable[..., Any]) -> Self:
        """Another function under the same settings."""
        return dataclasses.replace(self, function=function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, self.values, strict=True):
                stack.enter_context(setting(value))
            return self.function(*args, **kwargs)
