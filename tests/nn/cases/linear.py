"""Linear and bilinear maps, embeddings and dropout."""

from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from embrax.testing import Case, ErrorCase

RNG = np.random.default_rng(0)
X, Y, Z = (RNG.standard_normal(shape) for shape in [(2, 2, 3), (2, 2, 4), (2, 3)])


def affine(m, x):
    return x @ m.weight.T + m.bias


def bilinear(m, x, y):
    return np.stack([((x @ matrix) * y).sum(-1) for matrix in m.weight], -1) + m.bias


def cosine(m, x, y):
    return (x * y).sum(-1) / np.linalg.norm(x, axis=-1) / np.linalg.norm(y, axis=-1)


def dropout(layer, *shape):
    inputs = (RNG.standard_normal(shape),)
    make = partial(layer, 0.4)
    return Case(layer.__name__, make, inputs, lambda _, x: x, modes_differ=True, random=True)


CASES = [
    Case("Linear", partial(nn.Linear, 3, 4), (X,), affine),
    Case("LazyLinear", partial(nn.LazyLinear, 4), (X,), affine),
    Case("Bilinear", partial(nn.Bilinear, 3, 4, 2), (X, Y), bilinear),
    Case("CosineSimilarity", partial(nn.CosineSimilarity, -1), (X, Z), cosine),
    Case(
        "PairwiseDistance",
        partial(nn.PairwiseDistance, 3, 0.1),
        (X, Z),
        lambda _, x, y: np.linalg.norm(x - y + 0.1, 3, -1),
    ),
    Case(
        "EmbeddingBag",
        partial(nn.EmbeddingBag, 4, 2),
        (np.array([3, 0, 3, 1]), np.array([0, 3])),
        lambda m, x, starts: np.stack([m.weight[bag].mean(0) for bag in np.split(x, starts[1:])]),
    ),
    Case(
        "Embedding",
        partial(nn.Embedding, 5, 3, padding_idx=1),
        (np.array([[0, 4, 2], [2, 3, 0]]),),
        lambda m, indices: m.weight[indices],
    ),
    dropout(nn.Dropout, 3, 4),
    dropout(nn.Dropout1d, 3, 4, 2),
    dropout(nn.Dropout2d, 3, 4, 1, 2),
    dropout(nn.Dropout3d, 3, 4, 1, 2, 1),
    dropout(nn.AlphaDropout, 3, 4),
    dropout(nn.FeatureAlphaDropout, 3, 4, 2),
]


def called(layer, *inputs):
    key = jax.random.key(0)
    return lambda: ex.apply(layer.init(key), *inputs, rng=key)


def bad_input(name, run, match):
    return ErrorCase(name, run, ex.ShapeError, match)


def bad_setting(name, run, match):
    return ErrorCase(name, run, ex.ConfigError, match)


BAGS, BAG = nn.EmbeddingBag(5, 3, mode="sum"), np.arange(4)

ERRORS = [
    bad_input("EmbeddingBag-no-offsets", called(BAGS, BAG), r"\(4,\) without offsets"),
    bad_input("EmbeddingBag-both", called(BAGS, BAG[None], BAG), r"\(1, 4\) and offsets"),
    bad_input("EmbeddingBag-lengths", called(BAGS, BAG, np.array([2, 2])), "not its length"),
    bad_input("EmbeddingBag-falling", called(BAGS, BAG, np.array([0, 3, 2])), "never fall"),
    bad_input("EmbeddingBag-beyond", called(BAGS, BAG, np.array([0, 5])), "exceed the 4"),
    bad_input("EmbeddingBag-shares", called(BAGS, BAG, BAG, np.ones(1)), r"shape \(4,\)"),
    bad_setting("EmbeddingBag-mean", called(nn.EmbeddingBag(5, 3), BAG, BAG, BAG), "mode='sum'"),
    bad_setting("EmbeddingBag-mode", partial(nn.EmbeddingBag, 5, 3, mode="min"), "'max'.*'min'"),
    bad_input("FeatureAlphaDropout-rank", called(nn.FeatureAlphaDropout(), Z[0]), "at least 2"),
    bad_input("PairwiseDistance-shapes", called(nn.PairwiseDistance(), X, Y), "broadcast"),
    bad_input("pdist-rank", partial(F.pdist, X), r"matrix.*\(2, 2, 3\)"),
    bad_setting("pdist-p", partial(F.pdist, Z, -1), "at least 0"),
    bad_input("Linear-features", called(nn.Linear(4, 2), X), r"4 input.*\(2, 2, 3\)"),
    bad_input("Bilinear-features", called(nn.Bilinear(4, 3, 2), X, Y), r"Bilinear.*\(2, 4, 3\)"),
    bad_input("Bilinear-batches", called(nn.Bilinear(3, 4, 2), Z, Y), "same leading axes"),
    bad_input("CosineSimilarity-shapes", called(nn.CosineSimilarity(), X, Y), "broadcast"),
    bad_input("Dropout-integers", called(nn.Dropout(), np.arange(3)), "floating"),
    bad_input("Dropout3d-rank", called(nn.Dropout3d(), X), r"4 or 5 axes.*\(2, 2, 3\)"),
    bad_input("Embedding-floats", called(nn.Embedding(5, 3), X), "integer indices.*float64"),
    bad_input("Embedding-booleans", called(nn.Embedding(5, 3), X > 0), "integer indices.*bool"),
    bad_input("Embedding-weight", partial(nn.Embedding, 3, 2, _weight=Z), r"\(3, 2\).*\(2, 3\)"),
    bad_input("Embedding-pretrained", partial(nn.Embedding.from_pretrained, X), "matrix"),
    bad_setting("Linear-size", partial(nn.Linear, 2.5, 2), "in_features.*2.5"),
    bad_setting("LazyLinear-no-example", called(nn.LazyLinear(2), X), "example_input"),
    bad_setting("Dropout-p", partial(nn.Dropout, 1.5), "between 0 and 1.*1.5"),
    bad_setting("Dropout-outside-apply", lambda: nn.Dropout()(X), r"ex\.apply.*\.eval\(\)"),
    bad_setting("dropout-no-key", partial(F.dropout, X), "needs a key"),
    bad_setting("Embedding-sparse", partial(nn.Embedding, 5, 3, sparse=True), "sparse=True"),
    bad_setting("Embedding-freeze", partial(nn.Embedding, 5, 3, _freeze=True), "ex.freeze"),
    bad_setting("Embedding-padding", partial(nn.Embedding, 5, 3, 5), "-5 to 4, but got 5"),
    bad_setting("one_hot-traced", partial(jax.jit(F.one_hot), np.arange(3)), "Pass num_classes"),
]
