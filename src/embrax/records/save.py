"""Writing a model or a record to a file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from embrax.core.arrays import as_dtype
from embrax.core.errors import ConfigError
from embrax.core.module.bundle import bundled, holds_modules
from embrax.core.node import Node
from embrax.records.atomic import PathLike, as_path
from embrax.records.formats.mapping import MappingSource
from embrax.records.formats.safetensors import CLASSES_KEY, SETTINGS_KEY, write_together
from embrax.records.matching.casting import cast_checked
from embrax.records.matching.keys import (
    Patterns,
    Rules,
    apply_rules,
    as_prefix,
    collisions,
    move_classes,
    select_matrices,
)
from embrax.records.record import to_record
from embrax.records.source import HostArray

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def save(
    model: Node | Mapping[str, Any],
    path: PathLike,
    dtype: DTypeLike | None = None,
    *,
    prefix: str | None = None,
    rename: Rules = None,
    transpose: Patterns = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes a model, a pytree with some, or a mapping of path to array, as one safetensors file.

    An older file at `path` stays whole until the new one is. With several processes every one
    calls `save`, and the first one writes.

    Args:
        dtype: Stores floating tensors in this dtype. A value that would overflow is an error.
        transpose: For export, the matrices that match these patterns are transposed.
        rename: Then each `regex: replacement` rule is applied to every path, in order.
        prefix: Then this is put before every key.
        metadata: Strings of your own for the file's header.
    """
    if not isinstance(model, Node) and holds_modules(model):
        model = bundled(model, "ex.save")
    if not isinstance(model, Node | Mapping):
        raise ConfigError(
            "ex.save takes an ex.Module or a mapping of path to array, and then a path, but got "
            f"{type(model).__name__} first. For a TrainState, use ex.save_state."
        )
    if own := [key for key in metadata or () if str(key).startswith("embrax.")]:
        raise ConfigError(f"Metadata keys that start with 'embrax.' are taken, but got {own}.")
    write_record(model, as_path(path), metadata or {}, dtype, prefix, rename, transpose)


def as_stored_dtype(dtype: DTypeLike | None) -> Any:
    floats = None if dtype is None else as_dtype(dtype)
    if floats is not None and floats.name not in _FLOATS:
        raise ConfigError(f"dtype must be one of {', '.join(_FLOATS)}, but got {floats}.")
    return floats


def write_record(
    model: Node | Mapping[str, Any],
    file: Path,
    metadata: Mapping[str, str],
    dtype: DTypeLike | None = None,
    prefix: str | None = None,
    rename: Rules = None,
    transpose: Patterns = None,
) -> None:
    """`save`, where the metadata may have keys of embrax's own."""
    floats = as_stored_dtype(dtype)
    source = MappingSource(to_record(model) if isinstance(model, Node) else model, "the record")
    flipped = select_matrices(source.shapes, transpose)
    keys = _export_keys(source, prefix, rename)
    paths = {key: name for name, key in keys.items()}

    tensors, stored = {}, {}
    for name, key in keys.items():
        if source.traced(name) is not None:
            raise ConfigError(f"{name} is being traced. Call ex.save outside jit, grad and vmap.")
        value, shape, held = source.arrays[name], source.shapes[name], source.dtypes[name]
        tensors[key] = value if isinstance(value, jax.Array) else source.host(name)
        narrowed = floats if floats is not None and jnp.issubdtype(held, jnp.floating) else held
        stored[key] = jax.ShapeDtypeStruct(shape[::-1] if name in flipped else shape, narrowed)

    def convert(key: str, array: HostArray) -> HostArray:
        fix = "Nothing was saved. Choose bfloat16 or a wider dtype."
        array = cast_checked(array, stored[key].dtype, paths[key], fix)
        return array.T if paths[key] in flipped else array

    classes = move_classes(source.classes, keys)
    if "" in source.classes:
        classes = {as_prefix(prefix).removesuffix("."): source.classes[""], **classes}
    # transformers reads only files whose "format" it knows, and the layouts are PyTorch's.
    header = {"format": "pt", **metadata, CLASSES_KEY: json.dumps(classes)}
    if source.settings:
        header[SETTINGS_KEY] = json.dumps({keys[name]: x for name, x in source.settings.items()})
    write_together(file, tensors, header, stored, convert)


def _export_keys(source: MappingSource, prefix: str | None, rename: Rules) -> dict[str, str]:
    keys, idle = apply_rules({name: name for name in source.shapes}, rename)
    if idle:
        raise ConfigError(
            f"The rename rule {idle[0]!r} matches no path. When saving, rules turn the model's "
            f"paths, such as {next(iter(keys), '')!r}, into the file's keys."
        )
    for key, names in collisions(keys).items():
        raise ConfigError(f"rename gives {' and '.join(names)} the same key, {key}. Narrow it.")
    return {name: as_prefix(prefix) + key for name, key in keys.items()}
