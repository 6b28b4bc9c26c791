"""What a checkpoint holds, whatever its format: tensors by name, and a JSON header."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError
from embrax.core.node import Node, leaves
from embrax.core.processes import to_host
from embrax.core.static import entries
from embrax.records.fingerprint import fingerprints
from embrax.records.formats.safetensors import CLASSES_KEY, MODEL_PREFIX, RUN_KEY
from embrax.records.record import class_names, saved_leaves
from embrax.train.checkpoint.about import about
from embrax.train.checkpoint.own import named_own
from embrax.train.state.packed import Packed, local
from embrax.train.state.packing import Packing
from embrax.train.state.state import TrainState, packed_of
from embrax.train.state.structure import Structure
from embrax.train.state.trees import items_of, step_of

RUN_VERSION = 2
EXTRA, MASTER, OPTIMIZER, REPLICAS = "extra.", "master.", "optimizer.", "replicas."
SCALING, _EVALUATED = "loss_scaling.", "evaluated."

_lane = jax.jit(jax.lax.dynamic_index_in_dim, static_argnums=(2, 3))


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """An array, or one lane of a stack, which is taken out only when it is written."""

    array: Any
    dtype: Any
    lane: int | None = None
    axis: int = 0
    is_constant: bool = False
    """Whether no step reuses the array's memory."""

    @classmethod
    def of(cls, array: Any, **place: Any) -> "Tensor":
        array = jax.random.key_data(array) if is_key(array) else array
        array = array if isinstance(array, jax.Array) else np.array(array)
        return cls(array, array.dtype, **place)

    def _without_lanes(self, axes: Any) -> tuple[Any, ...]:
        return tuple(x for i, x in enumerate(axes) if self.lane is None or i != self.axis)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._without_lanes(self.array.shape)

    @property
    def sharding(self) -> Any:
        """Where the tensor lives, or `None` if JAX is free to choose."""
        held = self.array.sharding if getattr(self.array, "committed", False) else None
        if isinstance(held, NamedSharding):
            return held.update(spec=jax.sharding.PartitionSpec(*self._without_lanes(held.spec)))
        return held

    def taken(self) -> Any:
        """The tensor where its array is, in that array's dtype."""
        if self.lane is None:
            return self.array
        if isinstance(self.array, jax.Array):
            return _lane(self.array, np.int32(self.lane), self.axis, False)
        return self.array[(slice(None),) * self.axis + (self.lane,)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(to_host(self.taken()), self.dtype)


class Extras(NamedTuple):
    """What `fit` keeps beside the states. `sets` names further weights for `ex.load`."""

    values: Mapping[str, Any] = {}
    arrays: Mapping[str, Any] = {}
    sets: Mapping[str, list[str]] = {}


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def prefix_of(name: str) -> str:
    """What the tensors of a state with that name start with."""
    return name and f"states.{name}."


def moment_names(structure: Structure) -> list[str]:
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    return [OPTIMIZER + name(keys) for keys in structure.moment_keys]


def optimizer_outline(structure: Structure) -> str:
    """The state classes in order, which tell optimisers apart even where their arrays agree."""

    def names(value: Any) -> list[str]:
        own = [type(value).__name__] if hasattr(value, "_fields") else []
        inner = [name for _, item in entries(value) or () for name in names(item)]
        return own + (list(dict.fromkeys(inner)) if isinstance(value, dict) else inner)

    return ", ".join(names(structure.numbered_moments))


def _lanes(packing: Packing, arrays: Sequence[Any], axis: int) -> list[Tensor]:
    found = {}
    for group, array in zip(packing.groups, arrays, strict=True):
        whole = Tensor.of(array, axis=axis)
        for lane, index in enumerate(group):
            found[index] = dataclasses.replace(whole, lane=lane) if len(group) > 1 else whole
    return [found[index] for index in range(len(found))]


def _by_path(state: Packed, weights: Any, buffers: Any, axis: int) -> dict[str, Tensor]:
    structure = state.structure
    tensors = *_lanes(structure.weight_packing, weights, axis), *map(Tensor.of, buffers)
    return dict(
        zip((x.path for x in (*structure.weights, *structure.buffers)), tensors, strict=True)
    )


def record_tensors(
    model: Node, held: Mapping[str, Tensor], prefix: str = MODEL_PREFIX
) -> dict[str, Tensor]:
    """The tensors of a model's record, in its dtypes. `held` has the arrays to keep, by path."""
    tensors = {}
    for key, leaf in saved_leaves(model).items():
        if tensor := held.get(leaf.path):
            dtype = leaf.saved_as or (tensor if is_key(leaf.value) else leaf.value).dtype
            tensors[prefix + key] = dataclasses.replace(tensor, dtype=dtype)
    return tensors


def frozen_arrays(state: Packed) -> dict[str, Any]:
    """The frozen parameters and buffers."""
    saved = {leaf.path for leaf in saved_leaves(state.structure.outline()).values()}
    pairs = zip(state.structure.fixed, state.fixed, strict=True)
    return {entry.path: Tensor.of(x).array for entry, x in pairs if entry.path in saved}


def one_model_tensors(state: Packed, save_frozen: bool) -> dict[str, Tensor]:
    """The tensors that a state has under every strategy. Replicas are averaged."""
    structure, axis = state.structure, state.stack_axis
    held = _by_path(state, state.merged("weights"), state.merged("buffers"), axis)
    if save_frozen:
        held |= {path: Tensor.of(x, is_constant=True) for path, x in frozen_arrays(state).items()}
    tensors = record_tensors(structure.outline(), held) | {"rng": Tensor.of(state.key)}
    return tensors | {MASTER + path: held[path] for path in structure.mastered}


def moment_tensors(state: Packed, moments: Sequence[Any], axis: int) -> dict[str, Tensor]:
    lanes = _lanes(state.structure.moment_packing, moments, axis)
    return dict(zip(moment_names(state.structure), lanes, strict=True))


def _of_state(state: Packed, save_frozen: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    (weights, moments, buffers, _), (outline, own) = state.variables, named_own(state)
    tensors = one_model_tensors(state, save_frozen)
    tensors |= moment_tensors(state, moments, state.stack_axis + state.has_replicas)
    if state.has_replicas:
        tensors |= {REPLICAS + k: x for k, x in _by_path(state, weights, buffers, 1).items()}
    tensors |= {SCALING + name: Tensor.of(x) for name, x in state.scaling.items()}
    evaluated = {path: Tensor.of(x) for path, x in state.weights_to_evaluate().items()}
    tensors |= record_tensors(state.structure.outline(), evaluated, _EVALUATED)
    header = {
        "step": to_host(local(state.step)).tolist(),
        "key": str(state.rng().dtype),
        "optimizer": optimizer_outline(state.structure),
        "strategy": state.owner and state.owner._asdict() | {"arrays": outline},
        "about": about(state.structure),
    }
    if not save_frozen:
        header["frozen"] = fingerprints(frozen_arrays(state))
    return tensors | {name: Tensor.of(x) for name, x in own.items()}, header


def plain_tensors(name: str, item: Any) -> dict[str, Tensor]:
    """Those of a model, an array or a number that stands beside the states."""
    if isinstance(item, Node):
        require_initialized("A checkpoint", item)
        return record_tensors(item, {x.path: Tensor.of(x.value) for x in leaves(item)})
    tensor = Tensor.of(item)
    if tensor.dtype.kind in "OSU":
        raise ConfigError(
            f"{name!r} among the states is a {type(item).__name__}, which a checkpoint cannot "
            "hold. Keep only states, models, arrays and numbers there."
        )
    return {"value": tensor}


def require_loader(loader: Any) -> None:
    if loader is not None and not hasattr(loader, "load_state_dict"):
        raise ConfigError(
            f"loader needs state_dict and load_state_dict, as ex.DataLoader has, but got a "
            f"{type(loader).__name__}. Leave it out."
        )


def contents_of(states: Any, loader: Any, extras: Extras, save_frozen: bool) -> Contents:
    require_loader(loader)
    tensors: dict[str, Tensor] = {}
    headers, sets, metadata = {}, dict(extras.sets), {}
    for name, item in items_of(states).items():
        if isinstance(item, TrainState):
            own, headers[name] = _of_state(packed_of(item, "A checkpoint"), save_frozen)
        else:
            own, headers[name] = plain_tensors(name, item), {}
        tensors |= {prefix_of(name) + key: x for key, x in own.items()}
        if isinstance(item, TrainState | Node):
            sets[name] = [prefix_of(name) + x for x in (MODEL_PREFIX, _EVALUATED)]
    if isinstance(states, TrainState):
        outline = packed_of(states, "A checkpoint").structure.outline()
        metadata[CLASSES_KEY] = json.dumps(class_names(outline))
    run = {
        "version": RUN_VERSION,
        **(headers.get("") or {"step": step_of(states), "states": headers}),
        "sets": sets,
        "loader": None if loader is None else loader.state_dict(),
        "extra": extras.values,
    }
    tensors |= {EXTRA + name: Tensor.of(x) for name, x in extras.arrays.items()}
    return Contents(tensors, metadata | {RUN_KEY: json.dumps(run, separators=(",", ":"))})
