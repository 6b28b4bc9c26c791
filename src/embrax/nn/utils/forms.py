"""The forms in which a parameter can be stored: which tensors, and how they give it back.

A form's `is_nested` chooses between PyTorch's two sets of keys: `parametrizations.weight.original`
and the like, or `weight_orig`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError
from embrax.core.lazy import Placeholder
from embrax.nn import init
from embrax.nn.functional import weights
from embrax.nn.functional.operands import require_dim, require_number
from embrax.nn.functional.vectors import normalize

_FIRST_STEPS = 15


class Keys(NamedTuple):
    """The paths of a form's tensors within the layer."""

    params: tuple[str, ...]
    buffers: tuple[str, ...] = ()


def _derived(weight: Any, step: Callable[[Array], Array]) -> Any:
    """`step(weight)`, which for a placeholder waits until `init`."""
    if not isinstance(weight, Placeholder):
        return step(weight)
    place = weight.placement
    if isinstance(place, NamedSharding):  # The weight's split need not fit another shape.
        place = NamedSharding(place.mesh, PartitionSpec())
    return weight.then(step).placed(place)


@dataclasses.dataclass(frozen=True)
class Magnitude:
    """Weight normalisation: a magnitude `g` and a direction `v`."""

    name: str
    is_nested: bool
    dim: int | None

    @classmethod
    def of(cls, name: str, is_nested: bool, weight: Array, dim: int | None) -> "Magnitude":
        # In PyTorch -1 means the whole array, and not its last axis.
        return cls(name, is_nested, None if dim in (None, -1) else require_dim(dim, weight.shape))

    @property
    def keys(self) -> Keys:
        if self.is_nested:
            return Keys(tuple(f"parametrizations.{self.name}.original{i}" for i in (0, 1)))
        return Keys((f"{self.name}_g", f"{self.name}_v"))

    def split(self, weight: Array) -> tuple[Array, ...]:
        return _derived(weight, functools.partial(weights.magnitudes, dim=self.dim)), weight

    def join(self, *tensors: Array) -> Array:
        magnitude, direction = tensors
        return weights.with_magnitudes(direction, magnitude, self.dim)


@dataclasses.dataclass(frozen=True)
class Spectral:
    """Spectral normalisation: the weight, and estimates `u` and `v` of its singular vectors."""

    name: str
    is_nested: bool
    dim: int
    steps: int
    eps: float
    has_vectors: bool

    @classmethod
    def of(
        cls, name: str, is_nested: bool, weight: Array, dim: int, steps: int, eps: float
    ) -> "Spectral":
        if not weight.ndim or not math.prod(weight.shape):
            raise ConfigError(
                f"spectral_norm needs an array with axes and values, but {name} has shape "
                f"{weight.shape}."
            )
        return cls(
            name,
            is_nested,
            require_dim(dim, weight.shape),
            require_positive("n_power_iterations", steps),
            require_number("eps", eps, 0),
            has_vectors=weight.ndim > 1 or not is_nested,
        )

    @property
    def keys(self) -> Keys:
        if not self.is_nested:
            return Keys((f"{self.name}_orig",), (f"{self.name}_u", f"{self.name}_v"))
        base = f"parametrizations.{self.name}"
        vectors = (f"{base}.0._u", f"{base}.0._v") if self.has_vectors else ()
        return Keys((f"{base}.original",), vectors)

    def split(self, weight: Array) -> tuple[Array, ...]:
        sides = range(len(self.keys.buffers))
        return weight, *(_derived(weight, functools.partial(self._first, x)) for x in sides)

    def _first(self, side: int, weight: Array) -> Array:
        # Any start will do that is not orthogonal to the answer, so it needs no key of the user's.
        matrix = weights.as_matrix(weight, self.dim)
        guess = init.normal()(jax.random.key(0), matrix.shape[1:], matrix.dtype)
        vector: Array = _settled(matrix, guess, self.eps)[side]
        return vector.astype(weight.dtype)

    def iterate(self, weight: Array, u: Array, v: Array) -> tuple[Array, Array]:
        """The next `u` and `v`. PyTorch's two functions start from opposite sides."""
        matrix = weights.as_matrix(weight, self.dim)
        if self.is_nested:
            return weights.power_iteration(matrix, v, self.steps, self.eps)
        v, u = weights.power_iteration(matrix.T, u, self.steps, self.eps)
        return u, v

    def settle(self, weight: Array, u: Array, v: Array) -> tuple[Array, Array]:
        """The `u` and `v` of a weight that the given ones were not estimated for."""
        return _settled(weights.as_matrix(weight, self.dim), v, self.eps)  # type: ignore[no-any-return]

    def join(self, *tensors: Array) -> Array:
        if not self.has_vectors:
            return normalize(tensors[0], dim=0, eps=self.eps).astype(tensors[0].dtype)
        weight, u, v = tensors
        return weights.over_singular_value(weight, u, v, self.dim)


@functools.partial(jax.jit, static_argnums=2)
def _settled(matrix: Array, guess: Array, eps: float) -> tuple[Array, Array]:
    def step(_: int, vectors: tuple[Array, Array]) -> tuple[Array, Array]:
        return weights.power_iteration(matrix, vectors[1], 1, eps)

    return jax.lax.fori_loop(1, _FIRST_STEPS, step, step(0, (guess, guess)))  # type: ignore[no-any-return]


Form: TypeAlias = Magnitude | Spectral
