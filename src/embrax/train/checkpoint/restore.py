"""From a stored checkpoint back to states, once it is known to fit them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from embrax.core.arrays import is_half, is_key
from embrax.core.errors import RecordError
from embrax.core.node import Node, leaves, set_leaves
from embrax.records.formats.safetensors import MODEL_PREFIX
from embrax.records.matching.plan import class_faults, setting_faults
from embrax.records.record import class_names, layer_settings
from embrax.records.source import Source
from embrax.train.arrays import Arrays, pack
from embrax.train.checkpoint import tensors
from embrax.train.checkpoint.tensors import EXTRA, MASTER, OPTIMIZER, REPLICAS, SCALING, FitNotes
from embrax.train.checkpoint.upgrade import header_of
from embrax.train.optimizers import outline_of
from embrax.train.packing import Tensor
from embrax.train.state import TrainState
from embrax.train.states import items_of, map_named
from embrax.train.structure import Owner

Read = Callable[[str], Any]
_MOST_LISTED = 10


@dataclasses.dataclass
class _Part:
    """What a checkpoint holds of one state, model or array, which has that `name` in the run."""

    source: Source
    name: str
    header: dict[str, Any]

    def under(self, prefix: str) -> dict[str, Any]:
        start, source = tensors.prefix_of(self.name) + prefix, self.source
        names = (x for x in source.shapes if x.startswith(start))
        return {
            x.removeprefix(start): jax.ShapeDtypeStruct(source.shapes[x], source.dtypes[x])
            for x in names
        }

    def of_another(self, what: str, *details: str) -> RecordError:
        more = [f"and {len(details) - _MOST_LISTED} more"] * (len(details) > _MOST_LISTED)
        lines = "".join(f"\n  {line}" for line in (*details[:_MOST_LISTED], *more))
        return RecordError(
            f"{self.source.label}{self.name and f' (at {self.name!r})'} is a checkpoint of another "
            f"{what}:{lines}\nBuild the state as it was built then. To start afresh use another "
            "folder, and to take just the weights, ex.load."
        )

    def require_fit(self, what: str, prefix: str, wanted: Mapping[str, Any]) -> None:
        """Half precision fits float32: a run may go on with master weights or wider adapters."""
        held = {prefix + key: x for key, x in self.under(prefix).items()}
        here = {key: x for key, x in wanted.items() if key.startswith(prefix)}

        def fits(old: Any, new: Any) -> bool:
            if old is None or new is None or old.shape != new.shape:
                return False
            return bool(old.dtype == new.dtype or (is_half(old) and new.dtype == np.float32))

        def text(tensor: Any) -> str:
            return "absent" if tensor is None else f"{tensor.dtype} {tensor.shape}"

        if wrong := [key for key in here | held if not fits(held.get(key), here.get(key))]:
            lines = (
                f"{k} is {text(here.get(k))} here, {text(held.get(k))} in the file" for k in wrong
            )
            raise self.of_another(what, *lines)

    def require_layers(self, model: Node) -> None:
        start = tensors.prefix_of(self.name) + MODEL_PREFIX
        names = {start + key: key for key in self.under(MODEL_PREFIX)}
        changed = setting_faults(self.source, names, layer_settings(model))
        if changed := changed + class_faults(class_names(model), dict(self.source.classes)):
            raise self.of_another("model", *changed)

    def wanted_by(self, like: Any) -> dict[str, Tensor]:
        """The tensors of `like`, which tell where to read those of the checkpoint to."""
        if not isinstance(like, TrainState):
            wanted = tensors.plain_tensors(self.name, like)
            if isinstance(like, Node | jax.Array | np.ndarray):  # A step makes a number an array.
                self.require_fit("model", "", wanted)
            if isinstance(like, Node):
                self.require_layers(like)
            return wanted
        structure, header = like.structure, self.header
        wanted = tensors.model_tensors(like, "frozen" not in header)
        self.require_fit("model", MODEL_PREFIX, wanted)
        self.require_layers(structure.outline)
        if header["optimizer"] != (outline := outline_of(structure.numbered_moments)):
            raise self.of_another(
                "optimiser", f"it keeps {header['optimizer']}, and this one {outline}"
            )
        if header["key"] != str(like.rng.dtype):
            raise self.of_another("generator", f"its rng is {header['key']}, not {like.rng.dtype}")
        if self.under(MASTER) and not structure.master_weights:
            raise self.of_another("precision", "it has master weights, and this state has none")
        replicas = self.under(REPLICAS)
        if replicas and replicas.keys() != {*structure.weights, *structure.buffers}:
            raise self.of_another("model", "other parameters were frozen or tied")
        lead = next((x.shape[:1] for x in replicas.values()), ())
        moments = tensors.moment_tensors(like.with_variables().arrays(as_tensors=True).opt_state)
        shapes = {k: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype) for k, x in moments.items()}
        self.require_fit("optimiser", OPTIMIZER, shapes)
        if "frozen" in header:
            saved, own = header["frozen"], tensors.frozen_fingerprints(like)
            if changed := [path for path in own | saved if own.get(path) != saved.get(path)]:
                what = "base model. It has save_frozen=False, and these frozen weights differ"
                raise self.of_another(what, *changed)
        return wanted if lead else wanted | moments

    def filled(self, like: Any, read: Read) -> Any:
        if isinstance(like, TrainState):
            return self._state(like.with_variables(), read)
        if isinstance(like, Node):
            held = self.under(MODEL_PREFIX)
            saved = (x for x in leaves(like) if x.path in held)
            return set_leaves(
                like, {x.path: _like(read(MODEL_PREFIX + x.path), x.value) for x in saved}
            )
        value = read("value")
        if isinstance(like, jax.Array):
            return _like(value, like)
        return (
            value
            if isinstance(like, np.ndarray)
            else value[()]
            if isinstance(like, np.generic)
            else value.item()
        )

    def _state(self, like: TrainState, read: Read) -> TrainState:
        strategy, held = self.header["strategy"], self.under("")
        structure = like.structure.but(
            owner=strategy and Owner(strategy["name"], strategy["keeps_replicas"]),
            shows_average=self.header.get("shows_average", False),
        )
        shapes = jax.eval_shape(TrainState.arrays, like)

        def of_model(path: str, template: Any) -> Any:
            names = (prefix + path for prefix in (REPLICAS, MASTER, MODEL_PREFIX))
            return _like(read(next(filter(held.__contains__, names))), template)

        own = tensors.from_json(strategy["arrays"]) if strategy else {}
        by_path = (
            x[""]
            for x in jax.tree.leaves(own, lambda x: type(x) is dict and "" in x)
            if type(x) is dict
        )
        if any(x.keys() != shapes.weights.keys() for x in by_path):
            raise self.of_another("model", "other parameters were frozen or tied")
        moments = [_like(read(k), x) for k, x in tensors.moment_tensors(shapes.opt_state).items()]
        fixed = zip(structure.fixed, like.packed.fixed, strict=True)
        arrays = Arrays(
            {path: of_model(path, x) for path, x in shapes.weights.items()},
            jax.tree.unflatten(jax.tree.structure(shapes.opt_state), moments),
            {path: of_model(path, x) for path, x in shapes.buffers.items()},
            jax.tree.map(read, own),
            np.int32(self.header["step"]),
            {name: read(SCALING + name) for name in self.under(SCALING)},
            {path: of_model(path, x) if MODEL_PREFIX + path in held else x for path, x in fixed},
            _like(read("rng"), shapes.key),
        )
        return TrainState(structure, pack(structure, arrays))


def _like(value: Any, template: Any) -> Any:
    if is_key(template):
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(template))
    value = value if value.dtype == template.dtype else value.astype(template.dtype)
    return value if isinstance(value, jax.Array) else jax.device_put(value)


def restore(source: Source, states: Any) -> tuple[Any, Any, FitNotes]:
    """The stored states, shaped and placed as `states` are, the loader's state, and fit's notes."""
    if (run := header_of(source)) is None:
        raise RecordError(
            f"{source.label} holds weights alone, not a training run. Read it with ex.load."
        )
    items, whole = items_of(states), _Part(source, "", run)
    parts = {name: _Part(source, name, x) for name, x in run.get("states", {"": run}).items()}
    kinds = {name: isinstance(x, TrainState) for name, x in items.items()}
    if kinds != {name: bool(x.header) for name, x in parts.items()}:
        theirs, ours = (", ".join(names) or "one state" for names in (parts, items))
        raise whole.of_another("set of states", f"it has {theirs}, but this run has {ours}")
    wanted = {name: parts[name].wanted_by(item) for name, item in items.items()}
    read = source.reader(
        {
            tensors.prefix_of(name) + k: x.sharding
            for name in wanted
            for k, x in wanted[name].items()
        }
    )

    def fill(name: str, item: Any) -> Any:
        return parts[name].filled(item, lambda key: read(tensors.prefix_of(name) + key))

    notes = FitNotes(run["extra"], {name: read(EXTRA + name) for name in whole.under(EXTRA)})
    return map_named(fill, states), run["loader"], notes
