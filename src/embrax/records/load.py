"""Filling a model from a record or a file."""

from collections.abc import Mapping
from typing import Any

import jax

from embrax.core.arrays import is_key
from embrax.core.checks import require_module
from embrax.core.errors import ConfigError, warn
from embrax.core.module.bundle import bundled, holds_modules, unbundled
from embrax.core.node import Leaf, N, leaves, rebuild, set_leaves
from embrax.records.atomic import PathLike, as_path
from embrax.records.formats.mapping import MappingSource
from embrax.records.formats.opening import open_weights
from embrax.records.matching.fill import fill
from embrax.records.matching.keys import Patterns, Rules, as_prefix
from embrax.records.matching.plan import Options, make_plan
from embrax.records.source import Source


def load(
    model: N,
    path: PathLike,
    *,
    strict: bool = True,
    prefix: str | None = None,
    rename: Rules = None,
    ignore: Patterns = None,
    transpose: Patterns = None,
    check_types: bool = True,
    progress: bool = False,
) -> N:
    """A copy of `model` with the weights at `path`. The options are those of `load_record`.

    `path` is a safetensors, `.npz` or PyTorch file, a model folder, an index of shards, or a
    training checkpoint. The content decides, not the suffix, and no file runs code.
    `progress` shows a bar.
    """
    whole = bundled(model, "ex.load") if holds_modules(model) else model
    require_module("ex.load", whole)
    if isinstance(path, Mapping):
        raise ConfigError("ex.load takes a path. For a mapping of arrays, use ex.load_record.")
    with open_weights(as_path(path), as_prefix(prefix)) as source:
        options = Options(strict, prefix, rename, ignore, transpose, check_types)
        return unbundled(load_source(whole, source, options, progress))  # type: ignore[no-any-return]


def load_record(
    model: N,
    record: Mapping[str, Any],
    *,
    strict: bool = True,
    prefix: str | None = None,
    rename: Rules = None,
    ignore: Patterns = None,
    transpose: Patterns = None,
    check_types: bool = True,
) -> N:
    """A copy of `model` with the arrays of a `Record`, a PyTorch `state_dict()` or any mapping.

    The model keeps its dtypes, devices, settings, frozen flags and ties. No initialiser runs.

    Args:
        strict: If false, missing and unexpected keys give a warning instead of an error, and
            what is not loaded stays as it was.
        prefix: Stripped from the keys that start with it.
        rename: Then each `regex: replacement` rule is applied to every key, in order.
        ignore: Then these patterns are left out of both the record and the model.
        transpose: Then the matrices that match these patterns are transposed.
        check_types: Whether submodules must have the classes that the record was made from.

    >>> from embrax import nn
    >>> load_record(nn.Linear(2, 1, bias=False), {"weight": [[1.0, 2.0]]}).weight
    Array([[1., 2.]], dtype=float32)
    """
    require_module("ex.load_record", model)
    if not isinstance(record, Mapping):
        raise ConfigError(
            f"ex.load_record takes a mapping of path to array, but got {type(record).__name__}. "
            "Use ex.to_record(model) or a state_dict(), or ex.load for a file."
        )
    options = Options(strict, prefix, rename, ignore, transpose, check_types)
    return load_source(model, MappingSource(record, "the record"), options)


def list_tensors(path: PathLike) -> dict[str, jax.ShapeDtypeStruct]:
    """The key, shape and dtype of each tensor that `load` would find at `path`."""
    with open_weights(as_path(path)) as source:
        return {
            key: jax.ShapeDtypeStruct(x, source.dtypes[key]) for key, x in source.shapes.items()
        }


def load_source(model: N, source: Source, options: Options, progress: bool = False) -> N:
    keys = {leaf.path: leaf.value for leaf in leaves(model) if is_key(leaf.value)}
    model = set_leaves(model, jax.tree.map(jax.random.key_data, keys))  # As a record holds them.
    plan = make_plan(model, source, options)
    loaded = fill(plan, source, progress)
    for warning in plan.warnings:
        warn(warning)

    def typed(leaf: Leaf) -> Any:
        if leaf.path not in keys:
            return leaf.value
        return jax.random.wrap_key_data(leaf.value, impl=jax.random.key_impl(keys[leaf.path]))

    return rebuild(loaded, typed)
