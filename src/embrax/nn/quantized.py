"""Linear layers whose weights are held in 8 or 4 bits."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, is_floating
from embrax.core.checks import require_features, require_module
from embrax.core.edit.edit import freeze, replace
from embrax.core.edit.submodules import map_modules
from embrax.core.errors import ConfigError
from embrax.core.lazy import Placeholder
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import buffer, param
from embrax.core.module.infer import Unsized
from embrax.core.node import N, layout_of, leaves, modules, ties
from embrax.core.paths import join, select
from embrax.core.tracing import is_traced
from embrax.nn.functional.quantized import Packed, expand, pack, packed_linear
from embrax.nn.linear import Linear

__all__ = ["QuantizedLinear", "dequantize", "quantize"]


class QuantizedLinear(Module, metaclass=WritesInit):
    """A `Linear` whose frozen weight is held in 8 or 4 bits, and expanded only while it is used.

    Each row has a `scale`. With 4 bits, each block of 32 weights has one of `block_scales` too.

    Shapes: `(..., in_features) -> (..., out_features)`.

    >>> QuantizedLinear(Linear(64, 3), bits=4).codes
    lazy uint8[3,32]
    """

    codes: Array = buffer()
    block_scales: Array | None = buffer()
    scale: Array = buffer()
    bias: Array | None = param()
    in_features: int
    out_features: int
    bits: int

    def __init__(self, layer: Linear, bits: int = 8) -> None:
        if bits not in (4, 8):
            raise ConfigError(f"bits must be 8 or 4, but got {bits!r}.")
        require_plain_linear("Quantising", layer)
        weight: Any = layer.weight
        if not is_floating(weight):
            raise ConfigError(f"Only real weights can be quantised, but got {weight.dtype}.")
        self.bits, (self.out_features, self.in_features) = int(bits), weight.shape
        parts: Any
        if isinstance(weight, Placeholder):
            parts = [
                dataclasses.replace(weight, drawn_as=(name, "weight")).then(
                    functools.partial(_part, self.bits, index)
                )
                for index, name in enumerate(Packed._fields)
            ]
        else:
            parts = pack(weight, self.bits)
            if not is_traced(weight) and not jnp.isfinite(parts.scale).all():
                raise ConfigError("The weight holds NaN or infinity, which has no code.")
        self.codes, self.scale = parts[0], parts[2]
        self.block_scales = parts[1] if bits == 4 else None
        self.bias = layer.bias

    def __call__(self, input: Array) -> Array:
        require_features(self, input, self.in_features)
        packed = Packed(self.codes, self.block_scales, self.scale)
        return packed_linear(as_array(input), packed, self.bias)

    @property
    def weight(self) -> Array:
        """The expanded weight, for code that reads a layer's weight."""
        return expand(Packed(self.codes, self.block_scales, self.scale), self.in_features)


def _part(bits: int, index: int, weight: Array) -> Any:
    return pack(weight, bits)[index]


def _rounded(bits: int, weight: Array) -> Array:
    return expand(pack(weight, bits), weight.shape[1])


def _expanded(layer: QuantizedLinear) -> Any:
    if not isinstance(codes := layer.codes, Placeholder):
        # XLA's CPU backend deadlocks when much work on sharded arrays is queued.
        return jax.block_until_ready(layer.weight)
    weight = dataclasses.replace(codes, steps=codes.steps[:-1], drawn_as=("", ""))
    return weight.then(functools.partial(_rounded, layer.bits)).then(layer.scale.dtype)


def require_plain_linear(user: str, layer: Any) -> None:
    if isinstance(layer, Unsized):
        raise ConfigError(
            f"{user} needs the layer's input size, which a LazyLinear lacks. "
            "Call model.init(key, example_input), or load a record, first."
        )
    is_plain = isinstance(layer, Linear) and type(layer).__call__ is Linear.__call__
    if not is_plain or isinstance(inspect.getattr_static(layer, "weight"), property):
        raise ConfigError(f"{user} takes a plain nn.Linear, but got a {type(layer).__name__}.")


def quantize(model: N, *patterns: str, bits: int = 8) -> N:
    """A copy with a `QuantizedLinear` in place of each matching `Linear`.

    No pattern means every `Linear` but those whose weight is tied, which would gain a second copy.

    >>> import embrax as ex
    >>> list(ex.trainable(quantize(ex.nn.Sequential(Linear(4, 4), Linear(4, 2)), "0")))
    ['0.bias', '1.weight', '1.bias']
    """
    require_module("nn.quantize", model)
    paths = [path for path, node in modules(model) if isinstance(node, Linear)]
    tied = {end for link in ties(model).items() for end in link}
    what = f"Linear of {type(model).__name__}"
    untied = [path for path in paths if join(path, "weight") not in tied]
    chosen = set(select(paths, patterns, what) if patterns else untied)
    if not chosen:
        raise ConfigError(f"There is no {what} to quantise.")

    def visit(path: str, layer: Any) -> Any:
        if path not in chosen:
            return layer
        try:
            new = QuantizedLinear(layer, bits)
        except ConfigError as error:
            raise ConfigError(f"Cannot quantise {path or 'the model'}: {error}") from None
        fixed = {x.name for x in leaves(new) if x.kind == "buffer"}
        return freeze(new, *fixed, *layout_of(layer).frozen & {"bias"}).train(layer.training)

    return map_modules(model, visit)


def dequantize(model: N) -> N:
    """A copy with plain `Linear` layers again. Their weights keep the rounding, and stay frozen."""

    def visit(_: str, layer: Any) -> Any:
        if not isinstance(layer, QuantizedLinear):
            return layer
        plain = Linear(layer.in_features, layer.out_features)
        plain = replace(plain, {"weight": _expanded(layer), "bias": layer.bias})
        return freeze(plain, "weight", *layout_of(layer).frozen & {"bias"}).train(layer.training)

    return map_modules(model, visit)
