"""The blocks of a Transformer."""

from collections.abc import Callable
from typing import TypeAlias

from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import require_choice, require_features
from embrax.core.errors import ConfigError
from embrax.core.module.base import Module, WritesInit
from embrax.nn.attention import MultiheadAttention
from embrax.nn.dropout import Dropout
from embrax.nn.functional.activations import gelu, relu
from embrax.nn.functional.attention.multihead import clear_padding
from embrax.nn.linear import Linear
from embrax.nn.norm import LayerNorm

Function: TypeAlias = Callable[[Array], Array]


def _activation(activation: str | Function) -> Function:
    named: dict[str, Function] = {"relu": relu, "gelu": gelu}
    if isinstance(activation, str):
        return named[require_choice("activation", activation, named)]
    if isinstance(activation, type) or not callable(activation):
        raise ConfigError(
            "activation must be 'relu', 'gelu', a function or a layer such as nn.SiLU(), "
            f"but got {activation!r}."
        )
    return activation


def _residual(x: Array, branch: Function, drop: Function, norm: Function, first: bool) -> Array:
    return x + drop(branch(norm(x))) if first else norm(x + drop(branch(x)))


class TransformerEncoderLayer(Module, metaclass=WritesInit):
    """Self-attention, then a two-layer network, each with a residual connection and a norm.

    Shapes: `(S, N, d_model) -> (S, N, d_model)`. `batch_first` puts `N` first, and `N` may be
    left out. The masks are those of `MultiheadAttention`.

    >>> import jax
    >>> layer = TransformerEncoderLayer(8, 2, 16).init(jax.random.key(0)).eval()
    >>> jax.jit(lambda layer, x: layer(x, is_causal=True))(layer, jax.numpy.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    self_attn: MultiheadAttention
    linear1: Linear
    dropout: Dropout
    linear2: Linear
    norm1: LayerNorm
    norm2: LayerNorm
    dropout1: Dropout
    dropout2: Dropout
    activation: Function
    norm_first: bool

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1, self.norm2 = (
            LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype) for _ in range(2)
        )
        self.dropout, self.dropout1, self.dropout2 = (Dropout(dropout) for _ in range(3))
        self.activation, self.norm_first = _activation(activation), bool(norm_first)

    def __call__(
        self,
        src: Array,
        src_mask: Array | None = None,
        src_key_padding_mask: Array | None = None,
        is_causal: bool = False,
    ) -> Array:
        def attend(x: Array) -> Array:
            return self.self_attn(x, x, x, padding, False, src_mask, is_causal=is_causal)[0]

        def feed(x: Array) -> Array:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        require_features(self, src, self.self_attn.embed_dim)
        padding = src_key_padding_mask
        x = clear_padding(src, padding, "src_key_padding_mask", self.self_attn.batch_first)
        x = _residual(x, attend, self.dropout1, self.norm1, self.norm_first)
        return _residual(x, feed, self.dropout2, self.norm2, self.norm_first)


class TransformerDecoderLayer(Module, metaclass=WritesInit):
    """Self-attention, attention to `memory`, then a two-layer network.

    Shapes: `(T, N, d_model), (S, N, d_model) -> (T, N, d_model)`. `batch_first` puts `N` first,
    and `N` may be left out. The masks are those of `MultiheadAttention`.
    """

    self_attn: MultiheadAttention
    multihead_attn: MultiheadAttention
    linear1: Linear
    dropout: Dropout
    linear2: Linear
    norm1: LayerNorm
    norm2: LayerNorm
    norm3: LayerNorm
    dropout1: Dropout
    dropout2: Dropout
    dropout3: Dropout
    activation: Function
    norm_first: bool

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.self_attn, self.multihead_attn = (
            MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )
            for _ in range(2)
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1, self.norm2, self.norm3 = (
            LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype) for _ in range(3)
        )
        self.dropout, self.dropout1, self.dropout2, self.dropout3 = (
            Dropout(dropout) for _ in range(4)
        )
        self.activation, self.norm_first = _activation(activation), bool(norm_first)

    def __call__(
        self,
        tgt: Array,
        memory: Array,
        tgt_mask: Array | None = None,
        memory_mask: Array | None = None,
        tgt_key_padding_mask: Array | None = None,
        memory_key_padding_mask: Array | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Array:
        def attend(x: Array) -> Array:
            return self.self_attn(x, x, x, padding, False, tgt_mask, is_causal=tgt_is_causal)[0]

        def recall(x: Array) -> Array:
            masks = memory_key_padding_mask, False, memory_mask
            return self.multihead_attn(x, memory, memory, *masks, is_causal=memory_is_causal)[0]

        def feed(x: Array) -> Array:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        require_features(self, tgt, self.self_attn.embed_dim)
        padding = tgt_key_padding_mask
        x = clear_padding(tgt, padding, "tgt_key_padding_mask", self.self_attn.batch_first)
        x = _residual(x, attend, self.dropout1, self.norm1, self.norm_first)
        x = _residual(x, recall, self.dropout2, self.norm2, self.norm_first)
        return _residual(x, feed, self.dropout3, self.norm3, self.norm_first)
