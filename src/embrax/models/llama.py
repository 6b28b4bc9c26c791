"""Llama, and the models that differ from it in a few settings: Mistral, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.models import parts
from embrax.models.hub.config import HubConfig
from embrax.models.hub.llama import LlamaFormat
from embrax.models.language import Caches, LanguageModel, Visibility, through_blocks
from embrax.models.rotary import Rotary, rotary, with_base_of
from embrax.models.tokens import check_tokens

_TYPES = "llama", "mistral", "qwen2", "qwen3"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(HubConfig):
    """The defaults are Llama 7B. A `sliding_window` holds in all layers, or by `layer_types`."""

    model_type: str = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rope_parameters: Mapping[str, Any] | None = None
    sliding_window: int | None = None
    layer_types: tuple[str, ...] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float | None = 0.0
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False
    head: str | None = "causal_lm"
    num_labels: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        parts.require_one_of("model_type", self.model_type, _TYPES)
        parts.require_one_of("hidden_act", self.hidden_act, parts.ACTIVATIONS)
        parts.require_one_of("head", self.head, ("causal_lm", "sequence", None))
        if self.num_key_value_heads:
            parts.require_divides(self, "num_key_value_heads", "num_attention_heads")
        for kind in self.layer_types or ():
            parts.require_one_of("layer_types", kind, ("full_attention", "sliding_attention"))
        if len(self.windows) != self.num_hidden_layers:
            raise ex.ConfigError("layer_types must have an entry for each of num_hidden_layers.")
        _ = self.rotary

    def changed(self, settings: Mapping[str, Any]) -> Self:
        if "rope_parameters" in settings:
            rope = with_base_of(self.rope_parameters, settings["rope_parameters"])
            settings = {**settings, "rope_parameters": rope}
        return super().changed(settings)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary(self) -> Rotary:
        return rotary(self.rope_parameters or {}, self.head_size, self.max_position_embeddings)

    @property
    def windows(self) -> list[int | None]:
        kinds = self.layer_types or ["sliding_attention"] * self.num_hidden_layers
        return [self.sliding_window if x == "sliding_attention" else None for x in kinds]


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([half.astype(x.dtype) for half in halves], axis=-1)


class Attention(ex.Module):
    """Causal self-attention with grouped queries and rotary positions."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear
    q_norm: nn.RMSNorm | None
    k_norm: nn.RMSNorm | None
    heads: int
    groups: int
    window: int | None
    dropout: float

    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        width, size, std = config.hidden_size, config.head_size, config.initializer_range
        self.heads, self.window = config.num_attention_heads, window
        self.groups = config.num_key_value_heads or self.heads
        self.dropout = nn.Dropout(config.attention_dropout or 0).p
        bias = config.attention_bias or config.model_type == "qwen2"
        self.q_proj, self.k_proj, self.v_proj = (
            parts.linear(width, count * size, std, bias)
            for count in (self.heads, self.groups, self.groups)
        )
        self.o_proj = parts.linear(self.heads * size, width, std, config.attention_bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(size, config.rms_norm_eps) if config.model_type == "qwen3" else None
            for _ in range(2)
        )

    def __call__(
        self, x: Array, turns: Any, visibility: Visibility, cache: Any
    ) -> tuple[Array, Any]:
        query = parts.split_heads(self.q_proj(x), self.heads)
        key, value = (parts.split_heads(f(x), self.groups) for f in (self.k_proj, self.v_proj))
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = _rotate(query, *turns), _rotate(key, *turns)
        options = parts.dropping(self, self.dropout)
        heads, cache = visibility.attend(query, key, value, cache, window=self.window, **options)
        return self.o_proj(parts.join_heads(heads)), cache


class MLP(ex.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    act_fn: parts.Activation

    def __call__(self, x: Array) -> Array:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Block(ex.Module):
    """Attention and then an MLP, each added to its own input."""

    self_attn: Attention
    mlp: MLP
    input_layernorm: nn.RMSNorm
    post_attention_layernorm: nn.RMSNorm

    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        sizes = (width, inner), (width, inner), (inner, width)
        gate, up, down = (
            parts.linear(*x, config.initializer_range, config.mlp_bias) for x in sizes
        )
        self.self_attn = Attention(config, window)
        self.mlp = MLP(gate, up, down, parts.Activation(config.hidden_act))
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)

    def __call__(self, x: Array, turns: Any, visibility: Visibility, cache: Any = None) -> Any:
        attended, cache = self.self_attn(self.input_layernorm(x), turns, visibility, cache)
        x += attended
        x += self.mlp(self.post_attention_layernorm(x))
        return x if cache is None else (x, cache)


class Decoder(ex.Module):
    embed_tokens: nn.Embedding
    layers: nn.Stack
    norm: nn.RMSNorm

    def __call__(
        self,
        input_ids: Array,
        positions: Array,
        rope: Rotary,
        visibility: Visibility,
        cache: Caches | None,
    ) -> Any:
        x = self.embed_tokens(input_ids)
        x, cache = through_blocks(self.layers, x, cache, rope.turns(positions, x), visibility)
        return self.norm(x), cache


class Llama(LanguageModel):
    """Gives the logits of the next token, or with another `head` class logits or hidden states.

    `settings` are the fields of `LlamaConfig`. With `remat`, the backward pass computes each block
    again instead of keeping its activations.

    Shapes: `(..., tokens) -> (..., tokens, vocab_size)`.

    >>> ex.num_params(Llama(num_hidden_layers=1))
    464531456
    """

    hub_format = LlamaFormat()
    config_type = LlamaConfig
    model_types: ClassVar[tuple[str, ...]] = _TYPES
    classifiers: ClassVar[tuple[str, ...]] = ("score",)
    tensor_rules: ClassVar[dict[str, int]] = {
        **dict.fromkeys(
            ("*.[qkv]_proj", "*.gate_proj", "*.up_proj", "*.embed_tokens", "lm_head"), 0
        ),
        **dict.fromkeys(("*.o_proj.weight", "*.down_proj.weight"), 1),
    }

    model: Decoder
    lm_head: nn.Linear | None
    score: nn.Linear | None
    config: LlamaConfig
    generation_config: Mapping[str, Any] | None

    def __init__(
        self, config: LlamaConfig | None = None, *, remat: bool = False, **settings: Any
    ) -> None:
        self.config = config = (config or LlamaConfig()).changed(settings)
        width, std = config.hidden_size, config.initializer_range
        self.model = Decoder(
            parts.embedding(config.vocab_size, width, std, config.pad_token_id),
            nn.Stack((Block(config, window) for window in config.windows), remat=remat),
            nn.RMSNorm(width, config.rms_norm_eps),
        )
        self.lm_head = self.score = self.generation_config = None
        if config.head == "sequence":
            self.score = parts.linear(width, config.num_labels, std, bias=False)
        elif config.head == "causal_lm":
            self.lm_head = parts.linear(width, config.vocab_size, std, bias=False)
            if config.tie_word_embeddings:
                ex.tie(self, "lm_head.weight", to="model.embed_tokens.weight")

    @property
    def vocab_size(self) -> int:
        return parts.rows_of(self.model.embed_tokens, self.config.vocab_size)

    @property
    def max_positions(self) -> int:
        return self.config.rotary.context

    def empty_cache(self, batch_size: int, slots: int) -> Caches:
        size, dtype = self.config.head_size, self.working_dtype()
        groups = (block.self_attn.groups for block in self.model.layers)
        return tuple(nn.KVCache.empty(batch_size, x, slots, size, dtype) for x in groups)

    def decode(
        self, input_ids: Array, positions: Array, visibility: Visibility, cache: Caches | None
    ) -> Any:
        return self.model(input_ids, positions, self.config.rotary, visibility, cache)

    def next_token_layer(self) -> nn.Linear:
        if self.lm_head is None:
            raise ex.ConfigError("This model has no lm_head. Load it with head='causal_lm'.")
        return self.lm_head

    def other_output(
        self, features: Array, input_ids: Array, attention_mask: Array | None
    ) -> Array:
        """A classifier reads each row's last token that is not padding."""
        if self.score is None:
            return features
        ids, mask = check_tokens(input_ids, attention_mask)
        is_token = (
            (ids != self.config.pad_token_id) if self.config.pad_token_id is not None else True
        )
        is_token = jnp.broadcast_to(is_token & (True if mask is None else mask), ids.shape)
        last = jnp.where(is_token, jnp.indices(ids.shape)[-1], 0).max(-1)
        return self.score(jnp.take_along_axis(features, last[..., None, None], -2)[..., 0, :])
