"""Metrics that are exact over devices and batches.

Logits have their classes on `axis`: the last, or with `axis=1` where `cross_entropy` has them. The
target holds labels, in the logits' shape less that axis, or probabilities, in the same shape. Then
the most probable class is the label, and a row of zeros is ignored.

A label out of range is an error. Under a plain `jax.jit` it makes the metric NaN.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from embrax.core.arrays import as_array, is_floating, widen
from embrax.core.checks import require_choice, require_positive
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.faults import require_valid
from embrax.core.numerics.mean import Mean, PerExample, Sum

__all__ = ["accuracy", "auc", "f1", "perplexity", "precision", "recall", "top_k_accuracy"]

_AVERAGES = "macro", "micro", "weighted", "binary", None


def _namespace(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def _labels(target: Array, classes: int, ignore_index: int) -> tuple[Array, Array, Array]:
    """The labels, which of them count, and which are out of range."""
    if not jnp.issubdtype(target.dtype, jnp.integer) and target.dtype != bool:
        raise ShapeError(f"target must hold integer class labels, but has dtype {target.dtype}.")
    target = target.astype(int)
    counted = target != ignore_index
    is_bad = counted & ((target < 0) | (target >= classes))
    require_valid(
        ~is_bad,
        target,
        f"target holds the label {{}}, but there are {classes} classes. Number the classes from 0, "
        "and mark the rest with ignore_index.",
    )
    return target, counted, is_bad


def _classes_last(scores: Array, axis: int) -> Array:
    if scores.ndim < 2:
        return scores
    return jnp.moveaxis(scores, require_choice("axis", axis, range(-scores.ndim, scores.ndim)), -1)


class _Rows(NamedTuple):
    """A metric's checked arguments, with the classes last."""

    logits: Array
    labels: Array
    label_logits: Array
    probabilities: Array | None
    counted: Array
    total: Array
    """How many rows count, or NaN if any target is out of range."""


def _rows(logits: Array, target: Array, axis: int, ignore_index: int) -> _Rows:
    given, target = widen(as_array(logits, "logits")), as_array(target, "target")
    logits, probabilities, is_valid = _classes_last(given, axis), None, jnp.array(True)
    if given.ndim and is_floating(target) and target.shape == given.shape:
        probabilities = _classes_last(widen(target), axis)
        message = "target has the logits' shape, so it must hold probabilities, but it holds {}."
        require_valid(~(target < 0), target, message)
        is_valid = (target >= 0).all()
        target = jnp.where(probabilities.any(-1), probabilities.argmax(-1), ignore_index)
    elif logits.ndim == 1 and target.shape == (1,):
        target = target[0]
    if not logits.ndim or logits.shape[:-1] != target.shape:
        raise ShapeError(
            f"A metric takes logits with classes on axis={axis}, and labels in their shape less "
            f"that axis or floating probabilities, but got {given.shape} and {target.shape}. "
            "For the layout of cross_entropy, (N, classes, ...), pass axis=1."
        )
    if logits.shape[-1] < 2:
        raise ShapeError(
            f"With logits of shape {given.shape} there is one class, which is always right. Make "
            f"one logit z into two with jnp.concatenate([0 * z, z], {axis})."
        )
    labels, counted, is_bad = _labels(target, logits.shape[-1], ignore_index)
    label_logits = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")
    total = jnp.where(is_valid & ~is_bad.any(), counted.sum(), jnp.nan)
    return _Rows(logits, labels, label_logits, probabilities, counted, total)


def top_k_accuracy(
    logits: Array, target: Array, k: int = 5, *, axis: int = -1, ignore_index: int = -100
) -> Mean:
    """The share of labels among the `k` largest logits. The other arguments are as for `accuracy`.

    A tie goes to the lower class. NaN logits give NaN.
    """
    logits, labels, own, _, counted, total = _rows(logits, target, axis, ignore_index)
    if require_positive("k", k) > logits.shape[-1]:
        raise ConfigError(f"k must be at most the {logits.shape[-1]} classes, but got {k}.")
    is_lower = jax.lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim) < labels[..., None]
    ahead = (logits > own) | ((logits == own) & is_lower)
    hits = jnp.where(jnp.isnan(logits).any(-1), jnp.nan, ahead.sum(-1) < k)
    return Mean(jnp.where(counted, hits, 0).sum(), total)


def accuracy(logits: Array, target: Array, *, axis: int = -1, ignore_index: int = -100) -> Mean:
    """The share of labels that have the largest logit.

    Shapes: logits `(..., classes)` and labels `(...)`, or with `axis=1` logits `(N, classes, ...)`
    and labels `(N, ...)`. The target may also be probabilities in the logits' shape.

    >>> float(accuracy(jnp.array([[2.0, 1.0], [2.0, 1.0]]), jnp.array([0, 1])))
    0.5
    """
    return top_k_accuracy(logits, target, 1, axis=axis, ignore_index=ignore_index)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Perplexity(Mean):
    def _finish(self, mean: Array) -> Array:
        return _namespace(mean).exp(mean)  # type: ignore[no-any-return]


def perplexity(logits: Array, target: Array, *, axis: int = -1, ignore_index: int = -100) -> Mean:
    """The exponential of the mean cross-entropy. The arguments are as for `accuracy`."""
    logits, _, own, shares, counted, total = _rows(logits, target, axis, ignore_index)
    normalizer = jax.nn.logsumexp(logits, -1, keepdims=True)
    if shares is None:
        losses = normalizer - own
    else:
        losses = jnp.where(shares > 0, shares * (normalizer - logits), 0)
    return _Perplexity(jnp.where(counted, losses.sum(-1), 0).sum(), total)


@jax.tree_util.register_pytree_node_class
class _ByClass(Sum):
    """For each class its hits, its predictions and its labels. The score is hits over a mix."""

    score: tuple[float, str | None]
    """The labels' share in that mix, and how classes are averaged."""

    def __init__(self, counts: Any, score: tuple[float, str | None]) -> None:
        super().__init__(counts)
        object.__setattr__(self, "score", score)

    def _finish(self, counts: Array) -> Any:
        xp, (share, average) = _namespace(counts), self.score
        hits, predicted, labelled = counts.sum(1, keepdims=True) if average == "micro" else counts
        divisor = share * labelled + (1 - share) * predicted
        scores = hits / xp.where(divisor == 0, 1, divisor)
        if average is None or average == "binary":
            return scores if average is None else scores[1]
        weights = labelled if average == "weighted" else predicted + labelled > 0
        return (scores * weights).sum() / weights.sum()

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.total,), self.score

    @classmethod
    def tree_unflatten(cls, score: Any, children: Any) -> "_ByClass":
        return cls(children[0], score)


def _by_class(rows: _Rows, share: float, average: str | None) -> Sum:
    logits, labels, _, _, counted, total = rows
    classes, guess = logits.shape[-1], logits.argmax(-1)
    if require_choice("average", average, _AVERAGES) == "binary" and classes > 2:
        raise ShapeError(f"average='binary' takes logits for two classes, but got {classes}.")

    def tally(which: Array, chosen: Array) -> Array:
        return jnp.zeros(classes, int).at[which].add(chosen, mode="drop").astype(logits.dtype)

    has_nan = (counted & jnp.isnan(logits).any(-1)).any()
    hits = jnp.where(has_nan, jnp.nan, tally(labels, counted & (guess == labels)))
    counts = hits, tally(guess, counted), tally(labels, counted) + 0 * total
    return _ByClass(jnp.stack(counts), (share, average))


def f1(
    logits: Array,
    labels: Array,
    average: str | None = "macro",
    *,
    axis: int = -1,
    ignore_index: int = -100,
) -> Sum:
    """The harmonic mean of precision and recall, of the classes with the largest logit.

    The shapes and `axis` are as for `accuracy`. `average` is `"macro"` (over the classes that
    are labelled or predicted), `"weighted"` (by their labels), `"micro"`, `"binary"` (class 1's
    score) or `None` (every class's). A score that would divide by 0 is 0.

    >>> float(f1(jnp.eye(3)[jnp.array([0, 1, 1, 1])], jnp.array([0, 0, 0, 1])))
    0.5
    """
    return _by_class(_rows(logits, labels, axis, ignore_index), 0.5, average)


def precision(
    logits: Array,
    labels: Array,
    average: str | None = "macro",
    *,
    axis: int = -1,
    ignore_index: int = -100,
) -> Sum:
    """The share of a class's predictions that are right. The arguments are those of `f1`."""
    return _by_class(_rows(logits, labels, axis, ignore_index), 0, average)


def recall(
    logits: Array,
    labels: Array,
    average: str | None = "macro",
    *,
    axis: int = -1,
    ignore_index: int = -100,
) -> Sum:
    """The share of a class's labels that are predicted. The arguments are those of `f1`."""
    return _by_class(_rows(logits, labels, axis, ignore_index), 1, average)


_IGNORED, _BAD = -1, -2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Ranking(PerExample):
    """`values` has scores `(..., columns)`, and for each a 1, a 0 or one of the codes above."""

    def _flattened(self) -> "_Ranking":
        return _Ranking(tuple(x.reshape(-1, x.shape[-1]) for x in self.values))

    @property
    def value(self) -> Any:
        scores, truths = self._flattened().values
        xp, areas = _namespace(scores), []
        for column, truth in zip(scores.T, truths.T, strict=True):
            others = xp.sort(xp.where(truth == 0, column, np.nan))  # NaN sorts last.
            below = sum(xp.searchsorted(others, column, side) for side in ("left", "right")) / 2
            shares = xp.where(truth == 1, below / (truth == 0).sum(), 0)
            areas.append(shares.sum() / (truth == 1).sum())
        is_void = ((truths >= 0) & xp.isnan(scores) | (truths < _IGNORED)).any()
        return xp.where(is_void, np.nan, sum(areas) / len(areas))


def auc(scores: Array, labels: Array, *, axis: int = -1, ignore_index: int = -100) -> PerExample:
    """The area under the ROC curve: how often a 1 scores above a 0, with a tie counting half.

    Shapes: labels `(N,)` with scores `(N,)`, or labels `(...)` with scores `(..., 1)`. Two more
    give the mean of each column's area: probabilities `(..., classes)` with labels `(...)`, and
    scores and labels that are both `(..., columns)`. With `axis`, the classes or columns lie there
    instead. It is NaN if a column lacks a 0 or a 1.

    >>> float(auc(jnp.array([0.1, 0.4, 0.4, 0.8]), jnp.array([0, 0, 1, 1])))
    0.875
    """
    scores, labels = widen(as_array(scores, "scores")), as_array(labels, "labels")
    given = f"scores {scores.shape} and labels {labels.shape}"
    labels = _classes_last(labels, axis) if labels.ndim == scores.ndim else labels
    scores = _classes_last(scores, axis)
    if not labels.ndim or labels.shape not in (scores.shape, scores.shape[:-1]):
        raise ShapeError(
            "auc takes labels (N, ...), and scores of that shape or with classes on "
            f"axis={axis}, but got {given}. For (N, classes, ...), pass axis=1."
        )
    scores = scores[:, None] if scores.ndim == 1 else scores
    labels = labels if labels.shape == scores.shape else labels[..., None]
    classes = scores.shape[-1] if labels.shape != scores.shape else 1
    if jnp.issubdtype(labels.dtype, jnp.floating):  # As a binary cross-entropy takes them.
        is_whole = labels == labels.round()
        require_valid(is_whole, labels, "auc takes whole labels, but got {}. Round them.")
        labels = jnp.where(is_whole, labels, _BAD).astype(int)
    truths, counted, is_bad = _labels(labels, max(2, classes), ignore_index)
    if classes > 1:
        total = scores.sum(-1, keepdims=True)
        are_logits = counted & (abs(total - 1) > 0.02)
        message = "scores for several classes must be probabilities, but a row adds up to {}."
        require_valid(
            ~are_logits, total, f"{message} Pass jax.nn.softmax(logits, {axis}).", ShapeError
        )
        truths = jnp.where(are_logits, _BAD, jax.nn.one_hot(truths[..., 0], classes, dtype=int))
    truths = jnp.where(is_bad, _BAD, jnp.where(counted, truths, _IGNORED)).astype(jnp.int8)
    return _Ranking((scores, truths))
