"""Placeholders: arrays that have a shape and a recipe, but no values yet."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_array, as_dtype, as_placement, available_dtype
from embrax.core.errors import ConfigError, ShapeError

Initializer: TypeAlias = Callable[[Array, tuple[int, ...], Any], Array]


class NotInitializedError(ConfigError):
    """A placeholder was used where values are needed."""

    placeholder: "Placeholder | None" = None


def not_initialized(what: str) -> NotInitializedError:
    return NotInitializedError(
        f"{what} has no values yet: the model is lazy. "
        "Call model = model.init(jax.random.key(0)), or model = ex.load(model, path), first."
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Placeholder:
    """Stands in a parameter or buffer field until `init` or `load` fills it.

    A size is `None` where an `nn.Lazy*` layer has yet to infer it. `steps` are the casts and
    maps that wait for the values. With `drawn_as=(own, other)`, one whose path ends in `own` takes
    the key of the path that ends in `other`, so that several can be computed from one draw.
    """

    drawn_shape: tuple[Any, ...]
    drawn_dtype: np.dtype[Any]
    init: Initializer
    placement: Placement = None
    steps: tuple[Callable[[Array], Array] | np.dtype[Any], ...] = ()
    drawn_as: tuple[str, str] = ("", "")

    @functools.cached_property
    def _result(self) -> tuple[tuple[Any, ...], np.dtype[Any]]:
        shape, dtype = self.drawn_shape, self.drawn_dtype
        for step in self.steps:
            if isinstance(step, np.dtype):
                dtype = step
            elif self.is_sized:
                result = jax.eval_shape(step, jax.ShapeDtypeStruct(shape, dtype))
                shape, dtype = result.shape, result.dtype
        return shape, dtype

    @property
    def is_sized(self) -> bool:
        return None not in self.drawn_shape

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._result[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._result[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        self._require_sized()
        return math.prod(self.shape)

    def _require_sized(self) -> None:
        if not self.is_sized:
            raise ConfigError(
                f"A size of the shape {self.shape} is still to be inferred. "
                "Call model.init(key, example_input), or load a record, first."
            )

    def then(self, step: Callable[[Array], Array] | np.dtype[Any]) -> "Placeholder":
        """This placeholder with a map or a cast added to its recipe."""
        return dataclasses.replace(self, steps=(*self.steps, step))

    def placed(self, placement: Placement) -> "Placeholder":
        return dataclasses.replace(self, placement=placement)

    def key_path(self, path: str) -> str:
        """The path from which the key is derived, when the placeholder stands at `path`."""
        own, other = self.drawn_as
        return path.removesuffix(own) + other if path.endswith(own) else path

    def materialize(self, key: Array) -> Array:
        """Runs the recipe. A sharded array is made in its shards, never whole on one device."""
        self._require_sized()
        if self.placement is None:
            return self._compute(key)
        if len(getattr(self.placement, "device_set", ())) > 1:
            return jax.jit(self._compute, out_shardings=self.placement)(key)  # type: ignore[no-any-return]
        return jax.device_put(self._compute(key), self.placement)  # type: ignore[no-any-return]

    def _compute(self, key: Array) -> Array:
        dtype = available_dtype(self.drawn_dtype)
        value = as_array(self.init(key, self.drawn_shape, dtype))
        if value.shape != self.drawn_shape:
            raise ShapeError(
                f"The initialiser must return shape {self.drawn_shape}, but gave {value.shape}."
            )
        if value.dtype != dtype or value.weak_type:
            value = value.astype(dtype)
        for step in self.steps:
            is_cast = isinstance(step, np.dtype)
            value = value.astype(available_dtype(step)) if is_cast else jnp.asarray(step(value))  # type: ignore[arg-type, operator]
        return value

    def __deepcopy__(self, memo: object) -> "Placeholder":
        return dataclasses.replace(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Devices cannot be pickled. As for an array, the copy goes to the default one.
        recipe = self.drawn_shape, self.drawn_dtype, self.init
        return Placeholder, (*recipe, None, self.steps, self.drawn_as)

    def __repr__(self) -> str:
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"lazy {self.dtype}[{sizes}]"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        error = not_initialized(f"An array of shape {self.shape}")
        error.placeholder = self
        raise error

    # JAX asks for this attribute before it rejects an argument in its own words.
    __jax_array__ = property(_refuse)
    __array__ = __getitem__ = __iter__ = __float__ = __int__ = __neg__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __rpow__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name == "at" or (not name.startswith("_") and hasattr(np.ndarray, name)):
            self._refuse()
        raise AttributeError(name)


def lazy(
    shape: Sequence[int | None] | int,
    init: Initializer,
    dtype: DTypeLike | None = None,
    *,
    device: Placement = None,
) -> Any:
    """A placeholder for a `param` or `buffer` field, which `init` or `load` fills later.

    `init` is from `nn.init`, or any `(key, shape, dtype)` function. The default dtype is JAX's:
    float32, or float64 where 64-bit types are on.

    >>> lazy((2, 3), jax.nn.initializers.zeros)
    lazy float32[2,3]
    """
    try:
        given = shape if isinstance(shape, Sequence) else (shape,)
        sizes = tuple(None if size is None else operator.index(size) for size in given)
    except TypeError:
        sizes = (-1,)
    if any(size is not None and size < 0 for size in sizes):
        raise ConfigError(f"A shape is made of whole numbers from 0 up, but got {shape!r}.")
    if not callable(init):
        raise ConfigError(
            "init must be a (key, shape, dtype) function such as nn.init.zeros(), "
            f"but got {init!r}."
        )
    return Placeholder(sizes, as_dtype(dtype), init, as_placement(device))
