"""Attention layers."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from embrax.core.arrays import Placement
from embrax.core.checks import require_features, require_positive, require_probability
from embrax.core.edit.edit import replace
from embrax.core.forward.scope import next_key
from embrax.core.lazy import Initializer, lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.nn import init
from embrax.nn.functional.attention.multihead import head_size, multi_head_attention_forward
from embrax.nn.functional.attention.rotary import rotary_embedding, rotated_size
from embrax.nn.linear import Linear

__all__ = ["MultiheadAttention", "RotaryEmbedding"]


class MultiheadAttention(Module, metaclass=WritesInit):
    """Attention in `num_heads` heads, with projections before and after.

    Shapes: `(L, N, embed_dim), (S, N, kdim), (S, N, vdim) -> (L, N, embed_dim)`. `batch_first`
    puts `N` first, and `N` may be left out. The second result is the attention weights:
    `(N, L, S)`, `(N, num_heads, L, S)` without `average_attn_weights`, or `None` without
    `need_weights`.

    `key_padding_mask` is `(N, S)`, and `attn_mask` is `(L, S)` or `(N * num_heads, L, S)`. A
    boolean mask is true where it hides a key, and a floating one is added to the scores.
    `is_causal` hides later keys as well. A query that sees no key has weights of zero.

    >>> import jax
    >>> x = jax.numpy.ones((5, 2, 8))
    >>> output, weights = MultiheadAttention(8, 4).init(jax.random.key(0))(x, x, x)
    >>> output.shape, weights.shape
    ((5, 2, 8), (2, 5, 5))
    """

    in_proj_weight: Array | None = param()
    q_proj_weight: Array | None = param()
    k_proj_weight: Array | None = param()
    v_proj_weight: Array | None = param()
    in_proj_bias: Array | None = param()
    bias_k: Array | None = param()
    bias_v: Array | None = param()
    out_proj: Linear
    embed_dim: int
    num_heads: int
    head_dim: int
    kdim: int
    vdim: int
    dropout: float
    add_zero_attn: bool
    batch_first: bool

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.head_dim = head_size(embed_dim, num_heads)
        self.embed_dim, self.num_heads = int(embed_dim), int(num_heads)
        self.kdim = require_positive("kdim", embed_dim if kdim is None else kdim)
        self.vdim = require_positive("vdim", embed_dim if vdim is None else vdim)
        self.dropout = require_probability("dropout", dropout)
        self.add_zero_attn, self.batch_first = bool(add_zero_attn), bool(batch_first)

        def tensor(wanted: bool, draw: Initializer, *shape: int) -> Array | None:
            return lazy(shape, draw, dtype, device=device) if wanted else None

        packed, xavier = self.kdim == self.vdim == embed_dim, init.xavier_uniform()
        self.in_proj_weight = tensor(packed, xavier, 3 * embed_dim, embed_dim)
        self.q_proj_weight = tensor(not packed, xavier, embed_dim, embed_dim)
        self.k_proj_weight = tensor(not packed, xavier, embed_dim, self.kdim)
        self.v_proj_weight = tensor(not packed, xavier, embed_dim, self.vdim)
        self.in_proj_bias = tensor(bias, init.zeros(), 3 * embed_dim)
        self.bias_k = tensor(add_bias_kv, init.xavier_normal(), 1, 1, embed_dim)
        self.bias_v = tensor(add_bias_kv, init.xavier_normal(), 1, 1, embed_dim)
        self.out_proj = replace(
            Linear(embed_dim, embed_dim, bias, device, dtype),
            {"bias": tensor(bias, init.zeros(), embed_dim)},
        )

    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        key_padding_mask: Array | None = None,
        need_weights: bool = True,
        attn_mask: Array | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array | None]:
        heads, weights = multi_head_attention_forward(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            out_proj_weight=None,  # The layer is called below, since it may be an adapter.
            out_proj_bias=None,
            training=self.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            use_separate_proj_weight=self.in_proj_weight is None,
            q_proj_weight=self.q_proj_weight,
            k_proj_weight=self.k_proj_weight,
            v_proj_weight=self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            batch_first=self.batch_first,
            rng=next_key(self) if self.training and self.dropout else None,
        )
        return self.out_proj(heads), weights


class RotaryEmbedding(Module, metaclass=WritesInit):
    """Turns pairs of features by angles that grow with position. Apply it to queries and keys.

    Shapes: `(..., L, dim) -> (..., L, dim)`. `functional.rotary_embedding` has the details.

    >>> import jax.numpy as jnp
    >>> RotaryEmbedding(8)(jnp.ones((2, 4, 1, 8)), offset=10).shape
    (2, 4, 1, 8)
    """

    dim: int
    base: float
    interleaved: bool
    rotary_dim: int
    seq_dim: int

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        *,
        interleaved: bool = False,
        rotary_dim: int | None = None,
        seq_dim: int = -2,
    ) -> None:
        self.dim = require_positive("dim", dim)
        self.rotary_dim = rotated_size(self.dim, rotary_dim, base)
        self.base, self.interleaved, self.seq_dim = float(base), bool(interleaved), seq_dim

    def __call__(
        self, input: Array, positions: ArrayLike | None = None, *, offset: ArrayLike = 0
    ) -> Array:
        require_features(self, input, self.dim)
        return rotary_embedding(
            input,
            positions,
            offset=offset,
            base=self.base,
            interleaved=self.interleaved,
            rotary_dim=self.rotary_dim,
            seq_dim=self.seq_dim,
        )
