"""A `pickle` module for `torch.load` that rebuilds tensors, and imports and calls nothing else."""

import collections
import pickle
import sys
import types
from typing import Any, BinaryIO, NamedTuple

_CALLED = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_tensor_v3"),
    ("torch._utils", "_rebuild_sparse_tensor"),
}
_WRAPPERS = {
    ("torch.nn.parameter", "Parameter"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_parameter_with_state"),
    ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"),
}
_CLASS_MAKERS = "getattr", "_create_type", "_load_type", "_make_skeleton_class"
"""How pickle reaches a nested class, and how dill and cloudpickle rebuild one."""
_UNREADABLE = {
    "_rebuild_meta_tensor_no_storage": "a meta tensor, which has no values",
    "_rebuild_qtensor": "quantised",
    "_rebuild_wrapper_subclass": "a tensor subclass, such as a DTensor",
    "_rebuild_nested_tensor": "a nested tensor",
    "_rebuild_device_tensor_from_numpy": "a tensor that was saved from a TPU as a NumPy array",
}


class Unreadable(NamedTuple):
    """Stands for a tensor that has no plain values."""

    kind: str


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
        torch, place = sys.modules["torch"], (module, name)
        if place == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # A pickle can set attributes on what it is given, so each of these is made for it alone.
        if place == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)
        if place in _WRAPPERS:
            return lambda data, *rest: data
        if module == "torch._tensor" and name.startswith("_rebuild_from_type"):
            return lambda rebuild, kind, args, state: rebuild(*args)
        if module == "torch._utils" and name in _UNREADABLE:
            return lambda *args: Unreadable(_UNREADABLE[name])
        if place in _CALLED:
            function = getattr(sys.modules[module], name)
            return lambda *args: function(*args)
        return (lambda *args: _stand_in()) if name in _CLASS_MAKERS else _stand_in()


def load(file: BinaryIO, **options: Any) -> Any:
    return Unpickler(file, **options).load()
