"""The GPT-2 language model, with the names that transformers gives its layers."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.models import parts
from embrax.models.hub.config import HubConfig
from embrax.models.hub.gpt2 import GPT2Format, layout_with_config
from embrax.models.language import Caches, LanguageModel, Visibility, through_blocks

_SIZES = "vocab_size", "n_positions", "n_embd", "n_layer", "n_head"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(HubConfig):
    """The defaults are GPT-2 small, without its special tokens."""

    gelu_forms: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "tanh"),
        "gelu": "none",
    }

    model_type: str = "gpt2"
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        parts.require_one_of("model_type", self.model_type, ("gpt2",))
        parts.require_one_of("activation_function", self.activation_function, self.gelu_forms)
        parts.require_divides(self, "n_head", "n_embd")

    @staticmethod
    def spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings with fields in place of the shorthands that `GPT2` takes."""
        rest, fields = dict(settings), dict[str, Any]()
        for short, names in {
            "dropout": ("resid_pdrop", "embd_pdrop", "attn_pdrop"),
            "embd_dropout": ("embd_pdrop",),
            "attn_dropout": ("attn_pdrop",),
        }.items():
            if (rate := rest.pop(short, None)) is not None:
                fields |= dict.fromkeys(names, rate)
        if (form := rest.pop("gelu_approximation", None)) is not None:
            parts.require_one_of("gelu_approximation", form, ("tanh", "none"))
            fields["activation_function"] = "gelu_new" if form == "tanh" else "gelu"
        return fields | rest

    def changed(self, settings: Mapping[str, Any]) -> Self:
        return super().changed(self.spelled_out(settings))


class Attention(ex.Module):
    """Causal self-attention. Shapes: `(..., tokens, width) -> (..., tokens, width)`."""

    c_attn: nn.Linear
    c_proj: nn.Linear
    n_head: int
    dropout: float

    def __call__(self, x: Array, visibility: Visibility, cache: Any) -> tuple[Array, Any]:
        query, key, value = (
            parts.split_heads(y, self.n_head) for y in jnp.split(self.c_attn(x), 3, -1)
        )
        options = parts.dropping(self, self.dropout)
        heads, cache = visibility.attend(query, key, value, cache, **options)
        return self.c_proj(parts.join_heads(heads)), cache


class Block(ex.Module):
    """Attention and then an MLP, each added to its own input."""

    ln_1: nn.LayerNorm
    attn: Attention
    ln_2: nn.LayerNorm
    mlp: nn.Sequential
    drop: nn.Dropout

    def __init__(self, config: GPT2Config) -> None:
        width, std = config.n_embd, config.initializer_range
        inner = config.n_inner or 4 * width
        # Each block adds two branches to the residual stream, whose variance should not grow.
        residual_std = std / math.sqrt(2 * config.n_layer)
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, config.layer_norm_epsilon) for _ in range(2))
        qkv, out = parts.linear(width, 3 * width, std), parts.linear(width, width, residual_std)
        self.attn = Attention(qkv, out, config.n_head, nn.Dropout(config.attn_pdrop).p)
        mlp = {
            "c_fc": parts.linear(width, inner, std),
            "act": nn.GELU(config.gelu_forms[config.activation_function]),
            "c_proj": parts.linear(inner, width, residual_std),
        }
        self.mlp, self.drop = nn.Sequential(mlp), nn.Dropout(config.resid_pdrop)

    def __call__(self, x: Array, visibility: Visibility, cache: Any = None) -> Any:
        attended, cache = self.attn(self.ln_1(x), visibility, cache)
        x += self.drop(attended)
        x += self.drop(self.mlp(self.ln_2(x)))
        return x if cache is None else (x, cache)


class GPT2(LanguageModel):
    """Gives the logits of the next token at each position. The defaults are GPT-2 small.

    `settings` are the fields of `GPT2Config`. In place of a config, `vocab_size`, `n_positions`,
    `n_embd`, `n_layer` and `n_head` may be given in that order. `dropout` sets all three rates,
    unless `embd_dropout` or `attn_dropout` is given. With `remat`, the backward pass computes each
    block again instead of keeping its activations.

    Shapes: `(..., tokens) -> (..., tokens, vocab_size)`.

    >>> ex.num_params(GPT2())
    124439808
    """

    hub_format = GPT2Format()
    config_type = GPT2Config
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
    config: GPT2Config
    generation_config: Mapping[str, Any] | None

    def __init__(
        self,
        config: GPT2Config | int | None = None,
        *sizes: int,
        remat: bool = False,
        **settings: Any,
    ) -> None:
        if sizes or not isinstance(config, HubConfig | None):
            given = dict(zip(_SIZES, (config, *sizes), strict=False))
            if len(sizes) >= len(_SIZES) or given.keys() & settings.keys():
                raise ex.ConfigError(f"GPT2 takes {', '.join(_SIZES)} in that order, each once.")
            config, settings = None, given | settings
        self.config = config = (config or GPT2Config()).changed(settings)
        width, std = config.n_embd, config.initializer_range
        self.wte = parts.embedding(config.vocab_size, width, std)
        self.wpe = parts.embedding(config.n_positions, width, std)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.Stack((Block(config) for _ in range(config.n_layer)), remat=remat)
        self.ln_f = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.lm_head = parts.linear(width, config.vocab_size, std, bias=False)
        self.generation_config = None
        if config.tie_word_embeddings:
            ex.tie(self, "lm_head.weight", to="wte.weight")

    @property
    def vocab_size(self) -> int:
        return parts.rows_of(self.wte, self.config.vocab_size)

    @property
    def max_positions(self) -> int:
        return parts.rows_of(self.wpe, self.config.n_positions)

    def empty_cache(self, batch_size: int, slots: int) -> Caches:
        width, dtype = self.config.n_embd, self.working_dtype()
        heads = (block.attn.n_head for block in self.h)
        return tuple(nn.KVCache.empty(batch_size, x, slots, width // x, dtype) for x in heads)

    def decode(
        self, input_ids: Array, positions: Array, visibility: Visibility, cache: Caches | None
    ) -> tuple[Array, Any]:
        x = self.drop(self.wte(input_ids) + self.wpe(positions))
        x, cache = through_blocks(self.h, x, cache, visibility)
        return self.ln_f(x), cache

    def next_token_layer(self) -> nn.Linear:
        return self.lm_head

    def __setstate__(self, state: Any) -> None:
        if "_layout" in state and "config" not in state["_layout"].statics:
            self.__dict__.update(state)
            state = state | {"_layout": layout_with_config(self, state["_layout"])}
        super().__setstate__(state)
