"""Reductions, labels, replicas and extreme inputs of the losses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec as P

from embrax import nn
from embrax.core.errors import ConfigError, IndexRangeError, ShapeError
from embrax.core.forward.replicas import REPLICA_AXIS
from embrax.core.numerics.mean import Mean
from embrax.nn import functional as F

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(8, 3)).astype(np.float32)
LABELS = np.array([-100, -100, 0, -100, 2, 1, 1, 1])
WEIGHT = np.array([0.5, 2.0, 1.25], np.float32)
PROBS = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
SHARES = np.where(LABELS < 0, 0, WEIGHT[LABELS.clip(0)])
TERMS = -SHARES * np.log(PROBS[np.arange(8), LABELS.clip(0)])
SLOPES = SHARES[:, None] * (PROBS - np.eye(3)[LABELS.clip(0)]) / SHARES.sum()

close = partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("size_average", "reduce", "expected"),
    [(None, None, "weighted"), (False, None, "sum"), (None, True, "mean"), (True, False, "none")],
)
def test_legacy_flags_override_the_reduction(size_average, reduce, expected):
    assert nn.L1Loss(size_average, reduce, "weighted").reduction == expected


def test_each_reduction_of_a_weighted_cross_entropy():
    names = ("none", "sum", "mean", "weighted")
    each, total, mean, weighted = jax.jit(
        lambda: [F.cross_entropy(LOGITS, LABELS, WEIGHT, reduction=name) for name in names]
    )()
    close(each, TERMS)
    close([total, mean], [TERMS.sum(), TERMS.sum() / SHARES.sum()])
    assert isinstance(weighted, Mean)
    close([weighted.total, weighted.count], [TERMS.sum(), SHARES.sum()])


def test_half_precision_sums_are_held_in_float32():
    errors = np.full(70_001, 300, np.float16)
    mean, weighted = jax.jit(
        lambda x: (F.l1_loss(x, 0 * x), F.mse_loss(x, 0 * x, reduction="weighted"))
    )(errors)
    assert (mean.dtype, float(mean)) == (jnp.float16, 300)
    assert weighted.total.dtype == weighted.count.dtype == jnp.float32
    assert weighted.count == 70_001
    close(float(weighted), 90_000, rtol=1e-3)


def test_integer_inputs_do_not_wrap():
    assert jax.jit(F.mse_loss)(np.uint8([0]), np.uint8([200])) == 40_000


def test_integer_weights_leave_a_loss_differentiable():
    gradient = jax.jit(jax.grad(lambda m: m(LOGITS, LABELS)))(nn.NLLLoss([1, 2, 3]))
    assert gradient.weight.dtype == jnp.float32


def local_loss(logits, labels):
    return jax.value_and_grad(F.cross_entropy)(logits, labels, WEIGHT)


@pytest.mark.parametrize("engine", ["pmap", "checked", "unchecked"])
def test_mean_of_replicas_is_the_whole_batch_even_if_a_shard_is_all_ignored(engine):
    if engine == "pmap":
        run = jax.pmap(local_loss, REPLICA_AXIS)
    else:
        run = jax.jit(
            jax.shard_map(
                lambda x, y: jax.tree.map(lambda out: out[None], local_loss(x[0], y[0])),
                mesh=Mesh(jax.devices()[:4], (REPLICA_AXIS,)),
                in_specs=P(REPLICA_AXIS),
                out_specs=P(REPLICA_AXIS),
                check_vma=engine == "checked",
            )
        )
    values, slopes = map(np.asarray, run(LOGITS.reshape(4, 2, 3), LABELS.reshape(4, 2)))
    assert values[0] == 0
    close(values.mean(), TERMS.sum() / SHARES.sum())
    close(slopes.reshape(8, 3) / 4, SLOPES)


def test_a_weighted_error_shares_its_denominator():
    run = jax.pmap(lambda x, w: F.mse_loss(x, 0 * x, weight=w), REPLICA_AXIS)
    values = run(LOGITS[:, 0].reshape(4, 2), SHARES.reshape(4, 2))
    close(np.mean(values), np.average(LOGITS[:, 0] ** 2, weights=SHARES))


def test_weighted_reduction_keeps_the_local_count():
    run = jax.pmap(partial(F.cross_entropy, reduction="weighted"), REPLICA_AXIS)
    assert run(LOGITS.reshape(4, 2, 3), LABELS.reshape(4, 2)).count.tolist() == [0, 1, 2, 2]


def test_each_lane_of_an_inner_vmap_has_its_own_denominator():
    labels = np.array([0, -100, 1, 2, 0, 1, -100, 2])
    run = jax.pmap(jax.vmap(local_loss), REPLICA_AXIS)
    values, _ = run(LOGITS.reshape(2, 2, 2, 3), labels.reshape(2, 2, 2))
    shares = np.where(labels < 0, 0, WEIGHT[labels.clip(0)]).reshape(2, 2, 2)
    terms = -np.log(PROBS[np.arange(8), labels.clip(0)]).reshape(2, 2, 2)
    close(values, np.average(terms, -1, shares))


def test_a_batch_that_is_all_ignored_has_no_mean_and_no_gradient():
    value, slopes = jax.jit(local_loss)(LOGITS, np.full(8, -100))
    assert np.isnan(value)
    assert not np.any(slopes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64])
def test_labels_of_any_integer_dtype(dtype):
    scores = np.tile(-np.arange(300, dtype=np.float32), (3, 1))
    labels = np.array([0, 156, 255], dtype)  # 156 is -100 wrapped to a byte.
    loss = partial(F.nll_loss, scores, reduction="none")
    assert loss(labels).tolist() == jax.jit(loss)(labels).tolist() == [0, 156, 255]


def test_a_huge_unsigned_label_is_not_taken_for_ignore_index():
    labels = np.full(8, 2**32 - 100, np.uint32)
    assert np.isnan(jax.jit(partial(F.cross_entropy, reduction="sum"))(LOGITS, labels))


@pytest.mark.parametrize("container", [np.array, list])
def test_labels_that_do_not_fit_int32_are_refused(container):
    with pytest.raises(ShapeError, match="4294967296, which does not fit int32"):
        F.cross_entropy(LOGITS[:2], container([0, 2**32]))


TAKE_LABELS = {
    "cross_entropy": F.cross_entropy,
    "smoothed": partial(F.cross_entropy, weight=WEIGHT, label_smoothing=1.0),
    "nll": F.nll_loss,
    "linear": lambda x, y, **kw: F.linear_cross_entropy(x, LOGITS[:3], y, **kw),
    "multi_margin": partial(F.multi_margin_loss, margin=9.0),
    "multilabel_margin": lambda x, y, **kw: F.multilabel_margin_loss(
        x, y[:, None].repeat(3, 1), **kw
    ),
    "ctc": lambda x, y, **kw: F.ctc_loss(x[None], y[:, None], (1, 1), (1, 1), **kw),
    "with_logits": lambda x, y, **kw: F.binary_cross_entropy_with_logits(x[:, 0], y, **kw),
    "soft_margin": lambda x, y, **kw: F.soft_margin_loss(x[:, 0], y, **kw),
    "hinge": lambda x, y, **kw: F.hinge_embedding_loss(x[:, 0], y, **kw),
    "cosine": lambda x, y, **kw: F.cosine_embedding_loss(x, x[::-1], y, **kw),
}


@pytest.mark.parametrize("name", TAKE_LABELS)
def test_a_bad_label_is_an_error_when_concrete_and_nan_when_traced(name):
    loss = partial(TAKE_LABELS[name], LOGITS[:2], reduction="none")
    traced = jax.jit(loss)
    for bad in (3, -2):
        labels = np.array([1, bad])
        with pytest.raises(IndexRangeError, match=str(bad)):
            loss(labels)
        assert np.isnan(traced(labels)).tolist() == [False, True]


def test_a_traced_bad_label_spoils_the_gradient_too():
    _, slopes = jax.jit(local_loss)(LOGITS[:2], np.array([1, -1]))
    assert np.isnan(slopes[1]).all()


def test_a_bad_probability_is_an_error_under_eager_grad():
    with pytest.raises(ShapeError, match=r"holds 1\.5"):
        jax.grad(F.binary_cross_entropy)(np.float32([1.5]), np.float32([1]))


def test_cross_entropy_takes_large_and_masked_logits():
    logits = np.float32([[1e6, 1e6 + 1, -np.inf]])
    value, slopes = jax.jit(jax.value_and_grad(F.cross_entropy))(logits, np.array([0]))
    close(value, np.log1p(np.e))
    close(slopes, np.array([[-1, 1, 0]]) * np.e / (1 + np.e))


def test_binary_losses_of_certain_predictions_are_finite():
    def each(loss, x):
        return jax.value_and_grad(loss)(np.float32(x), np.float32([1, 0, 0, 1]), reduction="sum")

    plain, logits = jax.jit(
        lambda: (
            each(F.binary_cross_entropy, [0, 1, 0, 1]),
            each(F.binary_cross_entropy_with_logits, [-1e4, 1e4, -1e4, 1e4]),
        )
    )()
    close(np.hstack(plain), [200, -1e12, 1e12, 0, 0])
    close(np.hstack(logits), [2e4, -1, 1, 0, 0])


def test_multilabel_margin_of_many_classes_runs_in_chunks():
    scores = RNG.normal(size=(3, 3000)).astype(np.float32)
    target = np.full(scores.shape, -1)
    target[:, 0] = [5, 0, 2999]
    gaps = np.maximum(0, 1 - scores[np.arange(3), target[:, 0], None] + scores)
    result = jax.jit(partial(F.multilabel_margin_loss, reduction="none"))(scores, target)
    close(result, (gaps.sum(1) - 1) / 3000)


def test_ctc_counts_paths_in_every_layout():
    # Three frames spell "1" in six ways, "11" in one, and nothing in one.
    log_probs = np.full((3, 3, 2), np.log(0.5), np.float32)
    loss = partial(F.ctc_loss, reduction="none")
    frames, lengths = np.full(3, 3), np.array([1, 2, 0])
    padded, joined, alone = jax.jit(
        lambda frames, lengths: (
            loss(log_probs, np.array([[1, -1], [1, 1], [9, 9]]), frames, lengths),
            loss(log_probs, np.array([1, 1, 1]), frames, lengths),
            loss(log_probs[:, 0], np.array([1]), 3, 1),
        )
    )(frames, lengths)
    close([padded, joined], [-np.log([6 / 8, 1 / 8, 1 / 8])] * 2)
    assert alone.shape == ()
    close(alone, -np.log(6 / 8))


@pytest.mark.parametrize(("zero_infinity", "expected"), [(False, np.inf), (True, 0)])
def test_ctc_of_a_target_that_is_too_long_leaves_the_rest_alone(zero_infinity, expected):
    log_probs = np.full((2, 2, 2), np.log(0.5), np.float32)
    log_probs[1, 1] = np.nan  # Past the end of the second sequence.

    def total(x, lengths):
        losses = F.ctc_loss(x, np.ones(4, int), (2, 1), lengths, 0, "none", zero_infinity)
        return losses.sum(), losses

    slopes, losses = jax.jit(jax.grad(total, has_aux=True))(log_probs, np.array([3, 1]))
    close(losses, [expected, np.log(2)])
    close(slopes, [[[0, 0], [0, -1]], [[0, 0], [0, 0]]])


@pytest.mark.parametrize("loss", [nn.MSELoss, nn.CrossEntropyLoss])
def test_arrays_given_to_the_class_are_refused_with_the_fix(loss):
    with pytest.raises(ConfigError, match="Build a loss and then call it"):
        loss(LOGITS, LABELS)
