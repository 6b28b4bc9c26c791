"""Stacks of Transformer blocks, and the encoder-decoder model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, as_placement, available_dtype
from embrax.core.checks import require_at_least, require_module, require_positive
from embrax.core.errors import ConfigError
from embrax.core.lazy import Placeholder
from embrax.core.module.base import Module, WritesInit
from embrax.core.node import Leaf, rebuild
from embrax.nn import init
from embrax.nn.container import ModuleList
from embrax.nn.functional.activations import relu
from embrax.nn.norm import LayerNorm
from embrax.nn.transformer.layers import Function, TransformerDecoderLayer, TransformerEncoderLayer


def _fresh(leaf: Leaf) -> Any:
    """A placeholder of the copy's own. Arrays are immutable, so copies may start from the same."""
    return dataclasses.replace(leaf.value) if isinstance(leaf.value, Placeholder) else leaf.value


class _Blocks(Module, metaclass=WritesInit):
    layers: ModuleList
    norm: Function | None
    num_layers: int

    def _build(self, layer: Module, num_layers: int, norm: Function | None) -> None:
        require_module(type(self).__name__, layer)
        if isinstance(norm, type) or not (norm is None or callable(norm)):
            raise ConfigError(f"norm must be a layer such as nn.LayerNorm(8), but got {norm!r}.")
        self.num_layers = require_positive("num_layers", num_layers)
        self.layers = ModuleList(rebuild(layer, _fresh) for _ in range(num_layers))
        self.norm = norm

    def _run(self, x: Array, *args: Array, **masks: Any) -> Array:
        for layer in self.layers:
            x = layer(x, *args, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Blocks):
    """`num_layers` copies of `encoder_layer`, then `norm`. Shapes are the layer's.

    Copies of a lazy layer each draw their own weights. `enable_nested_tensor` and `mask_check`
    choose among PyTorch's kernels, and change nothing here.
    """

    enable_nested_tensor: bool
    mask_check: bool

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Function | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self._build(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = bool(enable_nested_tensor), bool(mask_check)

    def __call__(
        self,
        src: Array,
        mask: Array | None = None,
        src_key_padding_mask: Array | None = None,
        is_causal: bool | None = None,
    ) -> Array:
        return self._run(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Blocks):
    """`num_layers` copies of `decoder_layer`, then `norm`. Shapes are the layer's."""

    def __init__(
        self, decoder_layer: Module, num_layers: int, norm: Function | None = None
    ) -> None:
        self._build(decoder_layer, num_layers, norm)

    def __call__(
        self,
        tgt: Array,
        memory: Array,
        tgt_mask: Array | None = None,
        memory_mask: Array | None = None,
        tgt_key_padding_mask: Array | None = None,
        memory_key_padding_mask: Array | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Array:
        return self._run(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


def _with_xavier(half: Any) -> Any:
    def redraw(leaf: Leaf) -> Any:
        value = leaf.value
        if leaf.kind == "param" and isinstance(value, Placeholder) and value.ndim > 1:
            return dataclasses.replace(value, init=init.xavier_uniform())
        return value

    return rebuild(half, redraw) if isinstance(half, Module) else half


class Transformer(Module, metaclass=WritesInit):
    """An encoder, and a decoder that attends to its output.

    Shapes: `(S, N, d_model), (T, N, d_model) -> (T, N, d_model)`. `batch_first` puts `N` first,
    and `N` may be left out. Every weight matrix that is still lazy, in a custom encoder or decoder
    too, is drawn by `init.xavier_uniform`.

    >>> model = Transformer(8, 2, 1, 1, 16).init(jax.random.key(0)).eval()
    >>> translate = jax.jit(lambda model, src, tgt: model(src, tgt, tgt_is_causal=True))
    >>> translate(model, jnp.ones((5, 8)), jnp.ones((3, 8))).shape
    (3, 8)
    """

    encoder: Callable[..., Array]
    decoder: Callable[..., Array]
    d_model: int
    nhead: int
    batch_first: bool

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = relu,
        custom_encoder: Callable[..., Array] | None = None,
        custom_decoder: Callable[..., Array] | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.d_model = require_positive("d_model", d_model)
        self.nhead, self.batch_first = require_positive("nhead", nhead), bool(batch_first)
        sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
        options = batch_first, norm_first, bias, device, dtype

        def norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)

        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            count = require_positive("num_encoder_layers", num_encoder_layers)
            encoder = TransformerEncoder(TransformerEncoderLayer(*sizes, *options), count, norm())
        if decoder is None:
            count = require_positive("num_decoder_layers", num_decoder_layers)
            decoder = TransformerDecoder(TransformerDecoderLayer(*sizes, *options), count, norm())
        self.encoder, self.decoder = _with_xavier(encoder), _with_xavier(decoder)

    def __call__(
        self,
        src: Array,
        tgt: Array,
        src_mask: Array | None = None,
        tgt_mask: Array | None = None,
        memory_mask: Array | None = None,
        src_key_padding_mask: Array | None = None,
        tgt_key_padding_mask: Array | None = None,
        memory_key_padding_mask: Array | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Array:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: Placement = None, dtype: DTypeLike | None = None
    ) -> Array:
        """The additive causal mask `(sz, sz)`: `-inf` above the diagonal, and 0 elsewhere."""
        kind = available_dtype(dtype)
        if kind.kind in "iu":
            raise ConfigError(f"A mask's dtype must be floating or bool, but got {kind}.")
        seen = jnp.tri(require_at_least("sz", sz, 0), dtype=bool)
        mask: Array = jnp.where(seen, 0, -jnp.inf).astype(kind)
        mask = jax.device_put(mask, as_placement(device))
        return mask
