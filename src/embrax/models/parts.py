"""The pieces that the transformers share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

M = TypeVar("M", bound=ex.Module)


def _quick_gelu(x: Array) -> Array:
    return x * F.sigmoid(1.702 * x)


def _squared_relu(x: Array) -> Array:
    return F.relu(x) ** 2


_TANH_GELUS = "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("gelu", "gelu_python"), F.gelu),
    **dict.fromkeys(_TANH_GELUS, functools.partial(F.gelu, approximate="tanh")),
    **dict.fromkeys(("silu", "swish"), F.silu),
    **{x: getattr(F, x) for x in ("relu", "relu6", "leaky_relu", "mish", "hardswish", "tanh")},
    "sigmoid": F.sigmoid,
    "quick_gelu": _quick_gelu,
    "relu2": _squared_relu,
    "linear": lambda x: x,
}


class Activation(ex.Module):
    """The function that transformers knows by this name."""

    name: str

    def __call__(self, x: Array) -> Array:
        return ACTIVATIONS[self.name](x)


def require_one_of(name: str, value: Any, options: Any) -> None:
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise ex.ConfigError(f"{name} must be one of {listed}, but got {value!r}.")


def require_divides(config: Any, divisor: str, total: str) -> None:
    if getattr(config, total) % getattr(config, divisor):
        raise ex.ConfigError(
            f"{divisor} must divide {total}, but they are {getattr(config, divisor)} and "
            f"{getattr(config, total)}."
        )


def drawn_normal(layer: M, std: float) -> M:
    """The layer as transformers starts it: with normal weights, and a bias of zero."""
    draws = {"weight": nn.init.normal(std=std), "bias": nn.init.zeros()}
    return ex.replace(layer, {k: ex.lazy(x.shape, draws[k]) for k, x in ex.params(layer).items()})


def linear(inputs: int, outputs: int, std: float, bias: bool = True) -> nn.Linear:
    return drawn_normal(nn.Linear(inputs, outputs, bias), std)


def _normal_but_padding(std: float, row: int, key: Array, shape: Any, dtype: Any) -> Array:
    return jnp.asarray(nn.init.normal(std=std)(key, shape, dtype)).at[row].set(0)


def embedding(rows: int, width: int, std: float, padding_idx: int | None = None) -> nn.Embedding:
    layer = nn.Embedding(rows, width, padding_idx)
    if layer.padding_idx is None:
        return drawn_normal(layer, std)
    draw = functools.partial(_normal_but_padding, std, layer.padding_idx)
    return ex.replace(layer, {"weight": ex.lazy((rows, width), draw)})


def rows_of(table: ex.Module, configured: int) -> int:
    """The size of an embedding, which may have grown, or be a layer of the user's own."""
    return int(table.weight.shape[0]) if hasattr(table, "weight") else configured


def split_heads(x: Array, heads: int) -> Array:
    """Shapes: `(..., tokens, heads * head_dim) -> (..., heads, tokens, head_dim)`."""
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def join_heads(x: Array) -> Array:
    return jax.lax.collapse(x.swapaxes(-2, -3), -2)


def dropping(module: ex.Module, rate: float) -> dict[str, Any]:
    """The dropout arguments of attention, for the module's mode."""
    return {"dropout_p": rate, "rng": ex.next_key(module)} if module.training and rate else {}


class SelfAttention(ex.Module):
    """Each token attends to all that are `visible`. Shapes: `(..., tokens, width)`, kept."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    heads: int
    dropout: float

    def __call__(self, x: Array, visible: Array | None = None) -> Array:
        q, k, v = (split_heads(f(x), self.heads) for f in (self.query, self.key, self.value))
        options = dropping(self, self.dropout)
        return join_heads(F.scaled_dot_product_attention(q, k, v, visible, **options))
