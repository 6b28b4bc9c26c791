"""What every model does that predicts the next token: its logits, its loss, and generation."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax import nn
from embrax.models.generation.decoder import generate
from embrax.models.hub.model import HubModel
from embrax.models.tokens import alongside, check_tokens, documents_of, positions_of, require_room
from embrax.nn import functional as F

Caches: TypeAlias = Sequence[nn.KVCache]


class Layout(NamedTuple):
    """Which places of a batch hold tokens, and the document of each."""

    mask: Array | None = None
    documents: Array | None = None

    @property
    def visible(self) -> Array | None:
        """The mask, for attention's scores."""
        return None if self.mask is None else self.mask[..., None, None, :]

    def attend(
        self, query: Array, key: Array, value: Array, cache: nn.KVCache | None, **options: Any
    ) -> tuple[Array, Any]:
        """Causal attention within each document, and the cache with the new tokens."""
        if cache is not None:
            return cache.attend(query, key, value, self.mask, **options)
        options |= {"is_causal": True, "enable_gqa": True, "segment_ids": self.documents}
        return F.scaled_dot_product_attention(query, key, value, self.visible, **options), None


def through_blocks(blocks: nn.Stack, x: Array, cache: Caches | None, *args: Any) -> Any:
    """`x` after all blocks, and their new caches. With `cache=`, a block gives back both."""
    if cache is None:
        return blocks(x, *args), None
    filled = []
    # Held apart, each block's cache is written in place. XLA would copy the slices of a stack.
    for block, own in zip(blocks, cache, strict=True):
        x, own = block(x, *args, cache=own)
        filled.append(own)
    return x, tuple(filled)


class LanguageModel(HubModel):
    """Gives the logits of the next token at each position.

    `attention_mask` is 1 at tokens and 0 at padding, which may be on either side: positions count
    tokens only. In `segment_ids`, each run of one id is a document, which sees no other and
    counts its positions from 0. With `cache=`, from `empty_cache`, a call goes on from the tokens
    in it, and returns the new cache too.
    """

    @property
    def max_positions(self) -> int:
        raise NotImplementedError

    def empty_cache(self, batch_size: int, slots: int) -> Caches:
        """For each block, room for the keys and values of `slots` tokens."""
        raise NotImplementedError

    def decode(
        self, input_ids: Array, positions: Array, layout: Layout, cache: Caches | None
    ) -> tuple[Array, Any]:
        """The features of checked tokens, and the new cache."""
        raise NotImplementedError

    def next_token_layer(self) -> nn.Linear:
        raise NotImplementedError

    @overload
    def features(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
    ) -> Array: ...
    @overload
    def features(
        self, input_ids: Array, attention_mask: Array | None = None, *, cache: Caches
    ) -> tuple[Array, Caches]: ...
    def features(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
        cache: Caches | None = None,
    ) -> Any:
        """What the head sees. Shapes: `(..., tokens) -> (..., tokens, width)`."""
        ids, mask = check_tokens(input_ids, attention_mask)
        length, documents = ids.shape[-1], None
        if cache is not None:
            if segment_ids is not None or ids.ndim != 2:
                raise ex.ShapeError(
                    "With a cache, input_ids must be (batch, tokens), with one document in each "
                    f"row and no segment_ids, but got shape {ids.shape}."
                )
            return self.decode(ids, cache[0].positions(length, mask), Layout(mask), cache)
        if segment_ids is None:
            require_room(length, self.max_positions)
            positions = jnp.arange(length) if mask is None else positions_of(mask)
        else:
            documents = documents_of(alongside(ids, segment_ids, "segment_ids"))
            positions = positions_of(jnp.ones(ids.shape, bool) if mask is None else mask, documents)
        return self.decode(ids, positions, Layout(mask, documents), None)[0]

    @overload
    def __call__(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
    ) -> Array: ...
    @overload
    def __call__(
        self, input_ids: Array, attention_mask: Array | None = None, *, cache: Caches
    ) -> tuple[Array, Caches]: ...
    def __call__(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
        cache: Caches | None = None,
    ) -> Any:
        given = {"segment_ids": segment_ids, "cache": cache}
        options: Any = {name: x for name, x in given.items() if x is not None}
        features = self.features(input_ids, attention_mask, **options)
        if cache is None:
            return self.logits(features, input_ids, attention_mask)
        return self.next_token_layer()(features[0]), features[1]

    def call_with_cache(self, input_ids: Array, attention_mask: Array, cache: Caches) -> Any:
        """What `generate` calls. It passes over a subclass's methods if they take no cache."""
        formal = (inspect.signature(x).parameters for x in (self.__call__, self.features))
        if all("cache" in x or any(p.kind == p.VAR_KEYWORD for p in x.values()) for x in formal):
            return self(input_ids, attention_mask, cache=cache)
        features, cache = LanguageModel.features(self, input_ids, attention_mask, cache=cache)
        return self.next_token_layer()(features), cache

    def logits(self, features: Array, input_ids: Array, attention_mask: Array | None) -> Array:
        return self.next_token_layer()(features)

    @overload
    def loss(  # type: ignore[overload-overlap]
        self,
        input_ids: Array,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
        reduction: Literal["weighted"],
    ) -> ex.Mean: ...
    @overload
    def loss(
        self,
        input_ids: Array,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
        reduction: str = "mean",
    ) -> Array: ...
    def loss(
        self,
        input_ids: Array,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
        reduction: str = "mean",
    ) -> Array | ex.Mean:
        """The cross-entropy of each token given those before it, without holding all the logits.

        `labels` are aligned with `input_ids`, and default to them. Padding, labels of -100 and each
        document's first token do not count.
        """
        head = self.next_token_layer()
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
        spare = int(length % 8 == 0 and length <= self.max_positions)
        end, options = length - 1 + spare, {}
        if segment_ids is not None:
            ids = alongside(input_ids, segment_ids, "segment_ids")
            target = jnp.where(ids[..., 1:] == ids[..., :-1], target.astype(jnp.int32), -100)
            options["segment_ids"] = ids[..., :end]
        if spare:
            widths = [(0, 0)] * (target.ndim - 1) + [(0, 1)]
            pad: Any = jnp.pad if isinstance(target, jax.Array) else np.pad
            target = pad(target.astype(jnp.int32), widths, constant_values=-100)
        mask = None if mask is None else mask[..., :end]
        x = self.features(input_ids[..., :end], mask, **options)
        # Autocast makes the loss of a half-precision model float32.
        with ex.autocast(x.dtype) if x.dtype.itemsize == 2 else contextlib.nullcontext():
            loss = F.linear_cross_entropy(
                x, head.weight, target, linear_bias=head.bias, reduction=reduction
            )
        return loss[..., : length - 1] if reduction == "none" else loss

    generate = generate
