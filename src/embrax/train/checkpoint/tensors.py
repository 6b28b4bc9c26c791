"""What a checkpoint holds, whatever its format: tensors by name, and a JSON header."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from embrax.core.arrays import is_key
from embrax.core.edit.query import require_initialized, trainable
from embrax.core.errors import ConfigError
from embrax.core.node import Node, leaves
from embrax.core.processes import to_host
from embrax.records.fingerprint import fingerprints
from embrax.records.formats.safetensors import CLASSES_KEY, MODEL_PREFIX, RUN_KEY, SETTINGS_KEY
from embrax.records.record import class_names, layer_settings, saved_leaves
from embrax.train.optimizers import outline_of
from embrax.train.packing import Tensor
from embrax.train.state import TrainState
from embrax.train.states import items_of, step_of

VERSION = 3
EXTRA, MASTER, OPTIMIZER, REPLICAS = "extra.", "master.", "optimizer.", "replicas."
SCALING, _EVALUATED = "loss_scaling.", "evaluated."


class FitNotes(NamedTuple):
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


def moment_tensors(opt_state: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(opt_state)
    return {OPTIMIZER + jax.tree_util.keystr(k, simple=True, separator="/"): x for k, x in pairs}


def _record(model: Node, held: Mapping[str, Tensor], prefix: str = MODEL_PREFIX) -> dict[str, Any]:
    """The tensors of a model's record, in its dtypes. `held` has the arrays to keep, by path."""
    tensors = {}
    for key, leaf in saved_leaves(model).items():
        if tensor := held.get(leaf.path):
            dtype = leaf.saved_as or (tensor if is_key(leaf.value) else leaf.value).dtype
            tensors[prefix + key] = dataclasses.replace(tensor, dtype=dtype)
    return tensors


def model_tensors(state: TrainState, save_frozen: bool) -> dict[str, Tensor]:
    """The tensors that a state has under every strategy. Replicas are averaged."""
    one = state.with_variables().arrays(as_tensors=True)
    held = one.weights | one.buffers | (one.fixed if save_frozen else {})
    masters = {MASTER + path: one.weights[path] for path in state.structure.mastered}
    return _record(state.structure.outline, held) | {"rng": one.key} | masters


def frozen_fingerprints(state: TrainState) -> dict[str, int]:
    saved = {leaf.path for leaf in saved_leaves(state.structure.outline).values()}
    fixed = zip(state.structure.fixed, state.packed.fixed, strict=True)
    return fingerprints({path: x for path, x in fixed if path in saved})


def from_json(outline: Any) -> Any:
    """A strategy's arrays lie in dicts and tuples, and JSON makes lists of the tuples."""
    if isinstance(outline, dict):
        return {key: from_json(item) for key, item in outline.items()}
    return tuple(map(from_json, outline)) if isinstance(outline, list) else outline


def _strategy_tensors(own: Any) -> tuple[dict[str, Tensor], Any]:
    """The tensors, and their names in the places that the strategy keeps them in."""

    def name(keys: Any, _: Any) -> str:
        parts = (jax.tree_util.keystr((key,), simple=True) for key in keys)
        return ".".join(["strategy", *filter(None, parts)])

    outline = jax.tree.map_with_path(name, own)
    stored = from_json(json.loads(json.dumps(outline, default=str)))
    if jax.tree.structure(stored) != jax.tree.structure(own):  # type: ignore[operator]
        raise ConfigError(
            f"A checkpoint cannot hold the strategy's {jax.tree.structure(own)}. Make its init "
            "return arrays, in tuples and in dicts with names as keys."
        )
    return dict(zip(jax.tree.leaves(outline), jax.tree.leaves(own), strict=True)), outline


def _of_state(state: TrainState, save_frozen: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    structure, arrays = state.structure, state.arrays(as_tensors=True)
    tensors, outline = _strategy_tensors(arrays.strategy)
    tensors |= model_tensors(state, save_frozen) | moment_tensors(arrays.opt_state)
    tensors |= {SCALING + name: x for name, x in arrays.scaling.items()}
    if structure.has_replicas:
        tensors |= {REPLICAS + path: x for path, x in (arrays.weights | arrays.buffers).items()}
    if (evaluated := state.for_evaluation()) is not state:
        average = jax.tree.map(Tensor.of, dict(trainable(evaluated.module())))
        tensors |= _record(structure.outline, average, _EVALUATED)
    header = {
        "step": to_host(state.step).tolist(),
        "key": str(state.rng.dtype),
        "optimizer": outline_of(structure.numbered_moments),
        "strategy": structure.owner and structure.owner._asdict() | {"arrays": outline},
        "shows_average": structure.shows_average,
    }
    return tensors, header if save_frozen else header | {"frozen": frozen_fingerprints(state)}


def plain_tensors(name: str, item: Any) -> dict[str, Tensor]:
    """Those of a model, an array or a number that stands beside the states."""
    if isinstance(item, Node):
        require_initialized("A checkpoint", item)
        return _record(item, {x.path: Tensor.of(x.value) for x in leaves(item)})
    tensor = Tensor.of(item)
    if tensor.dtype.kind in "OSU":
        raise ConfigError(
            f"{name!r} among the states is a {type(item).__name__}, which a checkpoint cannot "
            "hold. Keep only states, models, arrays and numbers there."
        )
    return {"value": tensor}


def contents_of(states: Any, loader: Any, notes: FitNotes, save_frozen: bool) -> Contents:
    tensors = {EXTRA + name: Tensor.of(x) for name, x in notes.arrays.items()}
    headers, sets, settings, metadata = {}, dict(notes.sets), dict[str, Any](), dict[str, Any]()
    for name, item in items_of(states).items():
        prefix, is_state = prefix_of(name), isinstance(item, TrainState)
        own, headers[name] = (
            _of_state(item, save_frozen) if is_state else (plain_tensors(name, item), {})
        )
        tensors |= {prefix + key: x for key, x in own.items()}
        if isinstance(model := item.structure.outline if is_state else item, Node):
            sets[name] = [prefix + MODEL_PREFIX, prefix + _EVALUATED]
            settings |= {prefix + MODEL_PREFIX + k: x for k, x in layer_settings(model).items()}
            metadata |= {} if name else {CLASSES_KEY: class_names(model)}
    run = {
        "version": VERSION,
        **(headers.get("") or {"step": step_of(states), "states": headers}),
        "sets": sets,
        "loader": None if loader is None else loader.state_dict(),
        "extra": notes.values,
    }
    metadata |= {SETTINGS_KEY: settings, RUN_KEY: run}
    return Contents(tensors, {k: json.dumps(x, separators=(",", ":")) for k, x in metadata.items()})
