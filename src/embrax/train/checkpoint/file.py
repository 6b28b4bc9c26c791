"""Saving a whole run in one file, and going on from it."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.errors import ConfigError, NewerFormatError, RecordError
from embrax.core.static import entries
from embrax.parallel.devices import put
from embrax.records import load, to_record
from embrax.records.atomic import PathLike
from embrax.records.container import (
    CLASSES_KEY,
    MODEL_PREFIX,
    RUN_KEY,
    TensorFile,
    open_tensors,
    write_together,
)
from embrax.train.checkpoint.about import about, warn_of_differences
from embrax.train.checkpoint.own import from_version_1, named_own, read_own
from embrax.train.state.masters import masters_of, widened_as, widens
from embrax.train.state.packed import Owner, Packed, local
from embrax.train.state.state import TrainState, packed_of
from embrax.train.state.structure import Structure

RUN_VERSION = 2
_EXTRA, _MASTER = "extra.", "master."


class Extras(NamedTuple):
    """What `fit` keeps beside the state: JSON values and arrays."""

    values: Mapping[str, Any]
    arrays: Mapping[str, Any]


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _moment_names(structure: Structure) -> list[str]:
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    return ["optimizer." + name(keys) for keys in structure.moment_keys]


def _optimizer_outline(structure: Structure) -> str:
    """The state classes in order, which tell optimisers apart even where their arrays agree."""

    def names(value: Any) -> list[str]:
        own = [type(value).__name__] if hasattr(value, "_fields") else []
        inner = [name for _, item in entries(value) or () for name in names(item)]
        return own + (list(dict.fromkeys(inner)) if isinstance(value, dict) else inner)

    return ", ".join(names(structure.numbered_moments))


def _run_tensors(state: Packed) -> dict[str, Any]:
    """The optimiser's arrays and the replicas', unpacked and by name."""
    structure, (weights, moments, buffers, _) = state.structure, state.variables
    moments = tuple(structure.moment_packing.unpack(moments, int(state.has_replicas)))
    tensors = dict(zip(_moment_names(structure), moments, strict=True))
    if state.has_replicas:
        own = structure.by_path(weights, 1)
        own |= {entry.path: x for entry, x in zip(structure.buffers, buffers, strict=True)}
        tensors |= {f"replicas.{path}": value for path, value in own.items()}
    tensors |= {f"loss_scaling.{name}": x for name, x in state.scaling.items()}
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in tensors.items()}


def _require_loader(loader: Any) -> None:
    if loader is not None and not hasattr(loader, "load_state_dict"):
        raise ConfigError(
            f"loader needs state_dict and load_state_dict, as ex.DataLoader has, but got a "
            f"{type(loader).__name__}. Leave it out."
        )


def write_run(path: PathLike, state: Packed, loader: Any, extras: Extras) -> None:
    _require_loader(loader)
    record, (outline, own) = to_record(state.model()), named_own(state)
    run = {
        "version": RUN_VERSION,
        "step": int(local(state.step)),
        "key": str(state.rng().dtype),
        "optimizer": _optimizer_outline(state.structure),
        "strategy": state.owner and state.owner._asdict() | {"arrays": outline},
        "about": about(state.structure),
        "loader": None if loader is None else loader.state_dict(),
        "extra": extras.values,
    }
    tensors = {MODEL_PREFIX + path: value for path, value in record.items()}
    tensors |= _run_tensors(state) | own | {"rng": local(state.key)}
    tensors |= {_MASTER + path: value for path, value in state.masters().items()}
    tensors |= {_EXTRA + name: value for name, value in extras.arrays.items()}
    metadata = {RUN_KEY: json.dumps(run), CLASSES_KEY: json.dumps(record.classes)}
    write_together(path, tensors, metadata)


def save_state(path: PathLike, state: TrainState, loader: Any = None) -> None:
    """Writes the model, optimiser, key, step, strategy's state and loader's position, atomically.

    With several processes every one calls this, and the first one writes.
    """
    write_run(path, packed_of(state, "save_state, after its path,"), loader, Extras({}, {}))


def _header(file: TensorFile) -> dict[str, Any]:
    if RUN_KEY not in file.metadata:
        raise RecordError(
            f"{file.label} holds weights alone, not a training run. Read it with ex.load."
        )
    run: dict[str, Any] = json.loads(file.metadata[RUN_KEY])
    if run["version"] > RUN_VERSION:
        raise NewerFormatError(
            f"{file.label} has checkpoint version {run['version']}, which is newer than the "
            f"{RUN_VERSION} that this release reads. Upgrade embrax."
        )
    if run["version"] == 1 and run["strategy"]:
        run["strategy"] = from_version_1(run["strategy"], list(file.shapes))
    return run


def _require_fit(file: TensorFile, what: str, prefix: str, wanted: Mapping[str, Any]) -> None:
    """Compares the file's tensors under `prefix` with those `wanted`, by name, shape and dtype.

    Half precision fits float32, since a run may go on with master weights or wider adapters.
    """
    held = {x: f"{file.dtypes[x]} {file.shapes[x]}" for x in file.shapes if x.startswith(prefix)}
    here = {name: f"{x.dtype} {x.shape}" for name, x in wanted.items() if name.startswith(prefix)}
    for name in here.keys() & held.keys():
        if widens(file.dtypes[name], wanted[name].dtype):
            held[name] = f"{wanted[name].dtype} {file.shapes[name]}"
    lines = [
        f"\n  {name} is {here.get(name, 'absent')} here, {held.get(name, 'absent')} in the file"
        for name in {**here, **held}
        if here.get(name) != held.get(name)
    ]
    if lines:
        more = f"\n  and {len(lines) - 10} more" if len(lines) > 10 else ""
        raise _of_another(file, what, "".join(lines[:10]) + more)


def _of_another(file: TensorFile, what: str, details: str) -> RecordError:
    return RecordError(
        f"{file.label} is a checkpoint of another {what}:{details}\nBuild the state as it was "
        "built then. To start afresh use another folder, and to take just the weights, ex.load."
    )


def _restore(file: TensorFile, run: dict[str, Any], path: PathLike, like: Packed) -> Packed:
    structure, model = like.structure, like.model()
    _require_fit(
        file, "model", MODEL_PREFIX, {MODEL_PREFIX + k: v for k, v in to_record(model).items()}
    )
    if run["optimizer"] != (outline := _optimizer_outline(structure)):
        raise _of_another(
            file, "optimiser", f"\n  it keeps {run['optimizer']}, and this one {outline}"
        )
    if run["key"] != str(like.rng().dtype):
        raise _of_another(file, "generator", f"\n  its rng is {run['key']}, not {like.rng().dtype}")
    if not structure.master_weights and any(name.startswith(_MASTER) for name in file.shapes):
        raise _of_another(file, "precision", "\n  it has master weights, and this state has none")
    strategy = run["strategy"]
    owner = strategy and Owner(strategy["name"], strategy["keeps_replicas"])
    replicas = (shape[:1] for name, shape in file.shapes.items() if name.startswith("replicas."))
    lead = next(replicas, ())
    templates = dict(zip(_moment_names(structure), jax.tree.leaves(like.opt_state()), strict=True))
    stored = {k: jax.random.key_data(x) if _is_key(x) else x for k, x in templates.items()}
    wanted = {k: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype) for k, x in stored.items()}
    _require_fit(file, "optimiser", "optimizer.", wanted)

    def read(name: str) -> Any:
        template, value = templates.get(name), file.read(name)
        value = value if template is None else widened_as(value, template)
        is_placed = template is not None and not lead and stored[name].committed
        array = put(value, stored[name].sharding) if is_placed else jax.device_put(value)
        if template is not None and _is_key(template):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))
        return array

    def under(prefix: str) -> dict[str, Any]:
        return {x.removeprefix(prefix): read(x) for x in file.shapes if x.startswith(prefix)}

    def packed(by_path: dict[str, Any], also: Any = ()) -> Any:
        if set(by_path) != {entry.path for entry in (*structure.weights, *also)}:
            raise _of_another(file, "model", "\n  other parameters were frozen or tied")
        return structure.pack(
            by_path, by_path[structure.weights[0].path].ndim - len(structure.weights[0].shape)
        )

    moments = list(map(read, templates))
    opt_state = like.opt_state() if lead else jax.tree.unflatten(structure.opt_structure, moments)
    rng = jax.random.wrap_key_data(read("rng"), impl=structure.key_impl)
    model = load(model, path)
    masters = None
    if structure.master_weights:
        masters = masters_of(model)
        for name in (name for name in masters if _MASTER + name in file.shapes):
            value, placed = file.read(_MASTER + name), masters[name]
            masters[name] = put(value, placed.sharding) if placed.committed else jnp.asarray(value)
    step = np.int32(run["step"])
    state = Packed.of(model, structure.optimizer, opt_state, rng, step, masters)
    variables = state.variables._replace(
        own=read_own(strategy["arrays"], read, packed) if owner else {}
    )
    if lead:
        own = under("replicas.")
        variables = variables._replace(
            weights=tuple(map(widened_as, packed(own, structure.buffers), variables.weights)),
            moments=structure.moment_packing.pack(moments, 1),
            buffers=tuple(own[entry.path] for entry in structure.buffers),
        )
    return dataclasses.replace(
        state, variables=variables, scaling=under("loss_scaling."), owner=owner
    )


def read_run(path: PathLike, like: Packed, loader: Any) -> tuple[Packed, Extras]:
    _require_loader(loader)
    with open_tensors(path) as file:
        run = _header(file)
        state = _restore(file, run, path, like)
        arrays = {x.removeprefix(_EXTRA): file.read(x) for x in file.shapes if x.startswith(_EXTRA)}
    if loader is not None:
        if run["loader"] is None:
            raise RecordError(
                f"{path} holds no loader position. Leave loader out, or pass one to save_state too."
            )
        loader.load_state_dict(run["loader"])
    if "about" in run:
        warn_of_differences(str(path), run["about"], like.structure)
    return state, Extras(run["extra"], arrays)


def load_state(path: PathLike, state: TrainState, loader: Any = None) -> TrainState:
    """The run at `path`, in the shape of `state`, which may be a fresh one. Also moves `loader`."""
    return TrainState(read_run(path, packed_of(state, "load_state, after its path,"), loader)[0])
