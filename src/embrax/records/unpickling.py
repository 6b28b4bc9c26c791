"""A `pickle` module for `torch.load` that rebuilds tensors, and imports and calls nothing else."""

import collections
import pickle
import sys
from typing import Any, BinaryIO

_REBUILDERS = (
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_sparse_tensor",
)


class Inert(dict[Any, Any]):
    """Stands for any other object. It keeps a mapping's items, since those may be tensors."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def _ignore(self, *args: Any) -> "Inert":
        return Inert()

    __setstate__ = __call__ = append = extend = add = _ignore


def _stand_in() -> type:
    return type("Inert", (Inert,), {})


class Unpickler(pickle.Unpickler):
    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps all but storages from torch's loader, which may write a file for a module."""

        def load_storage(saved: Any) -> Any:
            return value(saved) if saved[0] in ("storage", b"storage") else _stand_in()

        super().__setattr__(name, load_storage if name == "persistent_load" else value)

    def find_class(self, module: str, name: str) -> Any:
        torch = sys.modules["torch"]
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # A pickle can set attributes on what it is given, so each of these is made for it alone.
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda data, *rest: data
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, kind, args, state: rebuild(*args)
        known = {("torch._utils", x) for x in _REBUILDERS}
        if (module, name) in known | {("torch", "Size"), ("torch.serialization", "_get_layout")}:
            function = getattr(sys.modules[module], name)
            return lambda *args: function(*args)
        return _stand_in()


def load(file: BinaryIO, **options: Any) -> Any:
    return Unpickler(file, **options).load()
