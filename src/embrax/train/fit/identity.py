"""What makes a run the one that it is, by value, so that no release or device changes it.

An identity maps a group's name to `{what: value}`, where `what` is the phrase that an error uses.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from embrax.core.arrays import is_half, is_key
from embrax.core.node import Node, layout_of, leaves, members, modules
from embrax.core.paths import join
from embrax.core.processes import to_host
from embrax.core.static import Static, entries
from embrax.data.identity import data_fingerprint
from embrax.records.fingerprint import are_alike, sketch
from embrax.train.optimizers import behaviour_of, settable_hyperparams
from embrax.train.state import TrainState
from embrax.train.states import items_of, states_of

Identity: TypeAlias = dict[str, Any]

_PLAIN = bool, int, float, str, type(None), enum.Enum, np.dtype, np.generic
_DEEPEST, _MOST_ITEMS = 3, 32
_MAY_GROW = "settings", "data"
"""A later release may give a layer more settings, and a later call may add validation data."""


def _sketched(array: Any) -> Any:
    """A number as it is, and for an array its sketch and how far rounding may move that."""
    if not np.ndim(array) and not is_key(array):
        value = to_host(array).item()
        return value if isinstance(value, int) else f"{value:.6g}"
    return {"sketch": sketch(array), "tolerance": 1e-3 if is_half(array) else 2e-5}


def hyperparams_of(state: TrainState) -> dict[str, Any]:
    """The values of a state's `settable_hyperparams`."""
    numbered = settable_hyperparams(state.structure.numbered_moments)
    one = state.with_variables() if numbered else state
    return {name: one.moment(index) for name, index in numbered.items()}


def start_of(states: Any) -> dict[str, Any]:
    """The values that a run starts from."""
    found: dict[str, Any] = {}
    for name, item in items_of(states).items():
        if isinstance(item, TrainState):
            held = item.with_variables().arrays(as_tensors=True)
            tensors = (held.weights | held.buffers | held.fixed).items()
            arrays: Any = (
                (
                    k,
                    x.taken().astype(item.structure.arrays[k].dtype)
                    if k in held.weights
                    else x.taken(),
                )
                for k, x in tensors
            )
            found |= {
                f"the optimiser's {join(name, k)}": _sketched(x)
                for k, x in hyperparams_of(item).items()
            }
            found[f"the starting step count {name}".strip()] = to_host(item.step).tolist()
            found[f"the random key {name}".strip()] = to_host(held.key.taken()).tolist()
        else:
            arrays = (
                ((x.path, x.value) for x in leaves(item))
                if isinstance(item, Node)
                else [("", item)]
            )
        found |= {f"the starting weights at {join(name, path)}": _sketched(x) for path, x in arrays}
    return found


def _settings(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    """The plain values in a static field, and the names of its functions. Never an address."""
    if isinstance(value, _PLAIN) or (
        type(value) is tuple and all(isinstance(x, _PLAIN) for x in value)
    ):
        yield (
            name,
            str(float(value) if type(value) is int and abs(value) < 2**53 else value).removesuffix(
                ".0"
            ),
        )
        return
    if isinstance(value, functools.partial):
        parts: Any = [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    elif hasattr(value, "__name__"):
        parts = [("name", value.__name__)]
    elif dataclasses.is_dataclass(value):  # What it keeps out of its repr is no setting.
        parts = [
            (x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value) if x.repr
        ]
    else:
        parts = (entries(value) or list(getattr(value, "__dict__", {}).items()))[:_MOST_ITEMS]
    for key, item in parts if depth < _DEEPEST else ():
        if isinstance(key, int | str) and not str(key).startswith("_"):
            yield from _settings(f"{name}.{key}", item, depth + 1)


def identity_of(
    states: Any, extra: Any, options: Mapping[str, Any], data: Mapping[str, Any]
) -> Identity:
    layers, settings, optimizers = {}, dict[str, str](), {}
    for name, state in states_of(states).items():
        if behaviour := behaviour_of(state.structure):
            optimizers[
                f"the optimiser {name}".strip() + " (its learning rate, schedule or settings)"
            ] = {"curve": behaviour}
        for path, node in modules(state.structure.outline):
            path, layout = join(name, path), layout_of(node)
            layers[f"the layer {path}" if path else "the model"] = type(
                node
            ).__name__ + " in eval mode" * (not layout.training)
            for key, x in (dict(layout.statics) | {key: x for key, x, _ in members(node)}).items():
                if isinstance(x, Static) and key != "remat":
                    settings |= _settings(f"the layer setting {join(path, key)}", x.value)
    extras = jax.tree.leaves_with_path(extra)
    fingerprints = {f"the {name} data": data_fingerprint(x) for name, x in data.items()}
    return {
        "start": start_of(states),
        "optimizers": optimizers,
        "layers": layers,
        "settings": settings,
        "extras": {f"the argument extra{jax.tree_util.keystr(k)}": _sketched(x) for k, x in extras},
        "options": {f"the option {name}": str(x) for name, x in options.items()},
        "data": {name: {"checksum": x} for name, x in fingerprints.items() if x},
    }


def _agree(now: Any, then: Any) -> bool:
    if not (isinstance(now, dict) and isinstance(then, dict)) or "checksum" in now:
        return bool(now == then)
    if "curve" in now:
        return bool(np.allclose(now["curve"], then["curve"], 2e-4, 1e-6 * np.median(now["curve"])))
    return are_alike(now["sketch"], then["sketch"], max(now["tolerance"], then["tolerance"]))


def differences(own: Identity, saved: Identity) -> dict[str, str]:
    """For each thing that differs, a sentence about it."""
    found = {}
    for group, now in own.items():
        then: Any = saved.get(group, now)
        for what in [x for x in now if x in then] if group in _MAY_GROW else now | then:
            here, there = now.get(what, "absent"), then.get(what, "absent")
            if not _agree(here, there):
                has_values = not (isinstance(here, dict) or isinstance(there, dict))
                found[what] = f"{what}: {here} here, but {there} then" if has_values else what
    return found
