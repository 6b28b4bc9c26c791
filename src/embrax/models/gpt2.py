"""The GPT-2 language model, with the names that transformers gives its layers."""

import contextlib
import math
import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import embrax as ex
from embrax import nn
from embrax.models.generation import Cache, check_tokens, generate, positions_of
from embrax.models.pretrained import Pretrained, prepare, unwrapping
from embrax.nn import functional as F

_STD = 0.02
_GELU_FORMS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}


def _linear(inputs: int, outputs: int, std: float = _STD) -> nn.Linear:
    weight = ex.lazy((outputs, inputs), nn.init.normal(std=std))
    bias = ex.lazy((outputs,), nn.init.zeros())
    return ex.replace(nn.Linear(inputs, outputs), {"weight": weight, "bias": bias})


def _embedding(rows: int, width: int) -> nn.Embedding:
    weight = ex.lazy((rows, width), nn.init.normal(std=_STD))
    return ex.replace(nn.Embedding(rows, width), {"weight": weight})


class Attention(ex.Module):
    """Causal self-attention. Shapes: `(..., tokens, width) -> (..., tokens, width)`."""

    c_attn: nn.Linear
    c_proj: nn.Linear
    n_head: int
    dropout: float

    def __call__(self, x: Array, visible: Array | None) -> Array:
        rate = self.dropout if self.training else 0.0
        rng = ex.next_key(self) if rate else None
        query, key, value = self._split(x)
        heads = F.scaled_dot_product_attention(query, key, value, visible, rate, True, rng=rng)
        return self._join(heads)

    def extend(self, x: Array, visible: Array, cache: Cache, start: Array) -> tuple[Array, Cache]:
        """Puts the keys and values of `x` in the cache from slot `start`, and attends to it."""
        query, *new = self._split(x)
        key, value = (
            jax.lax.dynamic_update_slice_in_dim(old, part.astype(old.dtype), start, axis=2)
            for old, part in zip(cache, new, strict=True)
        )
        return self._join(F.scaled_dot_product_attention(query, key, value, visible)), (key, value)

    def _split(self, x: Array) -> list[Array]:
        shape = (*x.shape[:-1], self.n_head, x.shape[-1] // self.n_head)
        return [part.reshape(shape).swapaxes(-2, -3) for part in jnp.split(self.c_attn(x), 3, -1)]

    def _join(self, heads: Array) -> Array:
        return self.c_proj(jax.lax.collapse(heads.swapaxes(-2, -3), -2))


class Block(ex.Module):
    """Attention and then an MLP, each added to its own input."""

    ln_1: nn.LayerNorm
    attn: Attention
    ln_2: nn.LayerNorm
    mlp: nn.Sequential
    drop: nn.Dropout

    def __call__(self, x: Array, visible: Array | None = None) -> Array:
        return self._feed_forward(x + self.drop(self.attn(self.ln_1(x), visible)))

    def extend(self, x: Array, visible: Array, cache: Cache, start: Array) -> tuple[Array, Cache]:
        attended, cache = self.attn.extend(self.ln_1(x), visible, cache, start)
        return self._feed_forward(x + self.drop(attended)), cache

    def _feed_forward(self, x: Array) -> Array:
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(ex.Module):
    """Gives the logits of the next token at each position. The defaults are GPT-2 small.

    `dropout` is the rate on the residual branches, and elsewhere unless `embd_dropout` or
    `attn_dropout` is given. `attention_mask` is 1 at tokens and 0 at padding, which may be on
    either side: positions count tokens only.

    Shapes: `(..., tokens) -> (..., tokens, vocab_size)`.

    >>> ex.num_params(GPT2())
    124439808
    """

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
            qkv, out = _linear(n_embd, 3 * n_embd), _linear(n_embd, n_embd, residual_std)
            mlp = {
                "c_fc": _linear(n_embd, inner),
                "act": nn.GELU(gelu_approximation),
                "c_proj": _linear(inner, n_embd, residual_std),
            }
            return Block(
                ln_1=nn.LayerNorm(n_embd, layer_norm_epsilon),
                attn=Attention(qkv, out, n_head, attn_rate),
                ln_2=nn.LayerNorm(n_embd, layer_norm_epsilon),
                mlp=nn.Sequential(mlp),
                drop=nn.Dropout(dropout),
            )

        self.wte, self.wpe = _embedding(vocab_size, n_embd), _embedding(n_positions, n_embd)
        self.drop = nn.Dropout(dropout if embd_dropout is None else embd_dropout)
        self.h = nn.Stack(block() for _ in range(n_layer))
        self.ln_f = nn.LayerNorm(n_embd, layer_norm_epsilon)
        self.lm_head = ex.replace(_linear(n_embd, vocab_size), {"bias": None})
        self.eos_token_id = eos_token_id
        if tie_word_embeddings:
            ex.tie(self, "lm_head.weight", to="wte.weight")

    def features(self, input_ids: Array, attention_mask: Array | None = None) -> Array:
        """What the head sees. Shapes: `(..., tokens) -> (..., tokens, n_embd)`."""
        input_ids, mask = check_tokens(input_ids, attention_mask)
        length, limit = input_ids.shape[-1], self.wpe.weight.shape[0]
        if length > limit:
            raise ex.ShapeError(f"The model takes {limit} tokens at most, but got {length}.")
        positions = jnp.arange(length) if mask is None else positions_of(mask)
        visible = None if mask is None else mask[..., None, None, :]
        x = self.drop(self.wte(input_ids) + self.wpe(positions))
        return self.ln_f(self.h(x, visible))

    def __call__(self, input_ids: Array, attention_mask: Array | None = None) -> Array:
        return self.lm_head(self.features(input_ids, attention_mask))

    @overload
    def loss(  # type: ignore[overload-overlap]
        self,
        input_ids: Array,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        *,
        reduction: Literal["weighted"],
    ) -> ex.Mean: ...
    @overload
    def loss(
        self,
        input_ids: Array,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        *,
        reduction: str = "mean",
    ) -> Array: ...
    def loss(
        self,
        input_ids: Array,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        *,
        reduction: str = "mean",
    ) -> Array | ex.Mean:
        """The cross-entropy of each token given those before it, without holding all the logits.

        `labels` are aligned with `input_ids`, and default to them. Padding and labels of -100 do
        not count.
        """
        input_ids, mask = check_tokens(input_ids, attention_mask)
        labels = input_ids if labels is None else check_tokens(labels, None)[0]
        if labels.shape != input_ids.shape or labels.shape[-1] < 2:
            raise ex.ShapeError(
                "input_ids and labels must have one shape, with two tokens or more, "
                f"but got {input_ids.shape} and {labels.shape}."
            )
        target = labels[..., 1:]
        if mask is not None:
            target = jnp.where(mask[..., 1:] & mask[..., :-1], target.astype(jnp.int32), -100)
        # Nothing follows the last token. It is left in where that keeps a round length round.
        length = input_ids.shape[-1]
        spare = int(length % 8 == 0 and length <= self.wpe.weight.shape[0])
        end = length - 1 + spare
        if spare:
            widths = [(0, 0)] * (target.ndim - 1) + [(0, 1)]
            pad: Any = jnp.pad if isinstance(target, jax.Array) else np.pad
            target = pad(target.astype(jnp.int32), widths, constant_values=-100)
        x = self.features(input_ids[..., :end], None if mask is None else mask[..., :end])
        head = self.lm_head
        # Autocast makes the loss of a half-precision model float32.
        with ex.autocast(x.dtype) if x.dtype.itemsize == 2 else contextlib.nullcontext():
            loss = F.linear_cross_entropy(
                x, head.weight, target, linear_bias=head.bias, reduction=reduction
            )
        return loss[..., : length - 1] if reduction == "none" else loss

    def generate(
        self,
        input_ids: Array,
        max_new_tokens: int = 20,
        *,
        attention_mask: Array | None = None,
        rng: Array | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        stop_at_eos: bool = True,
    ) -> Array:
        """The prompts followed by new tokens: the likeliest ones, or samples if `rng` is given.

        A row that reaches an `eos_token_id` is filled with the first. There is no dropout. Lengths
        are rounded up to a multiple of 64 inside, so nearby ones share one compiled program.

        Shapes: `(..., tokens) -> (..., tokens + max_new_tokens)`.
        """
        eos = self.eos_token_id if stop_at_eos else None
        return generate(
            self.eval(), input_ids, attention_mask, max_new_tokens, rng, temperature, top_k, eos
        )

    def empty_caches(self, batch: int, slots: int) -> list[Cache]:
        """For each block, room for the keys and values of `slots` tokens."""
        width, dtype = self.wte.embedding_dim, self.wte.weight.dtype
        shapes = [(batch, x.attn.n_head, slots, width // x.attn.n_head) for x in self.h]
        return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for shape in shapes]

    def extend(
        self, input_ids: Array, mask: Array, caches: list[Cache], start: Array
    ) -> tuple[Array, list[Cache]]:
        """The features of tokens that fill the caches from slot `start`, and the new caches.

        Shapes: `input_ids` is `(batch, tokens)`. `mask` is `(batch, slots)`, false at padding.
        """
        slots = start + jnp.arange(input_ids.shape[1])
        visible = mask[:, None, None, :] & (jnp.arange(mask.shape[1]) <= slots[:, None])
        x = self.drop(self.wte(input_ids) + self.wpe(positions_of(mask)[:, slots]))
        filled = []
        for block, cache in zip(self.h, caches, strict=True):
            x, cache = block.extend(x, visible, cache, start)
            filled.append(cache)
        return self.ln_f(x), filled

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        device: Any = None,
        revision: str | None = None,
    ) -> Self:
        """A GPT-2 of transformers, from the Hub or a folder, in eval mode."""
        source = Pretrained(name_or_folder, revision)
        model = prepare(cls(**_read_config(source)), dtype, device)
        weights = source.weights()
        tensors = ex.list_tensors(weights)
        rename = unwrapping(tensors, "transformer")
        shapes = {re.sub(next(iter(rename), "^"), "", key): x.shape for key, x in tensors.items()}
        masks = [key for key in shapes if key.endswith((".attn.bias", ".attn.masked_bias"))]
        # transformers stores these weights as (in, out), and ex.save as (out, in).
        as_saved = shapes.get("h.0.attn.c_attn.weight") == model.h[0].attn.c_attn.weight.shape
        transpose = [] if as_saved else ["h.*.c_*.weight"]
        return ex.load(model, weights, rename=rename, ignore=masks, transpose=transpose)


def _read_config(source: Pretrained) -> dict[str, Any]:
    source.require("model_type", "gpt2")
    source.require("scale_attn_weights", True)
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
        "dropout": source.get("resid_pdrop", int | float, 0.1),
        "embd_dropout": source.get("embd_pdrop", int | float, 0.1),
        "attn_dropout": source.get("attn_pdrop", int | float, 0.1),
        "layer_norm_epsilon": source.get("layer_norm_epsilon", int | float, 1e-5),
        "gelu_approximation": _GELU_FORMS[source.require("activation_function", *_GELU_FORMS)],
        "tie_word_embeddings": source.require("tie_word_embeddings", True, False),
        "eos_token_id": _stop_tokens(source),
    }


def _stop_tokens(source: Pretrained) -> int | list[int] | None:
    """As transformers reads them: a `generation_config.json` overrules the model's."""
    own = source.generation_config()
    tokens = source.config.get("eos_token_id", 50256) if own is None else own.get("eos_token_id")
    listed = tokens if isinstance(tokens, list) else [tokens]
    if tokens is not None and not all(type(token) is int for token in listed):
        raise ex.ConfigError(
            f"{source.name} gives 'eos_token_id' as {tokens!r}, but it must be int, or a list."
        )
    return tokens if listed else None
