"""The cross-entropy of a language model's head, where possible without holding the logits."""

import contextlib
from typing import Any

import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

IGNORED = -100


def _is_affine(layer: Any) -> bool:
    """Whether calling it does nothing but apply its `weight` and `bias`."""
    return type(layer).__call__ in (nn.Linear.__call__, nn.QuantizedLinear.__call__)


def loss_of_head(head: Any, features: Array, target: Array, reduction: str) -> Any:
    """Shapes: `features` is `(..., tokens, width)`, and `target` `(..., tokens)`."""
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


def loss_of_logits(logits: Array, target: Array, reduction: str) -> Any:
    rows = logits.astype(jnp.promote_types(logits.dtype, jnp.float32)).reshape(-1, logits.shape[-1])
    loss: Any = F.cross_entropy(rows, target.reshape(-1), reduction=reduction)
    return loss.reshape(target.shape) if reduction == "none" else loss
