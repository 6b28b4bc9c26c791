"""The static half of a `TrainState`: how its flat arrays make up a model and an optimiser state."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from embrax.core.arrays import is_half
from embrax.core.node import Leaf, Node, leaves, modules, repeats_children
from embrax.core.paths import is_under
from embrax.core.tracing import digest_of, numbers_in
from embrax.train.state.optimizers import offers, update_with, warn_of_plateaus
from embrax.train.state.packing import Packing, run_packed

_SMALL = 4096  # Above this many values, copying in and out of a stack costs more than it saves.
_FEW = 4


class Entry(NamedTuple):
    """One leaf of the model."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    is_param: bool
    is_counter: bool


def _part(leaf: Leaf) -> str:
    if leaf.trainable:
        return "weights"
    return "buffers" if leaf.kind == "buffer" and not leaf.frozen else "fixed"


def split_model(model: Node) -> dict[str, list[Leaf]]:
    """The trained parameters, the buffers that may change, and the rest."""
    parts: dict[str, list[Leaf]] = {"weights": [], "buffers": [], "fixed": []}
    for leaf in leaves(model):
        parts[_part(leaf)].append(leaf)
    return parts


def _weight_families(model: Node, weights: Sequence[Entry]) -> list[Hashable | None]:
    stacks = [path for path, node in modules(model) if repeats_children(node)]
    families: list[Any] = []
    for path, shape, dtype, _, _ in weights:
        home = next((stack for stack in stacks if is_under(path, stack)), None)
        place = None if home is None else (home, path[len(home) :].lstrip(".").partition(".")[2])
        families.append((place, shape, dtype))
    counts = collections.Counter(families)
    return [
        family if family[0] or (counts[family] >= _FEW and math.prod(family[1]) <= _SMALL) else None
        for family in families
    ]


def _moment_families(opt_state: Any, family_of: dict[str, Hashable | None]) -> list[Any]:
    """An optimiser's array is stacked as the parameter that it is filed under."""
    families: list[Any] = []
    for keys, leaf in jax.tree.leaves_with_path(opt_state):
        names = [getattr(key, "key", None) for key in keys]
        at = next((i for i, name in enumerate(names) if family_of.get(name) is not None), None)  # type: ignore[arg-type]
        if at is None:
            families.append(None)
        else:
            family = family_of[names[at]]  # type: ignore[index]
            families.append(
                (keys[:at], family, keys[at + 1 :], jnp.shape(leaf), jnp.result_type(leaf))
            )
    return families


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Structure:
    model_structure: Any
    order: tuple[str, ...]
    weights: tuple[Entry, ...]
    buffers: tuple[Entry, ...]
    fixed: tuple[Entry, ...]
    weight_packing: Packing
    moment_packing: Packing
    opt_structure: Any
    optimizer: Any
    key_impl: Any
    master_weights: bool = False
    """Whether the state holds half-precision weights in float32. `Entry.dtype` is the model's."""

    @classmethod
    def of(
        cls, model: Node, opt_state: Any, optimizer: Any, key_impl: Any, master_weights: bool
    ) -> "Structure":
        parts = {
            name: tuple(
                Entry(
                    x.path, x.value.shape, x.value.dtype, x.kind == "param", x.saved_as is not None
                )
                for x in part
            )
            for name, part in split_model(model).items()
        }
        families = _weight_families(model, parts["weights"])
        family_of = {x.path: family for x, family in zip(parts["weights"], families, strict=True)}
        # JAX flattens the optimiser's dicts in sorted order, and a stack's lanes must line up.
        rank = {path: index for index, path in enumerate(family_of)}
        ranks = [
            max((rank.get(getattr(key, "key", ""), -1) for key in keys), default=-1)
            for keys, _ in jax.tree.leaves_with_path(opt_state)
        ]
        groups = Packing.of(_moment_families(opt_state, family_of)).groups
        return cls(
            model_structure=jax.tree.structure(model),
            order=tuple(leaf.path for leaf in leaves(model)),
            weight_packing=Packing.of(families),
            moment_packing=Packing(tuple(tuple(sorted(g, key=ranks.__getitem__)) for g in groups)),
            opt_structure=jax.tree.structure(opt_state),
            optimizer=optimizer,
            key_impl=key_impl,
            master_weights=master_weights,
            **parts,
        )

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.model_structure, self.weights))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object) -> "Structure":
        return self

    def __repr__(self) -> str:
        return f"<{len(self.order)} model arrays, optimiser at {id(self.optimizer):#x}>"

    @functools.cached_property
    def description(self) -> str:
        """What processes compare to know that they train the same thing."""
        arrays = (f"{x.path} {x.dtype}{list(x.shape)}" for x in (*self.weights, *self.buffers))
        return f"{', '.join(arrays)}, with {len(self.moment_packing)} optimiser arrays"

    @functools.cached_property
    def _traced_update(self) -> Any:
        def update(params: dict[str, Array]) -> Any:
            offered = offers(jnp.float32(1), lambda x: optax.tree.sum(x).real.astype("float32"))
            state = self.optimizer.init(params)
            return update_with(self.optimizer, params, state, params, offered)

        return jax.make_jaxpr(update)(_described(self.weights))

    @functools.cached_property
    def optimizer_settings(self) -> list[float]:
        """The numbers that the optimiser's update is written with, such as its learning rate."""
        return numbers_in(self._traced_update)

    @functools.cached_property
    def optimizer_digest(self) -> str:
        """Stands for the update's operations, and the order of their operands."""
        return digest_of(self._traced_update)

    def warn_of_misuse(self) -> None:
        warn_of_plateaus(self.optimizer, _described(self.weights))

    @functools.cached_property
    def moment_paths(self) -> list[str]:
        """For each of the optimiser's arrays, the parameter that it is filed under, or `""`."""
        paths = {entry.path for entry in self.weights}
        names = ((getattr(key, "key", "") for key in keys) for keys in self.moment_keys)
        return [next((name for name in each if name in paths), "") for each in names]

    @property
    def numbered_moments(self) -> Any:
        """The optimiser's state, with a number in place of each array."""
        return jax.tree.unflatten(self.opt_structure, range(self.opt_structure.num_leaves))

    @property
    def moment_keys(self) -> list[Any]:
        return [keys for keys, _ in jax.tree.leaves_with_path(self.numbered_moments)]

    def outline(self) -> Any:
        """The model, with shapes in place of its arrays."""
        others = (list(_described(part).values()) for part in (self.buffers, self.fixed))
        return self.model(_described(self.weights), *others)

    @functools.cached_property
    def stack_dtypes(self) -> list[Any]:
        """The dtype that the model has each packed weight in."""
        return [self.weights[group[0]].dtype for group in self.weight_packing.groups]

    @functools.cached_property
    def mastered(self) -> list[str]:
        """The paths of the weights that have a float32 master."""
        return [entry.path for entry in self.weights if self.master_weights and is_half(entry)]

    def by_path(self, packed: Sequence[Array], axis: int = 0) -> dict[str, Array]:
        """Packed weights, or gradients, as a dict."""
        paths = (entry.path for entry in self.weights)
        return dict(zip(paths, self.weight_packing.unpack(packed, axis), strict=True))

    def pack(self, by_path: Any, axis: int = 0) -> tuple[Array, ...]:
        return self.weight_packing.pack([by_path[entry.path] for entry in self.weights], axis)

    def model(self, weights: dict[str, Array], buffers: Sequence[Any], fixed: Sequence[Any]) -> Any:
        paths = (entry.path for entry in (*self.buffers, *self.fixed))
        values = weights | dict(zip(paths, (*buffers, *fixed), strict=True))
        return jax.tree.unflatten(self.model_structure, [values[path] for path in self.order])

    def update(
        self,
        weights: Sequence[Array],
        moments: Sequence[Array],
        grads: Sequence[Array],
        offered: dict[str, Any] | None = None,
        extra: dict[str, Any] | None = None,
    ) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """The packed weights and optimiser state after one update.

        The optimiser gets what it takes of `offered`, or else all of `extra`.
        """
        paths, count = [entry.path for entry in self.weights], len(self.weights)

        def leaf_by_leaf(arrays: list[Array]) -> list[Array]:
            params = dict(zip(paths, arrays[:count], strict=True))
            gradient = dict(zip(paths, arrays[count : 2 * count], strict=True))
            state = jax.tree.unflatten(self.opt_structure, arrays[2 * count :])
            if offered is not None:
                updates, state = update_with(self.optimizer, gradient, state, params, offered)
            else:
                given = extra or {}
                given = {"grad": gradient, **given} if "value_fn" in given else given
                updates, state = self.optimizer.update(gradient, state, params, **given)
            return [*(updates[path] for path in paths), *jax.tree.leaves(state)]

        # JAX's gradient of a complex weight points downhill only once it is conjugated.
        grads = [g.conj().astype(w.dtype) for g, w in zip(grads, weights, strict=True)]
        outputs = self.weight_packing + self.moment_packing
        inputs = self.weight_packing + outputs
        results = run_packed(leaf_by_leaf, inputs, [*weights, *grads, *moments], outputs)
        updated = optax.apply_updates(tuple(weights), results[: len(weights)])
        pairs = zip(results[len(weights) :], moments, strict=True)
        return updated, tuple(_like(new, old) for new, old in pairs)


def _described(entries: Sequence[Entry]) -> dict[str, Any]:
    return {entry.path: jax.ShapeDtypeStruct(entry.shape, entry.dtype) for entry in entries}


def _like(new: Array, old: Array) -> Array:
    """Keeps a floating leaf's dtype, and any leaf's strong type, so that steps do not retrace."""
    if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
        return new
    return new.astype(old.dtype if jnp.issubdtype(old.dtype, jnp.inexact) else new.dtype)
