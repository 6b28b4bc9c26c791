"""The static half of a `TrainState`: all but its arrays. Equal structures share programs."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from embrax.core.arrays import is_half
from embrax.core.node import Leaf, Node, leaves
from embrax.train.packing import Packing


class ArrayInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    is_counter: bool


class Owner(NamedTuple):
    """The strategy that keeps arrays of its own in a state."""

    name: str
    keeps_replicas: bool


def part_of(leaf: Leaf) -> str:
    """Whether a leaf is among the trained `weights`, the `buffers` that may change, or `fixed`."""
    if leaf.trainable:
        return "weights"
    return "buffers" if leaf.kind == "buffer" and not leaf.frozen else "fixed"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Structure:
    model_structure: Any
    arrays: dict[str, ArrayInfo]
    """The model's leaves, in their order and in the model's own dtypes."""
    buffers: tuple[str, ...]
    fixed: tuple[str, ...]
    packing: Packing
    optimizer: Any
    key_impl: Any
    master_weights: bool
    """Whether half-precision weights are held in float32, so that small updates add up."""
    owner: Owner | None = None
    shows_average: bool = False
    """Whether `.model` is a schedule-free optimiser's average, and not the point it trains at."""

    @classmethod
    def of(
        cls, model: Node, opt_state: Any, places: Mapping[str, Hashable], **rest: Any
    ) -> "Structure":
        held = leaves(model)
        return cls(
            jax.tree.structure(model),
            {x.path: ArrayInfo(x.value.shape, x.value.dtype, bool(x.saved_as)) for x in held},
            tuple(x.path for x in held if part_of(x) == "buffers"),
            tuple(x.path for x in held if part_of(x) == "fixed"),
            Packing.of(model, opt_state, places),
            **rest,
        )

    def but(self, **changes: Any) -> "Structure":
        is_same = all(getattr(self, name) == value for name, value in changes.items())
        return self if is_same else dataclasses.replace(self, **changes)

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.model_structure, *self.arrays.values()))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object) -> "Structure":
        return self

    def __repr__(self) -> str:
        owner = self.owner and f", with arrays of {self.owner.name}"
        return f"<{len(self.arrays)} arrays, optimiser at {id(self.optimizer):#x}{owner or ''}>"

    @property
    def weights(self) -> tuple[str, ...]:
        return self.packing.paths

    @property
    def has_replicas(self) -> bool:
        """Whether the weights, moments and buffers have a leading axis of replicas."""
        return self.owner is not None and self.owner.keeps_replicas

    @functools.cached_property
    def mastered(self) -> list[str]:
        """The paths of the weights that have a float32 master."""
        return [x for x in self.weights if self.master_weights and is_half(self.arrays[x])]

    @functools.cached_property
    def description(self) -> str:
        """What processes compare to know that they train the same thing."""
        arrays = (f"{path} {x.dtype}{list(x.shape)}" for path, x in self.arrays.items())
        return f"{', '.join(arrays)}, with {self.packing.opt_structure.num_leaves} optimiser arrays"

    @functools.cached_property
    def numbered_moments(self) -> Any:
        """The optimiser's state, with a number in place of each array."""
        return self.packing.opt_structure.unflatten(range(self.packing.opt_structure.num_leaves))

    @functools.cached_property
    def outline(self) -> Any:
        """The model, with shapes in place of its arrays."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.arrays.values()]
        return self.model_structure.unflatten(shapes)

    def model(self, weights: Sequence[Array], buffers: Any, fixed: Any, axis: int = 0) -> Any:
        """The model of packed arrays, with any master weights rounded to its dtypes."""
        if self.mastered:
            dtypes = (self.arrays[path].dtype for path in self.packing.first_paths())
            weights = list(map(jax.numpy.astype, weights, dtypes))
        values = self.packing.unpack(weights, axis)
        values |= zip((*self.buffers, *self.fixed), (*buffers, *fixed), strict=True)
        return self.model_structure.unflatten([values[path] for path in self.arrays])
