"""Putting one parameter of a layer into a form, and taking it out again."""

import dataclasses
from typing import Any, ClassVar

from jax import Array

from embrax.core.arrays import is_floating
from embrax.core.checks import require_module
from embrax.core.edit.edit import set_frozen
from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError
from embrax.core.forward.scope import is_frozen
from embrax.core.lazy import Placeholder
from embrax.core.module.base import Module
from embrax.core.module.fields import buffer, param
from embrax.core.module.infer import Unsized
from embrax.core.node import (
    N,
    Node,
    layout_of,
    leaves,
    modules,
    ties,
    with_layout,
)
from embrax.core.paths import join
from embrax.nn.container import ModuleDict
from embrax.nn.conv.layers import ConvTransposeBase
from embrax.nn.utils.derived import (
    derived_class,
    frozen_flags,
    origin,
    recast,
    stored_fields,
    tensors,
    with_parameter,
)
from embrax.nn.utils.forms import Form, Magnitude, Spectral


class SingularVectors(Module):
    """The state of a power iteration."""

    _u: Array = buffer()
    _v: Array = buffer()


class Parametrization(Module):
    """The tensors under `parametrizations.<name>`. Item 0 holds a power iteration's vectors."""

    _inline: ClassVar[tuple[str, ...]] = ("steps",)

    original: Array | None = param(default=None)
    original0: Array | None = param(default=None)
    original1: Array | None = param(default=None)
    steps: tuple[SingularVectors, ...] = ()

    def __getitem__(self, index: int | str) -> SingularVectors:
        return self.steps[int(index)]


def _require_untied(function: str, layer: Node, paths: tuple[str, ...]) -> None:
    tied = {end for link in ties(layer).items() for end in link}
    tied |= {join(path, x) for path, node in modules(layer) for x in layout_of(node).borrowed}
    if found := [path for path in paths if path in tied]:
        raise ConfigError(
            f"{function} would undo the tie of {found[0]}. Call it on a layer without the tie, "
            "and then ex.tie the parameters that the new layer has."
        )


def _weight(function: str, layer: Node, name: str) -> Any:
    """The array or placeholder of a parameter that can be given a form."""
    require_module(function, layer)
    forms, owner = origin(type(layer))[1], type(layer).__name__
    if "_layout" not in vars(layer):
        raise ConfigError(f"{function} returns a new module, so it needs a finished {owner}.")
    if isinstance(layer, Unsized):
        raise ConfigError(
            f"{function} needs the sizes that a {owner} lacks. "
            "Call model.init(key, example_input), or load a record, first."
        )
    if any(name in (form.name, *form.keys.params) for form in forms):
        raise ConfigError(f"{name} of {owner} is normalised already. Remove that norm first.")
    _require_untied(function, layer, (name,))
    own = {
        leaf.name: leaf.value
        for leaf in leaves(layer)
        if leaf.kind == "param" and leaf.path == leaf.name and leaf.name.isidentifier()
    }
    if name not in own:
        raise ConfigError(
            f"{owner} has no parameter {name!r} of its own; it has {list(own)}. Pass one of those "
            f"as name=, or give {function} the layer that holds the parameter."
        )
    if not is_floating(own[name]):
        raise ConfigError(f"{function} takes a real parameter, but {name} is {own[name].dtype}.")
    return own[name]


def _nested(fields: dict[str, Any], forms: tuple[Form, ...]) -> dict[str, Any]:
    return {x.name: fields["parametrizations"][x.name] for x in forms if x.is_nested}


def _with_nested(layer: Node, fields: dict[str, Any], nested: dict[str, Any]) -> dict[str, Any]:
    held = with_layout(ModuleDict(nested), training=layout_of(layer).training)
    return {**fields, "parametrizations": held} if nested else fields


def _add(layer: N, form: Form, weight: Array) -> N:
    base, forms = origin(type(layer))
    names = {path.partition(".")[0] for path in (*form.keys.params, *form.keys.buffers)}
    held = {leaf.path for leaf in leaves(layer)}
    if taken := sorted(name for name in names if hasattr(base, name) or name in held):
        raise ConfigError(f"{base.__name__} has a {taken[0]} already. Give that another name.")
    fields = with_parameter(layer, stored_fields(layer), form.name, None)
    paths, count = (*form.keys.params, *form.keys.buffers), len(form.keys.params)
    values: list[Any] = [
        dataclasses.replace(x, drawn_as=(path, form.name)) if isinstance(x, Placeholder) else x
        for path, x in zip(paths, form.split(weight), strict=True)
    ]
    if form.is_nested:
        originals = {x.rpartition(".")[2]: values[i] for i, x in enumerate(form.keys.params)}
        steps = (SingularVectors(*values[count:]),) if form.keys.buffers else ()
        holder = Parametrization(**originals, steps=steps).train(layout_of(layer).training)
        fields = _with_nested(layer, fields, {**_nested(fields, forms), form.name: holder})
    else:
        fields |= zip(paths, values, strict=True)
    new: N = recast(layer, derived_class(base, (*forms, form)), fields)
    new = with_layout(new, frozen=layout_of(new).frozen - {form.name})
    return set_frozen(new, set(form.keys.params), True) if is_frozen(layer, form.name) else new


def add_weight_norm(layer: N, name: str, dim: int | None, *, is_nested: bool) -> N:
    weight = _weight("weight_norm", layer, name)
    return _add(layer, Magnitude.of(name, is_nested, weight, dim), weight)


def add_spectral_norm(
    layer: N, name: str, steps: int, eps: float, dim: int | None, *, is_nested: bool
) -> N:
    weight = _weight("spectral_norm", layer, name)
    if dim is None:
        dim = int(isinstance(layer, ConvTransposeBase) and weight.ndim > 1)
    return _add(layer, Spectral.of(name, is_nested, weight, dim, steps, eps), weight)


def _remover(form: Form) -> str:
    if form.is_nested:
        return "parametrize.remove_parametrizations"
    return "remove_spectral_norm" if isinstance(form, Spectral) else "remove_weight_norm"


def remove(function: str, layer: N, name: str, keeps_value: bool = True) -> N:
    """The layer with a plain parameter again: the computed one, or else the stored original."""
    require_module(function, layer)
    (base, forms), owner = origin(type(layer)), type(layer).__name__
    form = next((form for form in forms if form.name == name), None)
    if form is None:
        raise ConfigError(
            f"{function} found no norm on {name!r} of {owner}, whose normalised parameters are "
            f"{[form.name for form in forms]}. Give it the layer that has the norm, and its name."
        )
    if _remover(form) != function:
        raise ConfigError(f"{name} of {owner} has another kind of norm. Use {_remover(form)}.")
    if not keeps_value and len(form.keys.params) > 1:
        raise ConfigError(
            f"{name} is stored as two tensors, so it has no original. Pass leave_parametrized=True."
        )
    require_initialized(function, layer)
    _require_untied(function, layer, form.keys.params)
    held, rest = tensors(layer, form), tuple(x for x in forms if x is not form)
    fields = stored_fields(layer)
    fields = _with_nested(layer, fields, _nested(fields, rest))
    fields = with_parameter(layer, fields, name, form.join(*held) if keeps_value else held[0])
    frozen = layout_of(layer).frozen.difference(*form.keys)
    frozen |= {name} if all(frozen_flags(layer, form.keys.params)) else set()
    new: N = recast(layer, derived_class(base, rest), fields)
    return with_layout(new, frozen=frozen)
