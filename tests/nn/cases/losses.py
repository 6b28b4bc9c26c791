"""Conformance cases of the losses. The references loop over the definitions."""

import itertools
from functools import partial

import numpy as np

from embrax import nn
from embrax.core.errors import ConfigError, IndexRangeError, ShapeError
from embrax.testing import Case, ErrorCase

X = np.array([[0.3, -1.2, 0.8], [1.6, 0.1, -0.5]])
Y = np.array([[-0.4, 0.7, 0.55], [1.2, -1.3, 1.9]])
Z = np.array([[0.9, -0.6, 0.2], [-0.7, 0.45, 1.1]])
P = np.array([[0.2, 0.5, 0.3], [0.6, 0.15, 0.25]])
Q = np.array([[0.7, 0.1, 0.2], [0.3, 0.3, 0.4]])
SIGNS = np.array([[1, -1, -1], [-1, 1, -1]])
WEIGHT = np.array([0.5, 2.0, 1.25])
SCORES = np.concatenate([X, Y])
LABELS = np.array([2, -100, 0, 1])


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def entropy(p, target, positive=1.0):
    return -positive * target * np.log(p) - (1 - target) * np.log(1 - p)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def labelled(log_probs, labels, weight, smoothing=0.0):
    total = count = 0.0
    for row, label in zip(log_probs, labels, strict=True):
        if label != -100:
            goal = (1 - smoothing) * np.eye(len(row))[label] + smoothing / len(row)
            total -= (weight * goal * row).sum()
            count += weight[label]
    return total / count


def linear_cross_entropy(m, x, labels):
    log_probs = log_softmax(x @ m.linear.weight.T + m.linear.bias)
    return labelled(log_probs, labels, m.weight, m.label_smoothing)


def huber(error, delta):
    return np.where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2)).mean()


def poisson(m, x, counts):
    stirling = [n * np.log(n) - n + np.log(2 * np.pi * n) / 2 for n in counts.flat if n > 1]
    return (np.exp(x) - counts * x).mean() + sum(stirling) / x.size


def cosine_embedding(m, a, b, signs):
    cos = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return np.where(signs == 1, 1 - cos, np.maximum(0, cos - m.margin)).mean()


def multi_margin(m, x, labels):
    return np.mean(
        [
            m.weight[y] * max(0, m.margin - row[y] + row[i]) ** m.p * (i != y)
            for row, y in zip(x, labels, strict=True)
            for i in range(len(row))
        ]
    )


def multilabel_margin(m, x, target):
    total = 0.0
    for row, listed in zip(x, target, strict=True):
        labels = list(itertools.takewhile(lambda label: label >= 0, listed))
        others = set(range(len(row))) - set(labels)
        total += sum(max(0, 1 - row[y] + row[i]) for y in labels for i in others)
    return total / x.size


def triplet(m, anchor, positive, negative, p=2):
    def distance(a, b):
        return np.linalg.norm(a - b + 1e-6, p, axis=1)

    far = distance(anchor, negative)
    far = np.minimum(far, distance(positive, negative)) if m.swap else far
    return np.maximum(0, m.margin + distance(anchor, positive) - far).mean()


def ctc(m, log_probs, targets, frames, lengths):
    losses = []
    for n, (steps, length) in enumerate(zip(frames, lengths, strict=True)):
        total = 0.0
        for path in itertools.product(range(log_probs.shape[2]), repeat=int(steps)):
            spelled = [label for label, _ in itertools.groupby(path) if label != m.blank]
            if spelled == list(targets[n, :length]):
                total += np.exp(sum(log_probs[t, n, label] for t, label in enumerate(path)))
        losses.append(-np.log(total) / length)
    return np.mean(losses)


def case(cls, inputs, reference, *args, **kwargs):
    return Case(cls.__name__, partial(cls, *args, **kwargs), inputs, reference)


CASES = [
    case(nn.L1Loss, (X, Y), lambda m, x, y: abs(x - y), reduction="none"),
    case(nn.MSELoss, (X, Y), lambda m, x, y: ((x - y) ** 2).mean()),
    case(nn.SmoothL1Loss, (X, Y), lambda m, x, y: huber(x - y, 0.5) / 0.5, beta=0.5),
    case(nn.HuberLoss, (X, Y), lambda m, x, y: huber(x - y, 1.5), delta=1.5),
    case(nn.PoissonNLLLoss, (X, np.array([[0, 1, 3], [2, 0, 5]])), poisson, full=True),
    case(
        nn.GaussianNLLLoss,
        (X, Y, P),
        lambda m, x, y, var: -np.log(np.exp(-((x - y) ** 2) / var / 2) / np.sqrt(2 * np.pi * var)),
        full=True,
        reduction="none",
    ),
    case(
        nn.KLDivLoss,
        (np.log(P), Q),
        lambda m, x, q: (q * np.log(q / np.exp(x))).sum() / len(x),
        reduction="batchmean",
    ),
    case(nn.NLLLoss, (SCORES, LABELS), lambda m, x, y: labelled(x, y, m.weight), WEIGHT),
    case(
        nn.CrossEntropyLoss,
        (SCORES, LABELS),
        lambda m, x, y: labelled(log_softmax(x), y, m.weight, 0.1),
        WEIGHT,
        label_smoothing=0.1,
    ),
    case(
        nn.LinearCrossEntropyLoss,
        (SCORES[:, :2], LABELS),
        linear_cross_entropy,
        2,
        3,
        bias=True,
        weight=WEIGHT,
        options=nn.LinearCrossEntropyOptions(batch_chunk_size=2),
    ),
    case(
        nn.CTCLoss,
        (
            log_softmax(np.stack([X, Y, Z, X * Y])),
            np.array([[1, 1], [2, -1]]),
            np.array([4, 3]),
            np.array([2, 1]),
        ),
        ctc,
    ),
    case(nn.BCELoss, (P, Q), lambda m, p, q: (m.weight * entropy(p, q)).mean(), WEIGHT),
    case(
        nn.BCEWithLogitsLoss,
        (X, Q),
        lambda m, x, q: (m.weight * entropy(sigmoid(x), q, m.pos_weight)).mean(),
        WEIGHT,
        pos_weight=WEIGHT[::-1],
    ),
    case(
        nn.MultiLabelSoftMarginLoss,
        (X, SIGNS.clip(0)),
        lambda m, x, y: (m.weight * entropy(sigmoid(x), y)).mean(1).sum(),
        WEIGHT,
        reduction="sum",
    ),
    case(nn.SoftMarginLoss, (X, SIGNS), lambda m, x, y: -np.log(sigmoid(x * y)).mean()),
    case(nn.MultiMarginLoss, (X, np.array([2, 1])), multi_margin, 2, 0.7, WEIGHT),
    case(nn.MultiLabelMarginLoss, (X, np.array([[2, -1, 0], [1, 0, -1]])), multilabel_margin),
    case(
        nn.MarginRankingLoss,
        (X, Y, SIGNS),
        lambda m, a, b, y: np.maximum(0, 0.2 - y * (a - b)).mean(),
        0.2,
    ),
    case(
        nn.HingeEmbeddingLoss,
        (X, SIGNS),
        lambda m, x, y: np.where(y == 1, x, np.maximum(0, 1 - x)).mean(),
    ),
    case(nn.CosineEmbeddingLoss, (X, Y, SIGNS[:, 0]), cosine_embedding, 0.1),
    case(nn.TripletMarginLoss, (X, Y, Z), partial(triplet, p=3), p=3, swap=True),
    case(nn.TripletMarginWithDistanceLoss, (X, Y, Z), triplet),
]

FRAMES = np.zeros((4, 2, 3))
SHORT = np.array([[1, 2], [2, 1]])

_CONFIG = {
    "MSELoss-reduction": (lambda: nn.MSELoss(reduction="avg"), "one of 'none'.* but got 'avg'"),
    "MSELoss-positional-reduction": (lambda: nn.MSELoss("sum"), "size_average .* but got 'sum'"),
    "SmoothL1Loss-beta": (lambda: nn.SmoothL1Loss(beta=-1), "beta .* at least 0, but got -1"),
    "HuberLoss-delta": (lambda: nn.HuberLoss(delta=0), "delta .* above 0, but got 0"),
    "CrossEntropyLoss-smoothing": (lambda: nn.CrossEntropyLoss(label_smoothing=1.5), "got 1.5"),
    "CrossEntropyLoss-ignored-probabilities": (
        lambda: nn.CrossEntropyLoss(ignore_index=1)(X, P),
        "ignore_index=1 needs integer labels",
    ),
    "LinearCrossEntropyLoss-options": (
        lambda: nn.LinearCrossEntropyLoss(2, 3, options={"batch_chunk_size": 2}),
        "options must be an nn.LinearCrossEntropyOptions",
    ),
    "LinearCrossEntropyLoss-two-chunk-sizes": (
        lambda: nn.LinearCrossEntropyOptions(batch_chunk_size=2, chunking_method="aspect_ratio"),
        "both set the chunk size",
    ),
    "MultiMarginLoss-p": (lambda: nn.MultiMarginLoss(3), "one of 1, 2, but got 3"),
    "TripletMarginLoss-margin": (lambda: nn.TripletMarginLoss(0), "margin .* above 0"),
    "CTCLoss-blank": (lambda: nn.CTCLoss(3)(FRAMES, SHORT, (4, 4), (2, 2)), "0 to 2, but got 3"),
}
_SHAPE = {
    "MSELoss-column": (
        lambda: nn.MSELoss()(X[:, :1], Y[:, 0]),
        r"MSELoss: target must have the shape of input, \(2, 1\), but got \(2,\)",
    ),
    "KLDivLoss-column": (lambda: nn.KLDivLoss()(X[:, :1], P[:, 0]), r"\(2, 1\), but got \(2,\)"),
    "CrossEntropyLoss-classes-last": (
        lambda: nn.CrossEntropyLoss()(FRAMES, np.zeros((4, 2), int)),
        r"shape \(4, 3\), but got \(4, 2\). Classes go on axis 1",
    ),
    "CrossEntropyLoss-floating-labels": (
        lambda: nn.CrossEntropyLoss()(X, np.ones(2)),
        "target must hold integers",
    ),
    "CrossEntropyLoss-integer-probabilities": (
        lambda: nn.CrossEntropyLoss()(X, SIGNS.clip(0)),
        "must be floating",
    ),
    "NLLLoss-weight": (lambda: nn.NLLLoss([1, 2])(X, np.array([0, 1])), r"\(3,\), but got \(2,\)"),
    "LinearCrossEntropyLoss-weight": (
        lambda: nn.LinearCrossEntropyLoss(3, 2, weight=WEIGHT),
        r"\(2,\), but got \(3,\)",
    ),
    "BCELoss-logits": (lambda: nn.BCELoss()(X, P), "from 0 to 1 .*with_logits.* holds -1.2"),
    "BCEWithLogitsLoss-pos-weight": (
        lambda: nn.BCEWithLogitsLoss(pos_weight=np.ones(2))(X[:, :1], P[:, :1]),
        r"pos_weight must broadcast to .* \(2, 1\), but got \(2,\)",
    ),
    "GaussianNLLLoss-negative": (lambda: nn.GaussianNLLLoss()(X, Y, -1.0), "at least 0, but holds"),
    "GaussianNLLLoss-var": (lambda: nn.GaussianNLLLoss()(X, Y, WEIGHT), r"\(2,\).* got \(3,\)"),
    "MarginRankingLoss-rank": (lambda: nn.MarginRankingLoss()(X, Y, SIGNS[0]), "the same rank"),
    "CosineEmbeddingLoss-target": (lambda: nn.CosineEmbeddingLoss()(X, Y, SIGNS), r"\(N,\) or"),
    "MultiMarginLoss-rows": (lambda: nn.MultiMarginLoss()(X, LABELS), r"2 rows, but got \(4,\)"),
    "CTCLoss-input-lengths": (
        lambda: nn.CTCLoss()(FRAMES, SHORT, (4, 5), (2, 2)),
        "input_lengths must be from 0 to 4, but holds 5",
    ),
    "CTCLoss-joined-targets": (
        lambda: nn.CTCLoss()(FRAMES, SHORT.ravel(), (4, 4), (2, 1)),
        r"sum\(target_lengths\) must be .* 4, but holds 3",
    ),
}
_LABEL = {
    "CrossEntropyLoss-label": (
        lambda: nn.CrossEntropyLoss()(X, np.array([0, 3])),
        r"label 3, but with 3 classes .* 0 to 2 or ignore_index \(-100\)",
    ),
    "CTCLoss-blank-label": (
        lambda: nn.CTCLoss(1)(FRAMES, SHORT, (4, 4), (2, 2)),
        r"not the blank \(1\)",
    ),
}
ERRORS = [
    ErrorCase(name, run, error, match)
    for error, table in [(ConfigError, _CONFIG), (ShapeError, _SHAPE), (IndexRangeError, _LABEL)]
    for name, (run, match) in table.items()
]
