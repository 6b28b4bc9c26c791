"""What every model does that predicts the next token: its logits, its loss, and generation."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import embrax as ex
from embrax import nn
from embrax.core.forward.faults import require_valid
from embrax.core.symbolic import is_symbolic, surely_exceeds
from embrax.models.generation.decoder import generate, stream
from embrax.models.hub.model import HubModel
from embrax.models.next_token import IGNORED, loss_of_head, loss_of_logits
from embrax.models.tokens import (
    alongside,
    check_tokens,
    documents_of,
    is_traced,
    latest_token,
    positions_of,
    require_method,
    require_room,
    takes,
)
from embrax.nn import functional as F

Caches: TypeAlias = Sequence[nn.KVCache]


class Visibility(NamedTuple):
    """Which places of a batch hold tokens, and the document of each."""

    mask: Array | None = None
    documents: Array | None = None

    def attend(
        self, query: Array, key: Array, value: Array, cache: nn.KVCache | None, **options: Any
    ) -> tuple[Array, Any]:
        """Causal attention within each document, and the cache with the new tokens."""
        if cache is not None:
            return cache.attend(query, key, value, self.mask, **options)
        (mask, documents), order = self, None
        window = options.get("window")
        if mask is not None and window and not surely_exceeds(window + 1, mask.shape[-1]):
            # A window counts tokens and the kernels count places, so the padding goes to the end.
            order = jnp.argsort(
                ~mask & (jnp.asarray(mask.shape[-1]) > window), axis=-1, stable=True
            )
            query, key, value = (_in_order(x, order) for x in (query, key, value))
            mask = jnp.take_along_axis(mask, order, -1)
            documents = None if documents is None else jnp.take_along_axis(documents, order, -1)
        visible = None if mask is None else mask[..., None, None, :]
        options |= {"is_causal": True, "enable_gqa": True, "segment_ids": documents}
        heads = F.scaled_dot_product_attention(query, key, value, visible, **options)
        return heads if order is None else _in_order(heads, jnp.argsort(order, axis=-1)), None


def _in_order(heads: Array, order: Array) -> Array:
    return jnp.take_along_axis(heads, order[..., None, :, None], -2)


def through_blocks(blocks: nn.Stack, x: Array, cache: Caches | None, *args: Any) -> Any:
    """`x` after all blocks, and their new caches. With `cache=`, a block gives back both."""
    if cache is None:
        return blocks(x, *args), None
    # Held apart, each block's cache is written in place. XLA would copy the slices of a stack.
    x, filled = blocks.with_caches(x, cache, *args)
    return x, tuple(filled)


class LanguageModel(HubModel):
    """Gives the logits of the next token at each position.

    `attention_mask` is 1 at tokens and 0 at padding, which may be anywhere: positions count
    tokens only. In `segment_ids`, each run of one id is a document, which sees no other and
    counts its positions from 0. With `cache=`, from `empty_cache`, a call goes on from the tokens
    in it, and returns the new cache too.
    """

    @property
    def vocab_size(self) -> int:
        raise NotImplementedError

    @property
    def max_positions(self) -> int:
        raise NotImplementedError

    def empty_cache(self, batch_size: int, slots: int) -> Caches:
        """For each block, room for the keys and values of `slots` tokens."""
        raise NotImplementedError

    def decode(
        self, input_ids: Array, positions: Array, visibility: Visibility, cache: Caches | None
    ) -> tuple[Array, Any]:
        """The features of checked tokens, and the new cache."""
        raise NotImplementedError

    def next_token_layer(self) -> nn.Linear:
        raise NotImplementedError

    def with_readable_padding(self, input_ids: Array, mask: Array) -> Array:
        """The id of padding need not be in the vocabulary."""
        return input_ids * mask

    def working_dtype(self) -> Any:
        """That of the features: the widest that the layers give, whatever layers they are."""

        def features(model: LanguageModel, zeros: Array) -> Array:
            return model.decode(zeros, zeros, Visibility(), None)[0]

        return jax.eval_shape(features, self.eval(), np.zeros((1, 1), np.int32)).dtype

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
        if mask is not None:
            ids = self.with_readable_padding(ids, mask)
        if cache is not None:
            if segment_ids is not None or ids.ndim != 2:
                raise ex.ShapeError(
                    "With a cache, input_ids must be (batch, tokens), with one document in each "
                    f"row and no segment_ids, but got shape {ids.shape}."
                )
            positions = cache[0].positions(length, mask)
        elif segment_ids is None:
            positions = jnp.arange(length) if mask is None else positions_of(mask)
        else:
            documents = documents_of(alongside(ids, segment_ids, "segment_ids"), mask)
            positions = positions_of(jnp.ones(ids.shape, bool) if mask is None else mask, documents)
        if not is_traced(positions):
            require_room(np.asarray(positions).max(initial=0) + 1, self.max_positions)
        elif documents is None and cache is None:
            is_known = mask is not None and not is_traced(mask)
            longest = np.asarray(mask).sum(-1).max(initial=0) if is_known else length
            require_room(longest, self.max_positions)
        else:
            message = f"The model takes {self.max_positions} tokens at most, but got {{}}."
            require_valid(positions < self.max_positions, positions + 1, message, ex.ShapeError)
        x, cache = self.decode(ids, positions, Visibility(mask, documents), cache)
        if is_symbolic(length):  # It could not be checked above.
            x = jnp.where(positions.max() < self.max_positions, x, jnp.nan)
        return x if cache is None else (x, cache)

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
        if options:
            require_method(self, "features", "The model", input_ids, attention_mask, **options)
        if options and getattr(self, "score", None) is not None:
            raise ex.ConfigError(
                f"A classifier gives one answer for a whole row, so it takes no {min(options)}. "
                "Give each text a row, or apply model.score to model.features(...) yourself."
            )
        if cache is not None:
            self.next_token_layer()
        features = self.features(input_ids, attention_mask, **options)
        if cache is None:
            return self.logits(features, input_ids, attention_mask)
        return self.logits(features[0], input_ids, attention_mask), features[1]

    def logits(self, features: Array, input_ids: Array, attention_mask: Array | None) -> Array:
        """The output for these features. `loss` and `generate` follow a subclass's version."""
        if getattr(self, "lm_head", True) is not None:
            return self.next_token_layer()(features)
        return self.other_output(features, input_ids, attention_mask)

    def other_output(
        self, features: Array, input_ids: Array, attention_mask: Array | None
    ) -> Array:
        """What the model gives with another head, or none."""
        return features

    @overload
    def loss(  # type: ignore[overload-overlap]
        self,
        input_ids: Array,
        *,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        segment_ids: Array | None = None,
        reduction: Literal["weighted"],
    ) -> ex.Mean: ...
    @overload
    def loss(
        self,
        input_ids: Array,
        *,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        segment_ids: Array | None = None,
        reduction: str = "mean",
    ) -> Array: ...
    def loss(
        self,
        input_ids: Array,
        *,
        labels: Array | None = None,
        attention_mask: Array | None = None,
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
        if labels.shape != input_ids.shape or surely_exceeds(2, labels.shape[-1]):
            raise ex.ShapeError(
                "input_ids and labels must have one shape, with two tokens or more, "
                f"but got {input_ids.shape} and {labels.shape}."
            )
        # Nothing follows the last token. It is left in where that keeps a round length round.
        length = input_ids.shape[-1]
        spare = int(is_symbolic(length) or (length % 8 == 0 and length <= self.max_positions))
        end, options = length - 1 + spare, dict[str, Any]()
        target, before = labels[..., 1:], None
        if mask is not None:  # A token follows from the one before it, across any padding.
            before = latest_token(mask)
            is_counted = mask[..., 1:] & (before[..., :-1] >= 0)
            target = jnp.where(is_counted, target.astype(jnp.int32), IGNORED)
        if segment_ids is not None:
            segments = alongside(input_ids, segment_ids, "segment_ids")
            ids = documents_of(segments, mask)
            target = jnp.where(ids[..., 1:] == ids[..., :-1], target.astype(jnp.int32), IGNORED)
            options["segment_ids"] = segments[..., :end]
        if spare:
            widths = [(0, 0)] * (target.ndim - 1) + [(0, 1)]
            pad: Any = jnp.pad if isinstance(target, jax.Array) else np.pad
            target = pad(target.astype(jnp.int32), widths, constant_values=IGNORED)
        inputs = input_ids[..., :end], None if mask is None else mask[..., :end]

        def across_padding(x: Array) -> Array:
            if before is None:
                return x
            return jnp.take_along_axis(x, jnp.maximum(before[..., :end, None], 0), -2)

        if (logits := self._logits_of_own_call(*inputs, options)) is None:
            require_method(self, "features", "loss", *inputs, **options)
            x = self.features(*inputs, **options)
            logits = None if type(self).logits is LanguageModel.logits else self.logits(x, *inputs)
        if logits is None:
            loss = loss_of_head(head, across_padding(x), target, reduction)
        else:
            loss = loss_of_logits(across_padding(logits), target, reduction)
        return loss[..., : length - 1] if reduction == "none" else loss  # type: ignore[no-any-return]

    def log_probs(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        segment_ids: Array | None = None,
    ) -> Array:
        """The log-probability of each token given those before it, without holding the logits.

        It is 0 at padding and at each document's first token.

        Shapes: `(..., tokens) -> (..., tokens - 1)`.
        """
        given = {"attention_mask": attention_mask, "segment_ids": segment_ids}
        return -LanguageModel.loss(self, input_ids, **given, reduction="none")

    def _logits_of_own_call(self, input_ids: Array, mask: Array | None, options: Any) -> Any:
        """Those of a subclass's `__call__`, or `None` if it is for something else, as a loss is."""
        subclasses = type(self).__mro__[: type(self).__mro__.index(LanguageModel)]
        calls = [inspect.unwrap(vars(x)["__call__"]) for x in subclasses if "__call__" in vars(x)]
        if not calls or any("loss" in call.__code__.co_names for call in calls):
            return None
        inputs = (input_ids,) if mask is None else (input_ids, mask)
        takes_all = takes(self, *inputs, **options)
        if not takes_all and not takes(self, input_ids):
            return None
        outputs = jax.tree.leaves(self(*inputs, **options) if takes_all else self(input_ids))
        shape = *input_ids.shape, getattr(self.next_token_layer(), "out_features", self.vocab_size)
        logits = next((x for x in outputs if np.shape(x) == shape), None)
        if logits is not None:
            require_method(self, "__call__", "loss", *inputs, **options)
        return logits

    generate = generate
    stream = stream
