"""Putting the adapters of a peft folder on a model."""

import collections
import json
import math
import os
import re
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import embrax as ex
from embrax import nn
from embrax.core.arrays import available_dtype
from embrax.core.checks import require_module
from embrax.core.edit.edit import set_frozen
from embrax.core.node import Leaf, leaves, set_leaves
from embrax.models.hub.adapters import names
from embrax.models.hub.adapters.base_check import check_fingerprint, check_name
from embrax.models.hub.adapters.config import AdapterConfig
from embrax.models.hub.adapters.names import Tensor
from embrax.models.hub.adapters.save import contents
from embrax.models.hub.companions import with_companions_of_adapter
from embrax.models.hub.config import HubConfig
from embrax.models.hub.remote import NotFoundError
from embrax.models.hub.source import Pretrained
from embrax.nn.functional.quantized import Packed, expand
from embrax.nn.lora import with_adapters, with_new_layers
from embrax.records.formats.opening import open_weights
from embrax.records.formats.safetensors import SETTINGS_KEY
from embrax.records.matching.casting import cast_checked
from embrax.records.matching.fill import place
from embrax.records.source import HostArray

M = TypeVar("M", bound=ex.Module)


class _Adapter(NamedTuple):
    name: str
    lora_A: HostArray
    lora_B: HostArray


class _Extra(NamedTuple):
    """A tensor that replaces one of the base model's."""

    name: str
    key: str
    value: HostArray


class _Folder:
    """A peft folder's tensors, by the paths of a model that they are checked to fit."""

    def __init__(self, source: Pretrained, base: ex.Module, tensors: dict[str, Tensor]) -> None:
        self.source, self.config = source, AdapterConfig(source)
        self.file = source.find(names.WEIGHTS) or source.find("adapter_model.bin")
        if self.file is None:
            raise NotFoundError(f"{source.name} has no {names.WEIGHTS}.")
        with open_weights(self.file, "") as stored:
            # With bias="all", peft repeats some biases under its wrappers' names.
            keys = (x for x in stored.shapes if not re.search("modules_to_save|original_module", x))
            arrays = {key.removeprefix(names.PREFIX): stored.read(key) for key in keys}
            self.metadata, self.settings = stored.metadata, stored.settings
        self.own = json.loads(self.metadata.get(names.METADATA_KEY, "{}"))
        self.paths = names.Paths(base, tensors)
        self.adapters: dict[str, _Adapter] = {}
        self.extras: dict[str, _Extra] = {}
        self._base, self._tensors, self._layers = base, tensors, ex.modules(base)
        self._vocabulary = names.vocabulary_of(tensors)
        for key in [x for x in arrays if x.endswith(".codes")]:
            self._expand(key.removesuffix("codes"), arrays)
        for key in (x for x in arrays if ".lora_" not in x):
            self._add_extra(key, arrays[key])
        for key in (x for x in arrays if ".lora_" in x):
            self._add_adapter(key, arrays)
        if not self.adapters:
            raise ex.RecordError(f"{self.file} holds no LoRA matrices.")
        self.layer_settings = {path: self._settings(x) for path, x in self.adapters.items()}
        for path, layer in self._layers.items():
            name = names.torch_name(base, path)
            is_bare = (
                isinstance(layer, nn.Linear | nn.QuantizedLinear) and path not in self.adapters
            )
            is_in_block = bool(re.search(r"\.\d+\.", path))  # As a deeper model would have.
            if is_bare and is_in_block and not self.own and self.config.surely_adapts(name):
                raise self._misfit(
                    f"its target_modules take in {path}, for which it has no weights"
                )

    def _misfit(self, detail: str) -> ex.RecordError:
        base = self.source.config.get("base_model_name_or_path") or "that it was trained on"
        return ex.RecordError(
            f"{self.source.name} is an adapter for another base model: {detail}. Load the base "
            f"{base}, with the same head."
        )

    def _find(self, name: str, among: Any) -> str:
        if (path := self.paths.get(name)) is None or path not in among:
            raise self._misfit(f"{type(self._base).__name__} has no {name}")
        return path

    def _expand(self, start: str, arrays: dict[str, HostArray]) -> None:
        """0.1 saved a quantised classifier as its codes."""
        layer = self._layers.get(self.paths.get(start[:-1]) or "")
        if isinstance(layer, nn.Linear | nn.QuantizedLinear) and f"{start}scale" in arrays:
            parts: Any = (arrays.pop(start + name, None) for name in Packed._fields)
            packed = jax.tree.map(jnp.asarray, Packed(*parts))
            weight = np.asarray(expand(packed, layer.in_features))
            key = f"{start}weight"
            arrays[key] = weight.T if names.is_transposed(self._base, key) else weight

    def _add_extra(self, key: str, value: HostArray) -> None:
        name = key.replace(".base_layer.", ".")
        path = self._find(name, self._tensors)
        value = value.T if names.is_transposed(self._base, key) else value
        tensor = self._tensors[path]
        is_table = path in self._vocabulary or name in self.own.get("resized", ())
        free_axes = int(is_table and not tensor.is_resized and value.ndim > 0)
        if value.shape[free_axes:] != tensor.shape[free_axes:]:
            raise self._misfit(f"its {key} is {value.shape}, and the model's {tensor.shape}")
        self.extras[path] = _Extra(name, key, value)

    def _add_adapter(self, key: str, arrays: dict[str, HostArray]) -> None:
        name, _, side = key.removesuffix(".weight").rpartition(".lora_")
        path = self._find(name, self._layers)
        is_linear = isinstance(self._layers[path], nn.Linear | nn.QuantizedLinear)
        if side not in ("A", "B") or not is_linear or f"{path}.weight" not in self._tensors:
            raise ex.ConfigError(
                f"{self.source.name} holds {key}, but embrax has plain adapters on Linear layers "
                "only. Merge the adapter in peft, and load the result."
            )
        a, b = (arrays.get(f"{name}.lora_{x}.weight") for x in "AB")
        if a is None or b is None or a.ndim != 2 or b.shape[1:] != a.shape[:1]:
            raise ex.RecordError(
                f"{self.file} is damaged: {name} lacks a matching lora_A or lora_B."
            )
        extra = self.extras.get(f"{path}.weight")
        own = extra.value.shape if extra else self._tensors[f"{path}.weight"].shape
        if (sizes := (b.shape[0], a.shape[1])) != own:
            raise self._misfit(f"its {name} has outputs and inputs {sizes}, and the model's {own}")
        self.adapters[path] = _Adapter(name, a, b)

    def _settings(self, adapter: _Adapter) -> dict[str, Any]:
        """What the weights know of their layer, which the config must agree with."""
        name, rank = adapter.name, len(adapter.lora_A)
        readings = [self.config.rank_and_alpha(name)]
        if SETTINGS_KEY in self.metadata and not self.own:
            readings.append(self.config.rank_and_alpha(name, by_whole_name=True))  # As 0.1 wrote.
        saved = self.settings.get(f"{names.PREFIX}{name}.lora_A.weight", {})
        alpha = saved.get("alpha", readings[0][1])
        if not any(x == rank and math.isclose(y, alpha) for x, y in readings):
            raise ex.RecordError(
                f"{self.source.name} is a mix of two saves, or was edited: {names.CONFIG} gives "
                f"{name} the rank and alpha {readings[0]}, but its weights were saved with "
                f"{rank, alpha}. Restore that save's config. If you meant to rescale the adapter, "
                "load it and then call ex.replace(model, {'<layer>.alpha': value})."
            )
        dropout = self.config.dropout
        if dropout == self.own.get("lora_dropout"):  # peft has one rate, which a user may edit.
            dropout = self.own["dropout"].get(name, dropout)
        return {"rank": rank, "alpha": alpha, "dropout": dropout}

    def is_trained(self, path: str) -> bool:
        name, key, _ = self.extras[path]
        if self.own:
            return name in self.own["trained"]
        is_base = key.endswith(".base_layer.weight") or path in self._vocabulary
        is_bias = key.endswith(".bias") and self.source.config.get("bias", "none") != "none"
        return self.config.is_copied(name) or is_bias or not is_base


def load_adapter(
    model: M,
    folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    check_base: bool = True,
) -> M:
    """A copy of `model` with the adapters of a peft folder or Hub name, ready to train further.

    An adapter for other weights is an error. `check_base=False` accepts it, if its shapes fit.
    """
    require_module("load_adapter", model)
    source = Pretrained(folder, revision, names.CONFIG)
    base = nn.without_lora(model)
    tensors = names.tensors_of(base)
    saved = _Folder(source, base, tensors)
    if kept := names.adapters_of(model).keys() - saved.adapters.keys():
        raise ex.ConfigError(
            f"The model has an adapter at {min(kept)} already, and {source.name} has none for it. "
            "Start from the base model: nn.without_lora(model)."
        )
    rest = {path: x for path, x in tensors.items() if path not in saved.extras}
    if check_base and names.FINGERPRINT_KEY in saved.metadata:
        check_fingerprint(source, saved.metadata[names.FINGERPRINT_KEY], rest, saved.paths)
    elif check_base:
        check_name(source, base, {x.name for x in saved.extras.values()})

    if isinstance(config := getattr(base, "config", None), HubConfig):
        base = ex.replace(base, {"config": with_companions_of_adapter(config, source)})
    base = _with_extras(base, tensors, saved)
    tensors = names.tensors_of(base)
    trained = {tensors[path].leaf.path for path in saved.extras if saved.is_trained(path)}
    known = {tensors[path].leaf.path for path in saved.extras}
    known |= {x.path for x in leaves(base) if x.path.rpartition(".")[0] in saved.adapters}
    base, new = with_new_layers(base, known)
    base = set_frozen(base, {x.path for x in leaves(base) if x.kind != "constant"}, True)
    base = set_frozen(base, trained | new, False)

    model = with_adapters(base, saved.layer_settings)
    if notes := _notes(base, names.adapters_of(model), saved):
        model = with_adapters(base, saved.layer_settings, notes)
    return set_leaves(
        model,
        {
            x.path: _placed(getattr(saved.adapters[x.path.rpartition(".")[0]], x.name), x, saved)
            for x in leaves(model)
            if isinstance(x.owner, nn.LoRA)
        },
    )


def _placed(value: HostArray, leaf: Leaf, saved: _Folder) -> Any:
    """In the leaf's dtype, and on its devices unless another size may not divide among them."""
    what, fix = f"{leaf.path} in {saved.source.name}", "Give the model a wider dtype."
    value = cast_checked(value, available_dtype(leaf.value.dtype), what, fix)
    return place(value, leaf) if value.shape == leaf.value.shape else jnp.asarray(value)


def _with_extras(base: M, tensors: dict[str, Tensor], saved: _Folder) -> M:
    """The base with the file's tensors. A tie holds for as long as its ends stay equal."""
    if small := {tensors[x].layer_path for x in saved.extras if tensors[x].is_quantized}:
        base = ex.map_modules(base, lambda path, x: nn.dequantize(x) if path in small else x)
        tensors = names.tensors_of(base)
    groups = collections.defaultdict(list)
    for path, tensor in tensors.items():
        groups[tensor.leaf.path].append(path)

    values: dict[str, Any] = {}
    untied: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for source, paths in groups.items():
        if not (extras := {path: saved.extras[path] for path in paths if path in saved.extras}):
            continue
        # In peft, a tensor that is not a module's own copy is written through the tie.
        shared = (x.value for x in extras.values() if not saved.config.is_copied(x.name))
        default = None if saved.own else next(shared, None)
        given = {path: extras[path].value if path in extras else default for path in paths}
        leaf, first = tensors[source].leaf, given.get(source)
        if first is not None:
            values[source] = _placed(first, leaf, saved)
        for path, value in given.items():
            if path != source and value is not first and not np.array_equal(value, first):  # type: ignore[arg-type]
                own = jnp.copy(leaf.value) if value is None else _placed(value, leaf, saved)
                layer = tensors[path].layer_path
                untied[layer][path.removeprefix(f"{layer}.")] = own
    if untied:
        base = ex.map_modules(base, lambda k, x: ex.replace(x, untied[k]) if k in untied else x)
    return set_leaves(base, values)


def _notes(base: ex.Module, adapters: dict[str, nn.LoRA], saved: _Folder) -> str | None:
    """What `save_adapter` needs to write this folder again, if the model does not tell it."""
    config, tensors = saved.source.config, names.tensors_of(base)
    plain, keys = contents(base, tensors, adapters, {}, ())
    name = names.setting_of(base, "name_or_path") and config.get("base_model_name_or_path")
    if config == plain | {"base_model_name_or_path": name} and saved.extras.keys() <= keys.keys():
        return None
    # Under another head the layers have other names, so the config cannot stay word for word.
    still_holds = all(
        names.torch_name(base, path) == x.name
        and saved.config.rank_and_alpha(x.name)[0] == adapters[path].rank
        and math.isclose(saved.config.rank_and_alpha(x.name)[1], adapters[path].alpha)
        for path, x in saved.adapters.items()
    )
    stands_for = contents(base, tensors, adapters, config, saved.extras).config
    notes = {"config": config, "tensors": list(saved.extras)}
    return json.dumps(notes | {"stands_for": stands_for if still_holds else None})
