"""The GPT-2 language model, with the names that transformers gives its layers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.core.errors import warn
from embrax.models import parts
from embrax.models.generation.settings import HONOURED, read_generation_config, unsupported
from embrax.models.hub.model import Reading, Writing, renamed
from embrax.models.hub.source import Pretrained
from embrax.models.language import Caches, LanguageModel, Layout, through_blocks
from embrax.nn import functional as F

_STD = 0.02
_GELU_FORMS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}
_BY_CALL_ONLY = "pad_token_id", "max_length", "max_new_tokens"
_TRANSPOSED = ("h.*.c_*.weight",)


class Attention(ex.Module):
    """Causal self-attention. Shapes: `(..., tokens, width) -> (..., tokens, width)`."""

    c_attn: nn.Linear
    c_proj: nn.Linear
    n_head: int
    dropout: float

    def __call__(self, x: Array, visible: Layout | Array | None, cache: Any = None) -> Any:
        query, key, value = (
            parts.split_heads(y, self.n_head) for y in jnp.split(self.c_attn(x), 3, -1)
        )
        options = parts.dropping(self, self.dropout)
        if isinstance(visible, Layout):
            heads, cache = visible.attend(query, key, value, cache, **options)
        else:
            heads = F.scaled_dot_product_attention(
                query, key, value, visible, is_causal=True, **options
            )
        output = self.c_proj(parts.join_heads(heads))
        return output if cache is None else (output, cache)


class Block(ex.Module):
    """Attention and then an MLP, each added to its own input."""

    ln_1: nn.LayerNorm
    attn: Attention
    ln_2: nn.LayerNorm
    mlp: nn.Sequential
    drop: nn.Dropout

    def __call__(self, x: Array, visible: Layout | Array | None = None, cache: Any = None) -> Any:
        if cache is None:
            return self._feed_forward(x + self.drop(self.attn(self.ln_1(x), visible)))
        attended, cache = self.attn(self.ln_1(x), visible, cache)
        return self._feed_forward(x + self.drop(attended)), cache

    def _feed_forward(self, x: Array) -> Array:
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(LanguageModel):
    """Gives the logits of the next token at each position. The defaults are GPT-2 small.

    `dropout` is the rate on the residual branches, and elsewhere unless `embd_dropout` or
    `attn_dropout` is given.

    Shapes: `(..., tokens) -> (..., tokens, vocab_size)`.

    >>> ex.num_params(GPT2())
    124439808
    """

    model_types: ClassVar[tuple[str, ...]] = ("gpt2",)
    tensor_rules: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("h.*.c_attn", "h.*.c_fc", "wte.weight", "lm_head.weight"), 0),
        "h.*.c_proj.weight": 1,
    }

    wte: nn.Embedding
    wpe: nn.Embedding
    drop: nn.Dropout
    h: nn.Stack
    ln_f: nn.LayerNorm
    lm_head: nn.Linear
    eos_token_id: int | Sequence[int] | None
    generation_config: Mapping[str, Any] | None = None

    def __init__(
        self,
        vocab_size: int = 50257,
        n_positions: int = 1024,
        n_embd: int = 768,
        n_layer: int = 12,
        n_head: int = 12,
        *,
        n_inner: int | None = None,
        dropout: float = 0.1,
        embd_dropout: float | None = None,
        attn_dropout: float | None = None,
        layer_norm_epsilon: float = 1e-5,
        gelu_approximation: str = "tanh",
        tie_word_embeddings: bool = True,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> None:
        if min(n_embd, n_layer, n_head) < 1 or n_embd % n_head:
            raise ex.ConfigError(
                "n_embd, n_layer and n_head must be positive, and n_head must divide n_embd, "
                f"but got {n_embd}, {n_layer} and {n_head}."
            )
        inner = 4 * n_embd if n_inner is None else n_inner
        attn_rate = nn.Dropout(dropout if attn_dropout is None else attn_dropout).p
        # Each block adds two branches to the residual stream, whose variance should not grow.
        residual_std = _STD / math.sqrt(2 * n_layer)

        def block() -> Block:
            qkv = parts.linear(n_embd, 3 * n_embd, _STD)
            out = parts.linear(n_embd, n_embd, residual_std)
            mlp = {
                "c_fc": parts.linear(n_embd, inner, _STD),
                "act": nn.GELU(gelu_approximation),
                "c_proj": parts.linear(inner, n_embd, residual_std),
            }
            return Block(
                ln_1=nn.LayerNorm(n_embd, layer_norm_epsilon),
                attn=Attention(qkv, out, n_head, attn_rate),
                ln_2=nn.LayerNorm(n_embd, layer_norm_epsilon),
                mlp=nn.Sequential(mlp),
                drop=nn.Dropout(dropout),
            )

        self.wte, self.wpe = (parts.embedding(x, n_embd, _STD) for x in (vocab_size, n_positions))
        self.drop = nn.Dropout(dropout if embd_dropout is None else embd_dropout)
        self.h = nn.Stack(block() for _ in range(n_layer))
        self.ln_f = nn.LayerNorm(n_embd, layer_norm_epsilon)
        self.lm_head = parts.linear(n_embd, vocab_size, _STD, bias=False)
        self.eos_token_id = eos_token_id
        if tie_word_embeddings:
            ex.tie(self, "lm_head.weight", to="wte.weight")

    @property
    def vocab_size(self) -> int:
        return self.wte.weight.shape[0]

    @property
    def max_positions(self) -> int:
        return self.wpe.weight.shape[0]

    def empty_cache(self, batch_size: int, slots: int) -> Caches:
        width, dtype = self.wte.embedding_dim, self.wte.weight.dtype
        heads = (block.attn.n_head for block in self.h)
        return tuple(nn.KVCache.empty(batch_size, x, slots, width // x, dtype) for x in heads)

    def decode(
        self, input_ids: Array, positions: Array, layout: Layout, cache: Caches | None
    ) -> tuple[Array, Any]:
        x = self.drop(self.wte(input_ids) + self.wpe(positions))
        is_plain = cache is None and layout.documents is None
        x, cache = through_blocks(self.h, x, cache, layout.visible if is_plain else layout)
        return self.ln_f(x), cache

    def next_token_layer(self) -> nn.Linear:
        return self.lm_head

    def empty_caches(self, batch: int, slots: int) -> list[tuple[Array, Array]]:
        """`empty_cache` as bare pairs of keys and values, for `extend`."""
        return [cache[:2] for cache in self.empty_cache(batch, slots)]

    def extend(
        self, input_ids: Array, mask: Array, caches: list[tuple[Array, Array]], start: Array
    ) -> tuple[Array, list[tuple[Array, Array]]]:
        """`features` with bare caches, filled up to slot `start`. `mask` is `(batch, slots)`."""
        slots, start = jnp.arange(mask.shape[1]), jnp.asarray(start)
        whole = [nn.KVCache(*pair, mask & (slots < start)[None], start) for pair in caches]
        own = jnp.asarray(mask)[:, start + slots[: input_ids.shape[1]]]
        x, filled = self.features(input_ids, own, cache=whole)
        return x, [cache[:2] for cache in filled]

    @classmethod
    def from_source(cls, source: Pretrained, num_labels: int | None, **settings: Any) -> Self:
        if num_labels:
            raise ex.ConfigError(
                "GPT2 has no classifier, so it takes no num_labels. Put an nn.Linear on "
                "model.features(input_ids) in a module of your own."
            )
        generation = read_generation_config(source, 50256)
        if lacking := unsupported(generation):
            warn(f"{source.name} sets {lacking} for generation, which generate goes without.")
        eos = generation.pop("eos_token_id", None)
        kept = {k: x for k, x in generation.items() if k in HONOURED and k not in _BY_CALL_ONLY}
        model = cls(**_read_config(source) | {"eos_token_id": eos} | settings)
        return ex.replace(model, {"generation_config": kept}) if kept else model

    def for_reading(self, source: Pretrained) -> tuple[Self, Reading]:
        rename = {r"^transformer\.": ""}
        shapes = dict(zip(renamed(source.tensors, rename)[1], source.tensors.values(), strict=True))
        # transformers stores these weights as (in, out), and ex.save as (out, in).
        first = shapes.get("h.0.attn.c_attn.weight")
        as_saved = first is not None and first.shape == self.h[0].attn.c_attn.weight.shape
        return self, Reading(rename, r"\.attn\.(masked_)?bias$", () if as_saved else _TRANSPOSED)

    def torch_name(self, path: str) -> str:
        return path if path.startswith("lm_head") else f"transformer.{path}"

    def for_writing(self) -> Writing:
        block = self.h[0]
        is_exact = getattr(block.mlp.act, "approximate", None) == "none"
        config = {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": self.vocab_size,
            "n_positions": self.max_positions,
            "n_embd": self.wte.embedding_dim,
            "n_layer": len(self.h),
            "n_head": block.attn.n_head,
            "n_inner": block.mlp.c_fc.out_features,
            "resid_pdrop": block.drop.p,
            "embd_pdrop": self.drop.p,
            "attn_pdrop": block.attn.dropout,
            "layer_norm_epsilon": self.ln_f.eps,
            "activation_function": "gelu" if is_exact else "gelu_new",
            "tie_word_embeddings": "lm_head.weight" not in ex.params(self),
            "eos_token_id": self.eos_token_id,
            "bos_token_id": self.eos_token_id if isinstance(self.eos_token_id, int) else None,
        }
        generation = {"eos_token_id": self.eos_token_id, **(self.generation_config or {})}
        return Writing(config, generation, {"^(?!lm_head)": "transformer."}, _TRANSPOSED)


def _read_config(source: Pretrained) -> dict[str, Any]:
    source.require("model_type", "gpt2")
    source.require("scale_attn_weights", True)
    source.require("is_causal", True, None)
    source.require("scale_attn_by_inverse_layer_idx", False)
    source.require("add_cross_attention", False)
    source.require("pruned_heads", {}, None)

    def size(key: str, alias: str) -> Any:
        return source.get(alias if alias in source.config else key, int)

    return {
        "vocab_size": source.get("vocab_size", int, 50257),
        "n_positions": size("n_positions", "max_position_embeddings"),
        "n_embd": size("n_embd", "hidden_size"),
        "n_layer": size("n_layer", "num_hidden_layers"),
        "n_head": size("n_head", "num_attention_heads"),
        "n_inner": source.get("n_inner", int, None),
        "dropout": source.get("resid_pdrop", float, 0.1),
        "embd_dropout": source.get("embd_pdrop", float, 0.1),
        "attn_dropout": source.get("attn_pdrop", float, 0.1),
        "layer_norm_epsilon": source.get("layer_norm_epsilon", float, 1e-5),
        "gelu_approximation": _GELU_FORMS[source.require("activation_function", *_GELU_FORMS)],
        "tie_word_embeddings": source.require("tie_word_embeddings", True, False),
    }
