"""Records: a model's parameters and buffers under PyTorch's keys."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from embrax.core.arrays import counter_overflow, is_key
from embrax.core.edit.query import require_initialized
from embrax.core.module.infer import plain_class
from embrax.core.module.read import read_leaf
from embrax.core.node import TIED, Leaf, Node, leaves, members, modules, saved_settings, ties
from embrax.core.paths import join
from embrax.core.processes import to_host
from embrax.core.tracing import is_traced


class Record(Mapping[str, Any]):
    """A read-only mapping of path to array. `classes` names the module class at each path.

    `settings` holds, for some arrays, the settings that give them their meaning, such as an
    adapter's `alpha`.
    """

    settings: Mapping[str, Mapping[str, Any]] = {}  # For the pickles that lack it.

    def __init__(
        self,
        arrays: Mapping[str, Any],
        classes: Mapping[str, str] | None = None,
        settings: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._arrays = dict(arrays)
        self.classes: Mapping[str, str] = dict(classes or {})
        self.settings = {path: x for path, x in (settings or {}).items() if path in arrays}

    def __getitem__(self, path: str) -> Any:
        return self._arrays[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{path}: {np.shape(array)}" for path, array in self.items())
        return f"Record({shapes})"


def _flatten(record: Record) -> tuple[list[tuple[Any, Any]], Any]:
    children = [(jax.tree_util.DictKey(path), array) for path, array in record.items()]
    settings = tuple((path, tuple(x.items())) for path, x in record.settings.items())
    return children, (tuple(record), tuple(record.classes.items()), settings)


def _unflatten(names: Any, arrays: Any) -> Record:
    paths, classes, settings = names
    settings = {path: dict(x) for path, x in settings}
    return Record(dict(zip(paths, arrays, strict=True)), dict(classes), settings)


jax.tree_util.register_pytree_with_keys(Record, _flatten, _unflatten)


def saved_leaves(model: Node) -> dict[str, Leaf]:
    """The leaf behind each key, in the order of PyTorch's `state_dict`. Tied keys share one."""
    held, links = {leaf.path: leaf for leaf in leaves(model)}, ties(model)
    found = {}
    for base, node in modules(model):
        own = [(join(base, name), value, role.kind) for name, value, role in members(node)]
        for wanted in ("param", "buffer"):
            for path, value, kind in own:
                if kind == wanted and (path in held or value is TIED):
                    found[path] = held[links.get(path, path)]
    return found


def ancestors(path: str) -> Iterator[str]:
    """The paths above `path`, nearest first, without the root."""
    while path := path.rpartition(".")[0]:
        yield path


def class_names(model: Node) -> dict[str, str]:
    """The class of each module that has a parameter or buffer somewhere inside it."""
    owners = {"", *(above for path in saved_leaves(model) for above in ancestors(path))}
    return {path: plain_class(node).__name__ for path, node in modules(model) if path in owners}


def layer_settings(model: Node) -> dict[str, dict[str, Any]]:
    """By key, the settings of its layer without which an array would mean something else."""
    found = {key: saved_settings(leaf.owner) for key, leaf in saved_leaves(model).items()}
    return {key: settings for key, settings in found.items() if settings}


def to_record(model: Node) -> Record:
    """The model's parameters and buffers. A tied parameter appears under each of its paths.

    >>> from embrax import nn
    >>> to_record(nn.Linear(3, 2).init(jax.random.key(0)))
    Record(weight: (2, 3), bias: (2,))
    """
    require_initialized("ex.to_record", model)
    arrays = {}
    for path, leaf in saved_leaves(model).items():
        value = read_leaf(leaf)
        if leaf.saved_as is not None and not is_traced(value):
            if np.isnan(value := to_host(value)).any():
                raise counter_overflow(path)
            value = value.astype(leaf.saved_as)
        arrays[path] = jax.random.key_data(value) if is_key(value) else value
    return Record(arrays, class_names(model), layer_settings(model))
