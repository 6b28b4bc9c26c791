"""Layers that compute a parameter from other tensors.

PyTorch's keys put those tensors in the layer itself, so no wrapper will do. The layer gets a
subclass with their fields instead, whose call builds the plain layer and runs that.
"""

import copyreg
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from jax import Array

from embrax.core.errors import ConfigError
from embrax.core.forward.blame import blame
from embrax.core.forward.scope import is_frozen, write_buffer
from embrax.core.module.classify import classify
from embrax.core.module.fields import buffer, param
from embrax.core.node import (
    Node,
    assemble,
    children_of,
    inline_fields,
    layout_of,
    members,
    open_binding,
    roles_of,
)
from embrax.core.static import Static
from embrax.nn.container import ModuleDict
from embrax.nn.utils.forms import Form, Spectral

_ORIGIN = "<origin>"  # No attribute of a user's can have this name.


def origin(cls: type) -> tuple[Any, tuple[Form, ...]]:
    """The plain class, and the forms that its parameters have here."""
    return getattr(cls, _ORIGIN, (cls, ()))


def stored_fields(layer: Node) -> dict[str, Any]:
    """Each field as it is held: no tie filled in, and no gradient stopped."""
    layout = layout_of(layer)
    return {**layout.statics, **dict(zip(layout.names, children_of(layer), strict=True))}


def with_parameter(layer: Node, fields: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """`fields` with a parameter set, which is a field of its own or, as in an RNN, in a dict."""
    inline = next(iter(inline_fields(layer)), None)
    if inline is None or name in roles_of(origin(type(layer))[0]):
        return {**fields, name: value}
    held = fields[inline]
    return {**fields, inline: {**(held.value if isinstance(held, Static) else held), name: value}}


def recast(layer: Node, cls: Any, fields: Mapping[str, Any]) -> Any:
    """A `cls` with these fields, and the mode, ties, frozen names and marks of `layer`."""
    fresh, children = classify(cls, fields)
    marks = {key: x for key, x in layout_of(layer).statics.items() if key not in roles_of(layer)}
    statics = {**fresh.statics, **marks}
    layout = dataclasses.replace(layout_of(layer), names=fresh.names, statics=statics)
    return assemble(cls, layout, children)


def _owner(layer: Any, path: str) -> tuple[Any, str]:
    *above, name = path.split(".")
    for part in above:
        layer = getattr(layer, part) if part == "parametrizations" else layer[part]
    return layer, name


def tensors(layer: Node, form: Form) -> list[Array]:
    return [getattr(*_owner(layer, path)) for path in (*form.keys.params, *form.keys.buffers)]


def frozen_flags(layer: Node, paths: Iterable[str]) -> list[bool]:
    return [is_frozen(*_owner(layer, path)) for path in paths]


def _iterate(layer: Node, form: Form) -> None:
    paths = form.keys.buffers
    is_due = layout_of(layer).training and not all(frozen_flags(layer, paths))
    if isinstance(form, Spectral) and is_due:
        for path, vector in zip(paths, form.iterate(*tensors(layer, form)), strict=True):
            write_buffer(*_owner(layer, path), vector, synced=True)


def _fitted_buffers(layer: Node) -> dict[str, Array]:
    """By path, the buffers that follow from the weights as they are now, as after averaging."""
    forms = (x for x in origin(type(layer))[1] if isinstance(x, Spectral) and x.has_vectors)
    pairs = (zip(x.keys.buffers, x.settle(*tensors(layer, x)), strict=True) for x in forms)
    return {path: vector for each in pairs for path, vector in each}


def _plain(layer: Node) -> Any:
    base, forms = origin(type(layer))
    fields = stored_fields(layer)
    for form in forms:
        if form.name not in roles_of(base) and _is_shadowed(layer, form.name):
            raise blame(
                layer,
                ConfigError,
                f"computes {form.name}, so a value put there would be ignored. "
                f"Replace {' and '.join(form.keys.params)} instead.",
            )
        fields = with_parameter(layer, fields, form.name, form.join(*tensors(layer, form)))
    return recast(layer, base, fields)


def _is_shadowed(layer: Node, name: str) -> bool:
    return any(key == name and not isinstance(x, Static) for key, x, _ in members(layer))


def _reader(form: Form) -> property:
    def read(layer: Node) -> Array:
        # As in PyTorch, so that the nested form also suits a layer that only lends its weight.
        if form.is_nested and open_binding(layer):
            _iterate(layer, form)
        return form.join(*tensors(layer, form))

    return property(read)


def _caller(plain_call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain_call)
    def call(layer: Node, /, *args: Any, **kwargs: Any) -> Any:
        for form in origin(type(layer))[1]:
            _iterate(layer, form)
        return _plain(layer)(*args, **kwargs)

    return call


def _refuse_init(layer: Node, /, *args: Any, **kwargs: Any) -> None:
    raise ConfigError(
        f"This class comes from nn.utils. Build a {origin(type(layer))[0].__name__}, and give it "
        "to weight_norm or spectral_norm."
    )


@functools.cache
def _picklable(metaclass: Any) -> Any:
    """A metaclass whose classes pickle as their recipe, since no import would find them."""
    derived = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(derived, lambda cls: (derived_class, origin(cls)))
    return derived


@functools.cache
def derived_class(base: Any, forms: tuple[Form, ...]) -> Any:
    """The one subclass of `base` that stores parameters in these forms."""
    if not forms:
        return base
    hints: dict[str, Any] = {}
    body = {_ORIGIN: (base, forms), "__init__": _refuse_init, "__annotations__": hints}
    body["fitted_buffers"] = _fitted_buffers
    body |= {"__module__": __name__, "__qualname__": f"{base.__qualname__}{list(forms)}"}
    for form in forms:
        hints[form.name], body[form.name] = ClassVar, _reader(form)  # It is a field no more.
        if form.is_nested:
            hints["parametrizations"] = ModuleDict
            continue
        for declare, names in zip((param, buffer), form.keys, strict=True):
            hints |= dict.fromkeys(names, Array)
            body |= {name: declare() for name in names}
    name = "Parametrized" * any(form.is_nested for form in forms) + base.__name__
    metaclass: Any = type(base)
    cls = _picklable(metaclass)(name, (base,), body)
    # These come after the declaration, which would replace the first and wrap the second again.
    if any(form.name not in roles_of(base) for form in forms):
        inline = inline_fields(base)[0]
        setattr(cls, inline, property(lambda layer: getattr(_plain(layer), inline)))
    if any("__call__" in vars(parent) for parent in base.__mro__):
        cls.__call__ = _caller(base.__call__)
    return cls
