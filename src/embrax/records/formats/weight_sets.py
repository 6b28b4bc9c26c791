"""Finding the weights among all else that a PyTorch training checkpoint holds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from embrax.core.errors import RecordError
from embrax.core.paths import join
from embrax.records.formats.mapping import is_torch_tensor
from embrax.records.formats.unpickling import Unreadable

_USUAL_KEYS = (
    *("state_dict", "model_state_dict", "model_state", "model"),
    *("module", "net", "network", "weights", "params"),
)
_DEEPEST = 16


def no_weights(path: Path) -> RecordError:
    return RecordError(
        f"{path} holds no named tensors, or only inside Python objects, which embrax never "
        "rebuilds. Save the weights with torch.save(model.state_dict(), path)."
    )


def find_weights(content: Any, path: Path, prefix: str | None) -> dict[str, Any]:
    """The state dict under a usual key, or the one beside it that `prefix` names.

    Where none has a usual key, each keeps its own as a prefix. With `prefix=None`, for a listing,
    the sets that share a name with the usual one come too, and all keep their keys.
    """
    found, name = _tensors(content, {}), ""
    beside: dict[str, Any] = {}
    if not found:
        raise no_weights(path)
    while len(inner := [key for key in _USUAL_KEYS if isinstance(found.get(key), dict)]) == 1:
        beside |= {str(key): x for key, x in found.items() if isinstance(x, dict)}
        name, found = inner[0], found[inner[0]]
        del beside[name]
    own = dict(_named(found))
    if prefix is None:
        alike = {key: x for key, x in beside.items() if _is_alike(x, tuple(map(str, found)))}
        found = {name: found} | alike if alike else found
    elif prefix and not any(key.startswith(prefix) for key in own):
        sets = beside | {name: found}
        found = {key: x for key, x in sets.items() if prefix.startswith(f"{key}.")} or found
    for key, value in _named(found):
        if isinstance(value, Unreadable):
            raise RecordError(f"{key} in {path} is {value.kind}. Use the plain weights.")
    return found


def _tensors(content: Any, seen: dict[int, Any], depth: int = 0) -> dict[str, Any]:
    """The tensors in nested dicts, without the epochs and settings beside them."""
    if not isinstance(content, Mapping) or depth == _DEEPEST:
        return {}
    if id(content) not in seen:
        seen[id(content)], found = {}, {}  # A dict that holds itself adds nothing the second time.
        for key, value in content.items():
            if is_torch_tensor(value) or isinstance(value, Unreadable):
                found[key] = value
            elif inner := _tensors(value, seen, depth + 1):
                found[key] = inner
        seen[id(content)] = found
    return dict(seen[id(content)])


def _named(nested: dict[str, Any], base: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        name = join(base, key)
        yield from _named(value, name) if isinstance(value, dict) else [(name, value)]


def _is_alike(other: dict[str, Any], keys: tuple[str, ...]) -> bool:
    tensors = dict(_named(other))
    return any(x.endswith(keys) for x in tensors) and all(map(is_torch_tensor, tensors.values()))
