"""The settings of the module that an array was last read from, for as long as the array lives.

`ex.trainable(model)` must be a plain dict, yet a file of adapters should know their scale.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import jax

from embrax.core.node import Leaf, saved_settings
from embrax.core.tracing import is_traced

_settings: dict[int, dict[str, Any]] = {}


def note_origins(found: Iterable[Leaf]) -> None:
    for leaf in found:
        array, settings = leaf.value, saved_settings(leaf.owner)
        if settings and isinstance(array, jax.Array) and not is_traced(array):
            if id(array) not in _settings:
                weakref.finalize(array, _settings.pop, id(array))
            _settings[id(array)] = settings


def settings_of(array: Any) -> dict[str, Any] | None:
    return _settings.get(id(array))
