"""A torch module's tree and weights, with embrax's layers wherever they do the same."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import torch

from embrax import nn
from embrax.core.arrays import COUNTER_LIMIT, as_array, as_counter, available_dtype
from embrax.core.edit.edit import replace, set_frozen
from embrax.core.errors import EmbraxError
from embrax.core.module.base import Module
from embrax.core.module.tie import retie
from embrax.core.node import rebuild, set_leaves, with_layout
from embrax.core.paths import join
from embrax.interop.convert.schema import numpy_dtype
from embrax.interop.runtime.modules import Converted, Forward, Submodule, to_numpy
from embrax.records.record import saved_leaves

_HARMLESS_METHODS = "__init__", "reset_parameters", "extra_repr", "__repr__", "__annotate_func__"
_HOLDERS = torch.nn.ModuleList, torch.nn.ModuleDict

Build = Callable[[str, list[Any]], Module]


def _array(tensor: Any, path: str) -> jax.Array:
    available_dtype(numpy_dtype(tensor.dtype))
    return as_array(to_numpy(tensor), path)


def own_tensors(module: Any) -> dict[str, Any]:
    """Its parameters and buffers under their names, saved or not, and those of no submodule."""
    options = {"recurse": False, "remove_duplicate": False}
    return dict(module.named_parameters(**options)) | dict(module.named_buffers(**options))


def _children(module: Any) -> dict[str, Any]:
    """`named_children` leaves out a module's second name."""
    return {name: x for name, x in vars(module)["_modules"].items() if x is not None}


def _has_hooks(module: Any) -> bool:
    return bool(vars(module)["_forward_hooks"] or vars(module)["_forward_pre_hooks"])


def _torch_class(module: Any) -> str | None:
    """The class of `torch.nn` whose work the module does, if it changes nothing about that."""
    for cls in type(module).__mro__:
        if getattr(torch.nn, cls.__name__, None) is cls:
            return None if "forward" in vars(module) or cls in _HOLDERS else cls.__name__
        methods = (name for name, x in vars(cls).items() if callable(x) or isinstance(x, property))
        if any(name not in _HARMLESS_METHODS for name in methods):
            return None
    return None


def _settings(module: Any, ours: Any) -> dict[str, Any]:
    """The constructor's arguments, which torch's layers keep under the same names."""
    found = {}
    for name, parameter in inspect.signature(ours).parameters.items():
        if name in ("device", "dtype", "sparse", "inplace") or not hasattr(module, name):
            continue
        value = getattr(module, name)
        if isinstance(parameter.default, bool) and not isinstance(value, bool):
            value = value is not None
        found[name] = _array(value, name) if torch.is_tensor(value) else value
    if isinstance(module, torch.nn.MultiheadAttention):
        found |= {"bias": module.in_proj_bias is not None, "add_bias_kv": module.bias_k is not None}
    return found


def _assembled(name: str, module: Any, parts: dict[str, Any]) -> Any:
    if name == "Sequential":
        is_numbered = list(parts) == list(map(str, range(len(parts))))
        return nn.Sequential(*parts.values()) if is_numbered else nn.Sequential(parts)
    if name in ("TransformerEncoderLayer", "TransformerDecoderLayer"):
        functions = {torch.nn.functional.relu: "relu", torch.nn.functional.gelu: "gelu"}
        activation = parts.get("activation") or functions[module.activation]
        sizes = module.self_attn.embed_dim, module.self_attn.num_heads
        options = {"batch_first": module.self_attn.batch_first, "norm_first": module.norm_first}
        return replace(getattr(nn, name)(*sizes, activation=activation, **options), parts)
    if name in ("TransformerEncoder", "TransformerDecoder"):
        stack = getattr(nn, name)(parts["layers.0"], len(module.layers), parts.get("norm"))
        return replace(stack, {key: x for key, x in parts.items() if key != "norm"})
    if name == "Transformer":
        own = {f"custom_{side}": parts[side] for side in ("encoder", "decoder")}
        return nn.Transformer(module.d_model, module.nhead, batch_first=module.batch_first, **own)
    ours = getattr(nn, name)
    return replace(ours(**_settings(module, ours)), parts)


def as_layer(module: Any, shared: set[int]) -> Any:
    """The lazy embrax layer with this module's settings and keys, or `None` if there is none.

    `shared` has the ids of modules with several paths, which a container would hold copies of.
    """
    name, children, inner = _torch_class(module), _children(module), list(module.modules())[1:]
    if (
        name is None
        or not hasattr(nn, name)
        or any(_has_hooks(x) or id(x) in shared for x in inner)
    ):
        return None
    if name == "Sequential" and getattr(next(iter(children.values()), None), "inplace", False):
        return None
    if name in ("TransformerEncoder", "TransformerDecoder"):
        children |= {f"layers.{i}": x for i, x in enumerate(children.pop("layers"))}
    parts = {key: as_layer(x, shared) for key, x in children.items()}
    if any(part is None for part in parts.values()):
        return None
    with contextlib.suppress(EmbraxError, KeyError, TypeError):
        layer = _assembled(name, module, parts)
        ours = {path: leaf.value.shape for path, leaf in saved_leaves(layer).items()}
        if ours == {path: tuple(x.shape) for path, x in module.state_dict().items()}:
            return layer
    return None


def _submodule(path: str, fields: list[Any]) -> Module:
    return Submodule(*fields)


def _fields(module: Any, path: str, tree: "Tree", build: Build = _submodule) -> list[Any]:
    weights, buffers, integers, flags = groups = [dict[str, Any]() for _ in range(4)]
    for name, tensor in own_tensors(module).items():
        key = f"{path}.{name}".lstrip(".")
        if key in tree.tensors:
            held = buffers
            if tensor.is_floating_point() or tensor.is_complex():
                held = weights if isinstance(tensor, torch.nn.Parameter) else buffers
            elif tensor.dtype == torch.bool:
                held = flags
            elif not (tensor.long().abs() >= COUNTER_LIMIT).any():
                held = integers
            held[name] = tree.array_of(tensor, key)
    parts: dict[str, Module] = {}
    for name, child in _children(module).items():
        inner = f"{path}.{name}".lstrip(".")
        if inner not in tree.layers and (layer := as_layer(child, tree.repeated)) is not None:
            tree.layers[inner] = _filled(layer, child, tree)
        is_layer = inner in tree.layers
        parts[name] = (
            tree.layers[inner] if is_layer else build(inner, _fields(child, inner, tree, build))
        )
    return [*groups, parts, type(module).__name__]


def _filled(layer: Module, module: Any, tree: "Tree") -> Module:
    arrays, leaves = module.state_dict(keep_vars=True), saved_leaves(layer)
    values = {path: tree.array_of(x, path) for path, x in arrays.items()}
    counters = {k: as_counter(x, k) for k, x in values.items() if leaves[k].saved_as}
    return set_leaves(layer, values | counters)


class Tree:
    """The converted tree of a module, which lacks only its forward pass."""

    def __init__(self, module: Any, array_of: Callable[[Any, str], Any] = _array) -> None:
        self.module, self.array_of = module, array_of
        self.layers: dict[str, Module] = {}
        """The outermost embrax layers, by path."""
        named = module.named_modules(remove_duplicate=False)
        self.modes = {path: x.training for path, x in named}
        self.tensors = {
            f"{path}.{name}".lstrip("."): tensor
            for path, owner in module.named_modules(remove_duplicate=False)
            for name, tensor in own_tensors(owner).items()
            if name not in vars(owner)["_non_persistent_buffers_set"]
        }
        parts = dict(module.named_modules(remove_duplicate=False))
        firsts = {id(x): path for path, x in module.named_modules()}
        again = {path: x for path, x in parts.items() if firsts[id(x)] != path and x.state_dict()}
        self.repeated = set(map(id, again.values()))
        if (whole := as_layer(module, self.repeated)) is None:
            self._fields = _fields(module, "", self)
        else:
            self.layers[""] = _filled(whole, module, self)
        self.aliases = {path: firsts[id(x)] for path, x in again.items() if path in self.layers}
        self.callable = list(self.layers)
        """Also the layers in a `Sequential`, which code may call one by one."""
        for path in self.callable:
            if isinstance(parts[path], torch.nn.Sequential):
                self.callable += [join(path, name) for name in _children(parts[path])]
        first = {id(x): path for path, x in reversed(self.tensors.items())}
        self.shared = {k: first[id(x)] for k, x in self.tensors.items() if first[id(x)] != k}

    def is_weight(self, path: str) -> bool:
        tensor = self.tensors[path]
        return isinstance(tensor, torch.nn.Parameter) and (
            tensor.is_floating_point() or tensor.is_complex()
        )

    def model(self, forward: Forward | None) -> Module:
        """With ties, frozen flags and modes. A module that is one layer needs no forward pass."""
        fields: list[Any] = [] if forward is None else [*self._fields, forward]
        return self._finished(Converted(*fields) if fields else self.layers[""])

    def built_by(self, build: Build) -> Module:
        """As `model`, with `build(path, fields)` in place of each `Submodule(*fields)`."""
        return self._finished(build("", _fields(self.module, "", self, build)))

    def _finished(self, model: Module) -> Module:
        frozen = {k for k, x in self.tensors.items() if self.is_weight(k) and not x.requires_grad}
        links = {path: first for path, first in self.shared.items() if self.is_weight(path)}
        model = set_frozen(model, frozen, True)
        model = retie(model, links) if links else model

        def set_mode(path: str, node: Any) -> Any:
            return with_layout(node, training=self.modes.get(path, self.modes[""]))

        return rebuild(model, on_module=set_mode)
