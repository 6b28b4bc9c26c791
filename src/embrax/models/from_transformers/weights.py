"""A folder's weights under the names and in the layouts that transformers' module has.

transformers renames keys as it loads them, and joins or splits some tensors, such as those of
experts. Its own rules do so here, one tensor at a time.
"""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

import embrax as ex
from embrax.interop.convert.schema import numpy_dtype
from embrax.records.formats.mapping import MappingSource
from embrax.records.source import HostArray, Source


def as_torch(array: Any) -> Any:
    """Without a copy. NumPy has no bfloat16 of its own, so the bits cross as integers."""
    bits = np.asarray(array).view(f"i{array.dtype.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


class Names:
    """transformers' rules for the keys of one module."""

    def __init__(self, module: Any) -> None:
        rules, self._module = get_model_conversion_mapping(module), module
        self._renamings = [x for x in rules if isinstance(x, WeightRenaming)]
        self._converters = [x for x in rules if isinstance(x, WeightConverter)]
        self.expected = module.state_dict()

    def of(self, key: str) -> tuple[str, str | None]:
        """The module's name for a file's key, and the pattern of the converter that it needs."""
        place = self._module.base_model_prefix, self.expected
        name, pattern = rename_source_key(key, self._renamings, self._converters, *place)
        return (
            (key, None) if name not in self.expected and key in self.expected else (name, pattern)
        )

    def converted(self, name: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """What becomes of the tensors, by their keys, that all have this `name`."""
        patterns = {key: self.of(key)[1] for key in tensors}
        wanted = next(iter(patterns.values()))
        converter = copy.deepcopy([x for x in self._converters if wanted in x.source_patterns][-1])
        for key, tensor in tensors.items():
            converter.add_tensor(name, key, patterns[key], tensor)
        found = converter.convert(name, model=self._module, config=self._module.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in found.items()}

    def saving(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """How to save the module for transformers, if a file had its tensors under `keys`."""
        prefix = f"{self._module.base_model_prefix}."
        # A file for another head has its keys with or without this prefix.
        is_same_head = all(prefix + k != x and prefix + x != k for k, x in keys.items())
        kept = {k: x for k, x in keys.items() if k != x and is_same_head}
        tied = sorted(self._module.all_tied_weights_keys)
        misread = (x for x in self.expected if self.of(kept.get(x, x)) != (x, None))
        refusal = next((f"transformers would rearrange {x} as it loads it." for x in misread), "")
        return {"keys": kept, "tied": tied, "refusal": refusal}


class Weights(Source):
    """`keys` has the file's key for each tensor that is only renamed."""

    def __init__(self, file: Source, names: Names) -> None:
        self.label, self.unreadable, self._file, self._names = file.label, {}, file, names
        self.keys: dict[str, str] = {}
        groups: dict[str, list[str]] = {}
        for key in sorted(file.shapes, key=dot_natural_key):
            name, pattern = names.of(key)
            if pattern is None or name not in names.expected:
                self.keys[name] = key
            else:
                groups.setdefault(name, []).append(key)
        self.shapes = {name: file.shapes[key] for name, key in self.keys.items()}
        self.dtypes = {name: file.dtypes[key] for name, key in self.keys.items()}
        self.unreadable = {
            k: file.unreadable[x] for k, x in self.keys.items() if x in file.unreadable
        }
        self._groups: dict[str, tuple[str, list[str]]] = {}
        self._ready: dict[str, Any] = {}
        for group in groups.items():
            for name, like in self._converted(*group, self._described).items():
                self.shapes[name], self.dtypes[name] = tuple(like.shape), numpy_dtype(like.dtype)
                self._groups[name] = group
        self.is_thread_safe = file.is_thread_safe and not groups

    def _described(self, key: str) -> Any:
        dtype = getattr(torch, self._file.dtypes[key].name)
        return torch.empty(self._file.shapes[key], dtype=dtype, device="meta")

    def _converted(self, name: str, keys: list[str], read: Any) -> dict[str, Any]:
        try:
            return self._names.converted(name, {key: read(key) for key in keys})
        except (RuntimeError, ValueError) as error:
            raise ex.RecordError(
                f"{self.label} does not fit the model: {name} cannot be made of {keys[0]} and "
                f"{len(keys) - 1} more tensors ({error})."
            ) from error

    def read(self, name: str) -> HostArray:
        return self._file.read(self.keys[name]) if name not in self._groups else super().read(name)

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        if name not in self._groups:
            return self._file.blocks(self.keys[name])
        if name not in self._ready:
            self._ready = self._converted(
                *self._groups[name], lambda x: as_torch(self._file.read(x))
            )
        return MappingSource({"": self._ready.pop(name)}, self.label).blocks("")

    def differ(self, first: str, second: str) -> bool:
        """Whether the file has both, with other values."""
        if not {first, second} <= self.shapes.keys():
            return False
        return not np.array_equal(self.read(first), self.read(second), equal_nan=True)


def unused_keys(module: Any, weights: Weights, lists: Collection[str]) -> list[str]:
    """The file's tensors that the model does without, such as those of another head.

    A weight of a layer that the model has, or of a block beyond its last, is a sign of the wrong
    config, and is not among them.
    """
    declared = "|".join(
        ["$^", *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())]
    )
    parts, expected = dict(module.named_modules(remove_duplicate=False)), module.state_dict()

    def is_misfit(name: str) -> bool:
        owner = parts.get(name.rpartition(".")[0])
        is_layer = type(owner).__module__.startswith("torch.nn") and name.endswith(
            ("weight", "bias")
        )
        blocks = (re.match(rf"{re.escape(path)}\.\d+", name) for path in lists)
        return is_layer or any(x and x[0] not in parts for x in blocks)

    extra = (name for name in weights.shapes if name not in expected)
    return [name for name in extra if re.search(declared, name) or not is_misfit(name)]
