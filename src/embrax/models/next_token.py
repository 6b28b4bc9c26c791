"""The cross-entropy of a language model's head, where possible without holding the logits."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

IGNORED = -100
_TOKENS_AT_ONCE = 256


class TokenwiseHead(NamedTuple):
    """A head that is more than a layer, as one that caps its logits, but sees each token alone."""

    call: Callable[[Array], Array]

    def __call__(self, features: Array) -> Array:
        return self.call(features)


def _is_affine(layer: Any) -> bool:
    """Whether calling it does nothing but apply its `weight` and `bias`."""
    return type(layer).__call__ in (nn.Linear.__call__, nn.QuantizedLinear.__call__)


def loss_of_head(head: Any, features: Array, target: Array, reduction: str) -> Any:
    """Shapes: `features` is `(..., tokens, width)`, and `target` `(..., tokens)`."""
    if isinstance(head, TokenwiseHead):
        return _loss_in_chunks(head, features, target, reduction)
    is_adapted = type(head).__call__ is nn.LoRA.__call__ and _is_affine(head.base_layer)
    if not is_adapted and not _is_affine(head):
        return loss_of_logits(head(features), target, reduction)
    weight = (head.base_layer if is_adapted else head).weight
    if is_adapted:
        # The adapter is a few more features. Added to the weight, half precision would lose it.
        more = head.alpha / head.rank * F.linear(head.dropout(features), head.lora_A)
        features = jnp.concatenate([features, more.astype(features.dtype)], -1)
        weight = jnp.concatenate([weight, head.lora_B.astype(weight.dtype)], -1)
    # Autocast makes the loss of a half-precision model float32.
    is_half = features.dtype.itemsize == weight.dtype.itemsize == 2
    with ex.autocast(features.dtype) if is_half else contextlib.nullcontext():
        return F.linear_cross_entropy(
            features, weight, target, linear_bias=head.bias, reduction=reduction
        )


def _loss_in_chunks(head: TokenwiseHead, features: Array, target: Array, reduction: str) -> Any:
    def of_rows(rows: Array, labels: Array) -> Any:
        return loss_of_logits(head(rows), labels, "none")

    labels = target.reshape(-1)
    each = ex.chunked(of_rows, _TOKENS_AT_ONCE)(features.reshape(-1, features.shape[-1]), labels)
    if reduction == "none":
        return each.reshape(target.shape)
    # As the loss of one class, it is reduced and counted like every other.
    return F.nll_loss(-each[:, None], jnp.where(labels == IGNORED, IGNORED, 0), reduction=reduction)


def loss_of_logits(logits: Array, target: Array, reduction: str) -> Any:
    rows = logits.astype(jnp.promote_types(logits.dtype, jnp.float32)).reshape(-1, logits.shape[-1])
    loss: Any = F.cross_entropy(rows, target.reshape(-1), reduction=reduction)
    return loss.reshape(target.shape) if reduction == "none" else loss
