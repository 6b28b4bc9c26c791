"""Reading `pad=`, and finding the fields that it names in a sample."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from embrax.core.errors import ConfigError
from embrax.data.collate import Path, as_tree, dotted, flatten_sample, is_array, leaf_paths, pad_for


def _entries(pad: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(pad, Mapping | tuple | list):
        pad = pad._asdict() if hasattr(pad, "_asdict") else pad
        for key, value in pad.items() if isinstance(pad, Mapping) else enumerate(pad):
            yield from _entries(value, (*keys, *(key if isinstance(key, tuple) else [key])))
    elif pad is not None:
        is_scalar = isinstance(pad, np.generic) or (is_array(pad) and not len(pad.shape))
        yield ".".join(map(str, keys)), pad.item() if is_scalar else pad


def read_pad(pad: Any) -> dict[str, Any]:
    """Each field's dotted name and its value. The name of a whole sample is empty."""
    values = dict(sorted(_entries(pad, ()), key=lambda entry: entry[0]))
    is_flag = isinstance(pad, bool) and pad  # Someone who writes pad=True does not mean ones.
    if is_flag or not values or not all(isinstance(x, numbers.Real) for x in values.values()):
        raise ConfigError(
            "pad must give each ragged field the number to fill it with, as in "
            f"pad={{'ids': 0, 'labels': -100}}, or pad=0 where a sample is one array. Got {pad!r}."
        )
    return values


def _children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """The fields directly inside `node`, with their keys. A row of numbers has none."""
    is_row = isinstance(node, list) and all(isinstance(x, numbers.Number) for x in node)
    if is_row or jax.tree_util.all_leaves([node]):
        return [], None
    pairs, structure = jax.tree.flatten_with_path(node, lambda child: child is not node)
    return [(path[0], child) for path, child in pairs], structure


def _is_record(node: Any, is_sample: bool) -> bool:
    """Whether `node` holds fields, and not the steps of one sequence."""
    if type(node) not in (list, tuple):
        return bool(_children(node)[0])
    kinds = {tuple(x.shape) if is_array(x) else isinstance(x, list | tuple) for x in node}
    return is_sample and (len(kinds) > 1 or (type(node) is tuple and any(kinds)))


def find_fields(sample: Any, values: Mapping[str, Any]) -> tuple[Any, list[Path], dict[int, Any]]:
    """The structure that leads to the named fields, its leaves' paths, and the values by leaf."""
    sample, found = as_tree(sample), {}

    def outline(node: Any, path: Path, names: list[str]) -> Any:
        named = [name for name in names if name in values]
        if named and not _is_record(node, not path):
            found[path] = named[0]
            return 0
        stems = [f"{name}." if path else "" for name in names]
        children, structure = _children(node)
        if not children or not any(name.startswith(tuple(stems)) for name in values):
            return 0
        parts = []
        for position, (key, child) in enumerate(children):
            keys = [dotted((key,)), *([str(position)] if isinstance(node, tuple) else [])]
            parts.append(outline(child, (*path, key), [a + b for a in stems for b in keys]))
        return structure.unflatten(parts)

    structure = jax.tree.structure(outline(sample, (), [""]))
    for name in (name for name in values if name not in found.values()):
        raise _no_field(name, sample)
    paths = leaf_paths(structure)
    return structure, paths, {i: values[found[x]] for i, x in enumerate(paths) if x in found}


def _no_field(name: str, sample: Any) -> ConfigError:
    leaves, structure = flatten_sample(sample)
    paths = leaf_paths(structure)
    if not any(paths):
        return ConfigError(f"pad names {name!r}, but a sample is one array. Pass pad=0.")
    rows = (x for x, leaf in zip(paths, leaves, strict=True) if hasattr(leaf, "__len__"))
    problem = f"names {name!r}, which is no field" if name else "is one value, and names no field"
    fields = ", ".join(repr(dotted(path)) for path in paths[:20])
    return ConfigError(
        f"pad {problem} of the samples. They have {fields}. "
        f"Name the ragged ones, as in {pad_for(next(rows, paths[0]))}."
    )
