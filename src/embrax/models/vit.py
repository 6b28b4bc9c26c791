"""The Vision Transformer."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.models import parts
from embrax.models.hub.config import HubConfig
from embrax.models.hub.model import HubModel
from embrax.models.hub.vit import ViTFormat
from embrax.nn import functional as F


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(HubConfig):
    """The defaults are ViT-base with patches of 16 pixels, without a head."""

    model_type: str = "vit"
    image_size: int | tuple[int, ...] = 224
    patch_size: int | tuple[int, ...] = 16
    num_channels: int = 3
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    head_dim: int | None = None
    hidden_act: str = "gelu"
    qkv_bias: bool = True
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    pooler_output_size: int | None = None
    pooler_act: str = "tanh"
    head: str | None = None
    num_labels: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hidden_act", "pooler_act"):
            parts.require_one_of(name, getattr(self, name), parts.ACTIVATIONS)
        parts.require_one_of("head", self.head, ("image", None))


def _pair(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else size


class Embeddings(ex.Module):
    """A class token, and a token for each patch. Shapes: `(N, C, H, W) -> (N, tokens, width)`."""

    cls_token: Array = ex.param()
    position_embeddings: Array = ex.param()
    patch_embeddings: nn.Sequential
    dropout: nn.Dropout
    image_size: tuple[int, ...]
    grid: tuple[int, ...]

    def __init__(self, config: ViTConfig) -> None:
        width, patch = config.hidden_size, _pair(config.patch_size)
        self.image_size = _pair(config.image_size)
        self.grid = tuple(x // y for x, y in zip(self.image_size, patch, strict=True))
        draw = nn.init.trunc_normal(std=config.initializer_range)
        self.cls_token = ex.lazy((1, 1, width), draw)
        self.position_embeddings = ex.lazy((1, 1 + self.grid[0] * self.grid[1], width), draw)
        projection = nn.Conv2d(config.num_channels, width, patch, patch)
        projection = parts.drawn_normal(projection, config.initializer_range)
        self.patch_embeddings = nn.Sequential({"projection": projection})
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def __call__(self, images: Array, interpolate: bool) -> Array:
        if images.shape[2:] != self.image_size and not interpolate:
            raise ex.ShapeError(
                f"The model takes images of {self.image_size} pixels, but got {images.shape[2:]}. "
                "Resize them, or pass interpolate_pos_encoding=True."
            )
        patches = self.patch_embeddings(images.astype(self.cls_token.dtype))
        first, rest = jnp.split(self.position_embeddings, [1], axis=1)
        grid = rest.swapaxes(1, 2).reshape(1, -1, *self.grid)
        if patches.shape[2:] != self.grid:
            grid = F.interpolate(grid, patches.shape[2:], mode="bicubic", align_corners=False)
        tokens = jax.lax.collapse(patches + grid, 2).swapaxes(1, 2)
        first = jnp.broadcast_to(self.cls_token + first, (images.shape[0], 1, tokens.shape[2]))
        return self.dropout(jnp.concatenate([first, tokens], axis=1))


class Block(ex.Module):
    """Attention and then an MLP, each added to its own input."""

    attention: nn.Sequential
    intermediate: nn.Sequential
    output: nn.Sequential
    layernorm_before: nn.LayerNorm
    layernorm_after: nn.LayerNorm

    def __init__(self, config: ViTConfig) -> None:
        width, heads, std = config.hidden_size, config.num_attention_heads, config.initializer_range
        joined = heads * (config.head_dim or width // heads)

        def output(inputs: int) -> nn.Sequential:
            dropout = nn.Dropout(config.hidden_dropout_prob)
            return nn.Sequential({"dense": parts.linear(inputs, width, std), "dropout": dropout})

        query, key, value = (parts.linear(width, joined, std, config.qkv_bias) for _ in range(3))
        rate = nn.Dropout(config.attention_probs_dropout_prob).p
        attention = parts.SelfAttention(query, key, value, heads, rate)
        self.attention = nn.Sequential({"attention": attention, "output": output(joined)})
        dense = parts.linear(width, config.intermediate_size, std)
        activation = parts.Activation(config.hidden_act)
        self.intermediate = nn.Sequential({"dense": dense, "activation": activation})
        self.output = output(config.intermediate_size)
        self.layernorm_before = nn.LayerNorm(width, config.layer_norm_eps)
        self.layernorm_after = nn.LayerNorm(width, config.layer_norm_eps)

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.layernorm_before(x))
        return x + self.output(self.intermediate(self.layernorm_after(x)))


class ViT(HubModel):
    """Gives hidden states, or with `head="image"` class logits. `settings` are `ViTConfig`'s.

    With a head, the rest of the model is under `vit`, as in transformers' files.

    Shapes: `(batch, channels, height, width) -> (batch, 1 + patches, hidden_size)`, or
    `(batch, num_labels)`.

    >>> ex.num_params(ViT(head="image", num_labels=1000))
    86567656
    """

    hub_format = ViTFormat()
    config_type = ViTConfig
    model_types: ClassVar[tuple[str, ...]] = ("vit",)
    classifiers: ClassVar[tuple[str, ...]] = ("classifier",)
    tensor_rules: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("*.attention.attention", "*.intermediate"), 0),
        "*.output.dense.weight": 1,
    }

    config: ViTConfig
    embeddings: Embeddings | None = None
    encoder: nn.ModuleDict | None = None
    layernorm: nn.LayerNorm | None = None
    pooler: nn.Sequential | None = None
    vit: Any = None
    classifier: nn.Linear | None = None

    def __init__(
        self, config: ViTConfig | None = None, *, remat: bool = False, **settings: Any
    ) -> None:
        self.config = config = (config or ViTConfig()).changed(settings)
        width, std = config.hidden_size, config.initializer_range
        if config.head:
            self.vit = ex.replace(ViT(config, remat=remat, head=None), {"pooler": None})
            self.classifier = parts.linear(width, config.num_labels, std)
            return
        blocks = nn.Stack((Block(config) for _ in range(config.num_hidden_layers)), remat=remat)
        self.embeddings, self.encoder = Embeddings(config), nn.ModuleDict({"layer": blocks})
        self.layernorm = nn.LayerNorm(width, config.layer_norm_eps)
        dense = parts.linear(width, config.pooler_output_size or width, std)
        self.pooler = nn.Sequential(
            {"dense": dense, "activation": parts.Activation(config.pooler_act)}
        )

    def features(self, pixel_values: Array, *, interpolate_pos_encoding: bool = False) -> Array:
        """The last hidden states, the class token's first."""
        body: Any = self.vit or self
        images = pixel_values if isinstance(pixel_values, Array) else jnp.array(pixel_values)
        if images.ndim != 4 or not jnp.issubdtype(images.dtype, jnp.floating):
            raise ex.ShapeError(
                "pixel_values must be floating and (batch, channels, height, width), but got "
                f"{images.dtype} {images.shape}. Scale and normalise pixels first."
            )
        x = body.encoder["layer"](body.embeddings(images, interpolate_pos_encoding))
        return body.layernorm(x)  # type: ignore[no-any-return]

    def pool(self, features: Array) -> Array:
        """transformers' `pooler_output`. Shapes: `(batch, tokens, width) -> (batch, outputs)`."""
        if self.pooler is None:
            raise ex.ConfigError("This model has no pooler. Take features[:, 0], or a mean.")
        return self.pooler(features[:, 0])

    def __call__(self, pixel_values: Array, *, interpolate_pos_encoding: bool = False) -> Array:
        x = self.features(pixel_values, interpolate_pos_encoding=interpolate_pos_encoding)
        return x if self.classifier is None else self.classifier(x[:, 0])
