"""The loss functions against PyTorch, on what its module table leaves out."""

import inspect

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from embrax import nn
from embrax.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


def unit(*shape):
    return RNG.uniform(0.05, 0.95, shape)


def ints(high, *shape):
    return RNG.integers(0, high, shape)


def signs(*shape):
    return np.asarray(2 * ints(2, *shape) - 1)


def floats(*values):
    return np.array(values, float)


def to_torch(value):
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def agree(name, moving, fixed=(), prepare=lambda library, x: x, **kwargs):
    """Compares each reduction's value, and its gradients for the leading arguments `moving`."""
    reductions = [kwargs.pop("reduction")] if "reduction" in kwargs else ["none", "sum", "mean"]

    def ours(moving, fixed, reduction):
        loss = getattr(F, name)(
            prepare(jax.nn, moving[0]), *moving[1:], *fixed, reduction=reduction, **kwargs
        )
        return loss.sum(), loss

    with jax.enable_x64():
        results = jax.jit(
            lambda *args: [jax.grad(ours, has_aux=True)(*args, each) for each in reductions]
        )(moving, fixed)
    for reduction, (slopes, loss) in zip(reductions, results, strict=True):
        tensors = [torch.tensor(array, requires_grad=True) for array in moving]
        expected = getattr(torch.nn.functional, name)(
            prepare(torch, tensors[0]),
            *tensors[1:],
            *map(to_torch, fixed),
            reduction=reduction,
            **{key: to_torch(value) for key, value in kwargs.items()},
        )
        wanted = [expected.detach(), *torch.autograd.grad(expected.sum(), tensors)]
        for result, tensor in zip([loss, *slopes], wanted, strict=True):
            np.testing.assert_allclose(result, tensor.numpy(), 1e-7, 1e-10, strict=True)


def row(label, name, moving, *fixed, **kwargs):
    return pytest.param(name, moving, fixed, kwargs, id=f"{name}-{label}")


KINKS = floats(-2, -1, 0, 1, 2)
NONE = np.zeros((0, 3))
CLASS_WEIGHT = unit(3)
ROWS = [
    *[
        entry
        for name in ("l1_loss", "mse_loss", "huber_loss")
        for entry in (
            row("weight", name, [normal(2, 3), normal(2, 3)], weight=unit(2, 3)),
            row("kinks", name, [KINKS, 0 * KINKS]),
        )
    ],
    row("kinks", "smooth_l1_loss", [KINKS, 0 * KINKS], beta=2.0),
    row("no-parabola", "smooth_l1_loss", [KINKS, 0 * KINKS], beta=0.0),
    row("legacy", "mse_loss", [normal(3), normal(3)], size_average=False),
    row("empty", "mse_loss", [NONE, NONE]),
    row("empty", "cross_entropy", [NONE], ints(3, 0)),
    row("empty-probabilities", "cross_entropy", [NONE, NONE]),
    row("no-classes", "nll_loss", [np.zeros((0, 0))], ints(3, 0)),
    row("all-ignored", "cross_entropy", [normal(2, 3)], np.full(2, -100)),
    row("bytes", "nll_loss", [normal(4, 3)], np.uint8([0, 255, 2, 1]), ignore_index=255),
    row(
        "smoothed",
        "cross_entropy",
        [normal(4, 3, 2)],
        ints(3, 4, 2),
        CLASS_WEIGHT,
        ignore_index=1,
        label_smoothing=0.3,
    ),
    row("soft", "cross_entropy", [normal(3), unit(3)], CLASS_WEIGHT, label_smoothing=0.3),
    row("soft", "binary_cross_entropy", [unit(2, 3), unit(2, 3)], unit(2, 1)),
    row("certain", "binary_cross_entropy", [floats(0, 1, 0, 1, 1e-60)], floats(0, 0, 1, 1, 1)),
    row(
        "positive",
        "binary_cross_entropy_with_logits",
        [np.stack([KINKS, 100 * KINKS]), unit(2, 5)],
        unit(2, 1),
        pos_weight=unit(5),
    ),
    row("3d", "multilabel_soft_margin_loss", [normal(2, 2, 3), unit(2, 2, 3)], CLASS_WEIGHT),
    row("scaled", "soft_margin_loss", [KINKS], normal(5)),
    row("zeros", "kl_div", [normal(2, 3)], np.eye(3)[:2]),
    row("broadcast", "kl_div", [normal(2, 3), normal(3)], log_target=True),
    row("batchmean", "kl_div", [normal(2, 3, 2), unit(2, 3, 2)], reduction="batchmean"),
    row("rates", "poisson_nll_loss", [unit(5), KINKS + 2.5], log_input=False, full=True, eps=0.1),
    row("floor", "gaussian_nll_loss", [normal(3), normal(3), floats(0, 0.1, 2)], eps=0.1),
    row("rows", "gaussian_nll_loss", [normal(3, 3), normal(3, 1), unit(3)], full=True),
    row("number", "gaussian_nll_loss", [normal(3), normal(3)], var=0.3),
    row("kinks", "margin_ranking_loss", [KINKS, 0 * KINKS], np.ones(5), margin=1.0),
    row("pairs", "margin_ranking_loss", [normal(3, 1), normal(1, 3)], signs(3, 3)),
    row("kinks", "hinge_embedding_loss", [KINKS], -np.ones(5)),
    row(
        "zero", "cosine_embedding_loss", [np.eye(3) * [1, 1, 0], np.eye(3)[[1, 1, 1]]], -np.ones(3)
    ),
    row("unbatched", "cosine_embedding_loss", [normal(3), normal(3)], signs()),
    row("kinks", "multi_margin_loss", [KINKS], np.array(3)),
    row("squared", "multi_margin_loss", [normal(4, 3)], ints(3, 4), p=2, weight=CLASS_WEIGHT),
    # PyTorch's sum and mean of no rows read memory that it never wrote.
    row("empty", "multi_margin_loss", [NONE], ints(3, 0), reduction="none"),
    row("kinks", "multilabel_margin_loss", [KINKS], np.array([3, 3, 0, -1, 4])),
    row("unlabelled", "multilabel_margin_loss", [normal(2, 3)], np.array([[-1, 0, 1], [0, 1, 2]])),
    row("empty", "multilabel_margin_loss", [NONE], ints(3, 0, 3), reduction="none"),
    *[
        row(f"p{p}", "triplet_margin_loss", list(normal(3, 4, 3)), p=p, swap=True)
        for p in (1, 2, 2.5, np.inf)
    ],
    row("equal", "triplet_margin_loss", [KINKS, KINKS, KINKS + 0.1], eps=0.0),
    row("default", "triplet_margin_with_distance_loss", list(normal(3, 4, 3)), margin=2.0),
    row(
        "custom",
        "triplet_margin_with_distance_loss",
        list(normal(3, 4, 3)),
        distance_function=lambda a, b: (a * b).sum(1),
    ),
    row(
        "chunked",
        "linear_cross_entropy",
        [normal(131, 4), normal(3, 2, 4)],
        ints(3, 131, 2),
        linear_bias=normal(3, 2),
        weight=CLASS_WEIGHT,
        ignore_index=0,
        label_smoothing=0.1,
    ),
    row("soft", "linear_cross_entropy", [normal(131, 4), normal(3, 4), unit(131, 3)]),
    row("empty", "linear_cross_entropy", [NONE, normal(2, 3)], ints(2, 0)),
]


@pytest.mark.parametrize(("name", "moving", "fixed", "kwargs"), ROWS)
def test_values_and_gradients_agree(name, moving, fixed, kwargs):
    agree(name, moving, fixed, **kwargs)


def test_unbatched_logits_take_a_label_in_a_list():
    logits, label = normal(3).astype(np.float32), np.array([2])
    expected = torch.nn.functional.cross_entropy(*map(to_torch, (logits, label)), reduction="none")
    result = F.cross_entropy(logits, label, reduction="none")
    np.testing.assert_allclose(result, expected.numpy(), 1e-6, strict=True)


@settings(max_examples=8)
@given(st.integers(0, 2**16), st.integers(1, 7), st.integers(0, 2), st.booleans())
def test_ctc_agrees_on_repeats_empty_targets_and_impossible_ones(seed, steps, blank, joined):
    rng = np.random.default_rng(seed)
    targets = (rng.integers(1, 3, (6, 4)) + blank) % 3
    frames, lengths = rng.integers(0, steps + 1, 6), rng.integers(0, 5, 6)
    if joined:
        targets = targets[np.arange(4) < lengths[:, None]]
    agree(
        "ctc_loss",
        [rng.normal(size=(steps, 6, 3))],
        (targets, frames, lengths),
        prepare=lambda library, x: library.log_softmax(x, -1),
        blank=blank,
        zero_infinity=True,
        reduction="mean" if seed % 2 else "none",
    )


def arguments(function, extra=()):
    return [
        (name, parameter.kind, parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in extra
    ]


@pytest.mark.parametrize("name", F.losses.__all__)
def test_functions_take_pytorchs_arguments(name):
    assert arguments(getattr(F, name)) == arguments(getattr(torch.nn.functional, name))


@pytest.mark.parametrize("name", [name for name in nn.loss.__all__ if name.endswith("Loss")])
def test_classes_take_pytorchs_arguments(name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    extra = ("device", "dtype")
    assert arguments(ours.__init__, extra) == arguments(theirs.__init__, extra)
    assert arguments(ours.__call__) == arguments(theirs.forward)
