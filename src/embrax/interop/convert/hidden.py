"""Finding the state that a module keeps outside its buffers, which a graph would freeze."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from embrax.core.errors import ConfigError
from embrax.interop.convert.check import first_difference
from embrax.interop.convert.export import duplicate
from embrax.interop.convert.reference import arrays_of, call, watch

_MUCH_LATER, _TOLERANCE = 10**6, 1e-5


def require_no_hidden_state(module: Any, arguments: Any, tensors: Sequence[Any]) -> None:
    def output_of(module: Any) -> Any:
        return arrays_of(call(module, arguments, tensors))

    used, drawing = duplicate(module, True), []
    kinds = random.Random, np.random.Generator, np.random.RandomState
    own = [x for part in used.modules() for x in vars(part).values() if isinstance(x, kinds)]

    def generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), own))

    states = [generators()]

    def note(place: str, _: Any) -> None:
        states.append(generators())
        drawing.extend([place] * (states[-1] != states[-2]))

    with watch(used, note):
        output_of(used)
    if drawing:
        raise ConfigError(
            f"{drawing[0]} draws random numbers from NumPy or Python, which a graph would freeze. "
            "Draw them with torch, or turn that part off."
        )

    before = _numbers(module)
    for (path, name), value in _numbers(used).items():
        if before.get((path, name), value) != value:
            now, later = duplicate(used, True), duplicate(used, True)
            setattr(later.get_submodule(path), name, value + _MUCH_LATER)
            if first_difference(output_of(later), output_of(now), _TOLERANCE):
                raise ConfigError(
                    f"Each call changes {f'{path}.{name}'.lstrip('.')}, a Python number on which "
                    "the output depends, and a graph would freeze it. Make it a buffer."
                )

    # On other values, a second call must give what a new module with the same buffers gives.
    tensors = [0.9 * x if x.is_floating_point() else x for x in tensors]
    new = duplicate(module, True)
    saved = used.state_dict()
    for path, buffer in new.named_buffers():
        if path in saved and saved[path].shape == buffer.shape:
            buffer.copy_(saved[path])
    pair = duplicate(used, True), duplicate(new, True)
    if first_difference(output_of(used), output_of(new), _TOLERANCE):
        ours, theirs = (_inner_values(x, arguments, tensors) for x in pair)
        steps = zip(ours, theirs, strict=False)
        place = next((x for (x, a), (_, b) in steps if first_difference(a, b, _TOLERANCE)), "It")
        raise ConfigError(
            f"{place} keeps state between calls outside its saved buffers, such as a tensor or a "
            "flag in an attribute, or it changes a parameter. A graph would freeze that. "
            "Make it a buffer, or pass it in and out."
        )


def _numbers(module: Any) -> dict[tuple[str, str], Any]:
    held = ((path, vars(part)) for path, part in module.named_modules())
    return {(path, k): x for path, own in held for k, x in own.items() if type(x) in (int, float)}


def _inner_values(module: Any, arguments: Any, tensors: Sequence[Any]) -> list[tuple[str, Any]]:
    found = []

    def note(place: str, values: Any) -> None:
        arrays = arrays_of(values).items()
        found.append((place, {name: x.copy() for name, x in arrays if isinstance(x, np.ndarray)}))

    with watch(module, note):
        call(module, arguments, tensors)
    return found
