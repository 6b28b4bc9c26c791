"""Losses. ATen orders their arguments its own way, and numbers the reductions."""

from typing import Any

import numpy as np
from jax import Array

from embrax.interop.rules.operands import Function
from embrax.interop.runtime.table import aten_rules, torch_rule
from embrax.nn import functional as F

_REDUCTIONS = ("none", "mean", "sum")


def _loss(function: Function, settings: str, operands: int = 2) -> Function:
    """`settings` names the arguments that follow the operands."""

    def rule(*args: Any, **named: Any) -> Any:
        named |= zip(settings.split(), args[operands:], strict=True)
        return function(*args[:operands], **named | {"reduction": _REDUCTIONS[named["reduction"]]})

    return rule


def _ctc(log_probs: Array, targets: Array, *lengths: Any, **settings: Any) -> Any:
    frames, labels = (np.array(x) if isinstance(x, tuple) else x for x in lengths)
    return F.ctc_loss(log_probs, targets, frames, labels, **settings)


@torch_rule("aten.kl_div")
def _kl_div(x: Array, target: Array, reduction: int, log_target: bool) -> Any:
    """`F.kl_div` warns of a mean over all elements, as PyTorch already has."""
    if _REDUCTIONS[reduction] == "mean":
        return F.kl_div(x, target, reduction="none", log_target=log_target).mean()
    return F.kl_div(x, target, reduction=_REDUCTIONS[reduction], log_target=log_target)


aten_rules(
    {
        "binary_cross_entropy": _loss(F.binary_cross_entropy, "weight reduction"),
        "binary_cross_entropy_with_logits": _loss(
            F.binary_cross_entropy_with_logits, "weight pos_weight reduction"
        ),
        "cosine_embedding_loss": _loss(F.cosine_embedding_loss, "margin reduction", 3),
        "cross_entropy_loss": _loss(
            F.cross_entropy, "weight reduction ignore_index label_smoothing"
        ),
        "ctc_loss": _loss(_ctc, "blank reduction zero_infinity", 4),
        "hinge_embedding_loss": _loss(F.hinge_embedding_loss, "margin reduction"),
        "huber_loss": _loss(F.huber_loss, "reduction delta"),
        "l1_loss": _loss(F.l1_loss, "reduction"),
        "margin_ranking_loss": _loss(F.margin_ranking_loss, "margin reduction", 3),
        "mse_loss": _loss(F.mse_loss, "reduction"),
        "multi_margin_loss": _loss(F.multi_margin_loss, "p margin weight reduction"),
        "multilabel_margin_loss": _loss(F.multilabel_margin_loss, "reduction"),
        "nll_loss nll_loss2d nll_loss_nd": _loss(F.nll_loss, "weight reduction ignore_index"),
        "poisson_nll_loss": _loss(F.poisson_nll_loss, "log_input full eps reduction"),
        "smooth_l1_loss": _loss(F.smooth_l1_loss, "reduction beta"),
        "soft_margin_loss": _loss(F.soft_margin_loss, "reduction"),
        "triplet_margin_loss": _loss(F.triplet_margin_loss, "margin p eps swap reduction", 3),
    }
)
