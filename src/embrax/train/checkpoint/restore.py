"""From a stored checkpoint back to states, once it is known to fit them."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from embrax.core.errors import NewerFormatError, RecordError
from embrax.core.node import Node, leaves, set_leaves
from embrax.records.fingerprint import fingerprints
from embrax.records.formats.safetensors import CLASSES_KEY, MODEL_PREFIX, RUN_KEY
from embrax.records.matching.plan import class_faults
from embrax.records.record import class_names
from embrax.records.source import Source
from embrax.train.checkpoint.about import warn_of_differences
from embrax.train.checkpoint.contents import (
    EXTRA,
    MASTER,
    OPTIMIZER,
    REPLICAS,
    RUN_VERSION,
    SCALING,
    Extras,
    Tensor,
    frozen_arrays,
    is_key,
    moment_names,
    moment_tensors,
    one_model_tensors,
    optimizer_outline,
    plain_tensors,
    prefix_of,
    require_loader,
)
from embrax.train.checkpoint.own import from_version_1, read_own
from embrax.train.state.masters import widens
from embrax.train.state.packed import Owner, Packed, Variables
from embrax.train.state.packing import copy_array
from embrax.train.state.state import TrainState, packed_of
from embrax.train.state.trees import items_of, map_items

Read = Callable[[str], Any]
_MOST_LISTED = 10


class Stored(NamedTuple):
    """An open checkpoint. `reader(places)` reads tensors to their shardings, or else the host."""

    label: str
    tensors: Mapping[str, jax.ShapeDtypeStruct]
    metadata: Mapping[str, str]
    reader: Callable[[Mapping[str, Any]], Read]

    @classmethod
    def of(cls, source: Source, metadata: Mapping[str, str], reader: Any) -> "Stored":
        shapes = {k: jax.ShapeDtypeStruct(x, source.dtypes[k]) for k, x in source.shapes.items()}
        return cls(source.label, shapes, metadata, reader)

    def under(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): x for k, x in self.tensors.items() if k.startswith(prefix)}

    def of_another(self, what: str, *details: str) -> RecordError:
        more = [f"and {len(details) - _MOST_LISTED} more"] * (len(details) > _MOST_LISTED)
        lines = "".join(f"\n  {line}" for line in (*details[:_MOST_LISTED], *more))
        return RecordError(
            f"{self.label} is a checkpoint of another {what}:{lines}\nBuild the state as it was "
            "built then. To start afresh use another folder, and to take just the weights, ex.load."
        )

    def require_fit(self, what: str, prefix: str, wanted: Mapping[str, Any]) -> None:
        """Compares the tensors under `prefix` with those `wanted`, by name, shape and dtype.

        Half precision fits float32, since a run may go on with master weights or wider adapters.
        """
        held, here = (
            {k: x for k, x in a.items() if k.startswith(prefix)} for a in (self.tensors, wanted)
        )

        def fits(name: str) -> bool:
            if name not in held or name not in here or held[name].shape != here[name].shape:
                return False
            return held[name].dtype == here[name].dtype or widens(
                held[name].dtype, here[name].dtype
            )

        def text(tensor: Any) -> str:
            return "absent" if tensor is None else f"{tensor.dtype} {tensor.shape}"

        if wrong := [name for name in here | held if not fits(name)]:
            lines = (
                f"{k} is {text(here.get(k))} here, {text(held.get(k))} in the file" for k in wrong
            )
            raise self.of_another(what, *lines)


def _header(stored: Stored) -> dict[str, Any]:
    if RUN_KEY not in stored.metadata:
        raise RecordError(
            f"{stored.label} holds weights alone, not a training run. Read it with ex.load."
        )
    run: dict[str, Any] = json.loads(stored.metadata[RUN_KEY])
    if run["version"] > RUN_VERSION:
        raise NewerFormatError(
            f"{stored.label} has checkpoint version {run['version']}, which is newer than the "
            f"{RUN_VERSION} that this release reads. Upgrade embrax."
        )
    if run["version"] == 1 and run["strategy"]:
        run["strategy"] = from_version_1(run["strategy"], list(stored.tensors))
    return run


def _replicas(stored: Stored) -> tuple[int, ...]:
    return next((x.shape[:1] for x in stored.under(REPLICAS).values()), ())


def _fitted(stored: Stored, header: dict[str, Any], like: Packed) -> dict[str, Tensor]:
    """The tensors of `like` that tell where to read those of the checkpoint to."""
    structure, lead = like.structure, _replicas(stored)
    wanted = one_model_tensors(like, "frozen" not in header)
    stored.require_fit("model", MODEL_PREFIX, wanted)
    classes = json.loads(stored.metadata.get(CLASSES_KEY, "{}"))
    if changed := class_faults(class_names(structure.outline()), classes):
        raise stored.of_another("model", *changed)
    if header["optimizer"] != (outline := optimizer_outline(structure)):
        raise stored.of_another(
            "optimiser", f"it keeps {header['optimizer']}, and this one {outline}"
        )
    if header["key"] != str(like.rng().dtype):
        raise stored.of_another("generator", f"its rng is {header['key']}, not {like.rng().dtype}")
    if stored.under(MASTER) and not structure.master_weights:
        raise stored.of_another("precision", "it has master weights, and this state has none")
    moments = moment_tensors(like, like.merged("moments"), like.stack_axis)
    shapes = {k: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype) for k, x in moments.items()}
    stored.require_fit("optimiser", OPTIMIZER, shapes)
    if "frozen" in header:
        saved, own = header["frozen"], fingerprints(frozen_arrays(like))
        if changed := [path for path in own | saved if own.get(path) != saved.get(path)]:
            raise stored.of_another(
                "base model. It was saved with save_frozen=False, and these frozen weights differ",
                *changed,
            )
    return wanted if lead else wanted | moments


def _like(value: Any, template: Any) -> Any:
    if is_key(template):
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(template))
    return value if value.dtype == template.dtype else value.astype(template.dtype)


def _state(stored: Stored, header: dict[str, Any], like: Packed, read: Read) -> Packed:
    structure, strategy, lead = like.structure, header["strategy"], _replicas(stored)
    axis, old = like.stack_axis + len(lead), like.variables

    def packed(by_path: dict[str, Any]) -> Any:
        if set(by_path) != {entry.path for entry in structure.weights}:
            raise stored.of_another("model", "other parameters were frozen or tied")
        first = structure.weights[0]
        return structure.pack(by_path, by_path[first.path].ndim - len(first.shape))

    def of_model(path: str, prefixes: tuple[str, ...]) -> Any:
        if lead and REPLICAS + path not in stored.tensors:
            raise stored.of_another("model", "other parameters were frozen or tied")
        return read(next(x + path for x in prefixes if x + path in stored.tensors))

    prefixes = REPLICAS, MASTER, MODEL_PREFIX
    weights = structure.pack({x.path: of_model(x.path, prefixes) for x in structure.weights}, axis)
    moments = structure.moment_packing.pack(list(map(read, moment_names(structure))), axis)
    buffers = tuple(of_model(entry.path, prefixes) for entry in structure.buffers)
    trained = jax.tree.map(_placed_like, (weights, moments, buffers), old[:3])
    own = read_own(strategy["arrays"], lambda x: copy_array(read(x)), packed) if strategy else {}
    fixed = tuple(
        _placed_like(read(name), x) if (name := MODEL_PREFIX + entry.path) in stored.tensors else x
        for entry, x in zip(structure.fixed, like.fixed, strict=True)
    )
    return Packed(
        structure,
        Variables._make((*trained, own)),
        copy_array(np.int32(header["step"])),
        {name: copy_array(read(SCALING + name)) for name in stored.under(SCALING)},
        fixed,
        _placed_like(read("rng"), like.key),
        strategy and Owner(strategy["name"], strategy["keeps_replicas"]),
    )


def _placed_like(value: Any, template: Any) -> Any:
    value = _like(value, template)
    return value if isinstance(value, jax.Array) else jax.device_put(value)


def _plain(item: Any, stored: Stored, read: Read) -> Any:
    if isinstance(item, Node):
        saved = (x for x in leaves(item) if MODEL_PREFIX + x.path in stored.tensors)
        return set_leaves(
            item, {x.path: _placed_like(read(MODEL_PREFIX + x.path), x.value) for x in saved}
        )
    if isinstance(item, jax.Array):
        return _placed_like(read("value"), item)
    return read("value") if isinstance(item, np.ndarray) else read("value").item()


def restore(stored: Stored, states: Any, loader: Any) -> tuple[Any, Extras]:
    """The stored run in the shape of `states`, on their devices. Also moves `loader`."""
    require_loader(loader)
    run, items = _header(stored), items_of(states)
    headers = run.get("states", {"": run})
    kinds = (
        {k: bool(x) for k, x in headers.items()},
        {k: isinstance(x, TrainState) for k, x in items.items()},
    )
    if kinds[0] != kinds[1]:
        theirs, ours = (", ".join(names) or "one state" for names in kinds)
        raise stored.of_another("set of states", f"it has {theirs}, but this run has {ours}")
    places: dict[str, Any] = {}
    parts = {}
    for name, item in items.items():
        label, prefix = f"{stored.label}{name and f' (at {name!r})'}", prefix_of(name)
        part = parts[name] = stored._replace(label=label, tensors=stored.under(prefix))
        if isinstance(item, TrainState):
            wanted = _fitted(part, headers[name], packed_of(item, "load_state"))
        else:
            wanted = plain_tensors(name, item)
            if hasattr(item, "dtype") or isinstance(item, Node):  # A step makes a number an array.
                part.require_fit("model", "", wanted)
        places |= {prefix + key: x.sharding for key, x in wanted.items()}
    if loader is not None and run["loader"] is None:
        raise RecordError(
            f"{stored.label} holds no loader position. Leave loader out, or pass one to "
            "save_state too."
        )
    read = stored.reader(places)

    def fill(name: str, item: Any) -> Any:
        def read_own_tensor(key: str) -> Any:
            return read(prefix_of(name) + key)

        if not isinstance(item, TrainState):
            return _plain(item, parts[name], read_own_tensor)
        like = packed_of(item, "load_state")
        return TrainState(_state(parts[name], headers[name], like, read_own_tensor))

    restored = map_items(fill, states)
    extras = Extras(run["extra"], {name: read(EXTRA + name) for name in stored.under(EXTRA)})
    if loader is not None:
        loader.load_state_dict(run["loader"])
    for name, header in headers.items():
        if "about" in header:
            structure = packed_of(items[name], "load_state").structure
            warn_of_differences(parts[name].label, header["about"], structure)
    return restored, extras
