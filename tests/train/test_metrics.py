"""Metrics against scikit-learn's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as reference

import embrax as ex
from embrax import nn
from tests.support import Weight, new_state

RNG = np.random.default_rng(0)
# Whole numbers tie often. Class 4 is never a label, and class 5 never occurs at all.
LOGITS = (RNG.integers(0, 3, (23, 2, 6)) - 9 * np.eye(6)[5]).astype(np.float32)
LABELS = np.where(RNG.random((23, 2)) < 0.2, -100, RNG.integers(0, 4, (23, 2)))
COUNTED = LABELS >= 0
SCORES = {"f1": "f1_score", "precision": "precision_score", "recall": "recall_score"}
on_any_devices = pytest.mark.parametrize("strategy", [None, ex.Synchronous(devices=4)], ids=bool)


def evaluated(metric_fn, data, strategy=None):
    return ex.evaluate(nn.Identity(), lambda _, b: metric_fn(*b), ex.DataLoader(data, 10), strategy)


@on_any_devices
def test_class_scores_are_scikit_learn_s(strategy):
    averages = "macro", "micro", "weighted", None
    kinds = {f"{name} {average}": (name, average) for name in SCORES for average in averages}

    def metric_fn(logits, labels):
        found = {k: getattr(ex.metrics, name)(logits, labels, a) for k, (name, a) in kinds.items()}
        return found | {"binary": ex.metrics.f1(logits[..., :2], labels % 2, "binary")}

    found = evaluated(metric_fn, (LOGITS, LABELS), strategy)
    for key, (name, average) in kinds.items():
        expected = getattr(reference, SCORES[name])(
            LABELS[COUNTED],
            LOGITS.argmax(-1)[COUNTED],
            average=average,
            labels=None if average else range(6),
            zero_division=0,
        )
        np.testing.assert_allclose(found[key], expected, rtol=1e-12, err_msg=key)
    binary = reference.f1_score(LABELS.ravel() % 2, LOGITS[..., :2].argmax(-1).ravel())
    assert found["binary"] == pytest.approx(binary, rel=1e-12)


@on_any_devices
def test_areas_under_the_curve_are_scikit_learn_s(strategy):
    chances = np.asarray(jax.nn.softmax(LOGITS[..., :4]))

    def metric_fn(logits, chances, labels):
        two = jnp.where(labels < 0, labels, labels % 2)
        return {
            "binary": ex.metrics.auc(logits[..., :1], two),
            "columns": ex.metrics.auc(logits[:, 0, :2], labels % 2),
            "floats": ex.metrics.auc(logits[..., :1], two.astype(float)),
            "several": ex.metrics.auc(chances, labels),
            "one class": ex.metrics.auc(logits[:, 0, 0], 0 * labels[:, 0]),
        }

    found = evaluated(metric_fn, (LOGITS, chances, LABELS), strategy)
    binary = reference.roc_auc_score(LABELS[COUNTED] % 2, LOGITS[COUNTED][:, 0])
    several = reference.roc_auc_score(LABELS[COUNTED], chances[COUNTED], multi_class="ovr")
    expected = {"binary": binary, "floats": binary, "several": several, "one class": np.nan}
    expected["columns"] = reference.roc_auc_score(LABELS % 2, LOGITS[:, 0, :2])
    assert found == pytest.approx(expected, rel=1e-12, nan_ok=True)


@pytest.mark.parametrize(
    "strategy",
    [None, ex.Synchronous(devices=2, engine="pmap"), ex.LocalSGD(2, 4)],
    ids=["one", "pmap", "local"],
)
def test_a_step_gives_the_whole_batch_s_metrics_and_its_rows_in_order(strategy):
    logits, labels = LOGITS[:12, 0, :2], np.arange(12) % 3 % 2

    def loss_fn(model, batch):
        x, y, index = batch
        rows = {"index": ex.PerExample(index), "even": ex.PerExample(index % 2 == 0)}
        scores = {"f1": ex.metrics.f1(x, y), "auc": ex.metrics.auc(x[:, 1], y)}
        return model(x).mean(), rows | scores

    index = 2**24 + np.arange(12)
    step = ex.make_train_step(loss_fn, strategy, accumulate=2)
    _, found = step(new_state(Weight(jnp.ones(()))), (logits, labels, index))
    np.testing.assert_array_equal(found["index"], index.astype(np.int32), strict=True)
    np.testing.assert_array_equal(found["even"], index % 2 == 0, strict=True)
    f1 = reference.f1_score(labels, logits.argmax(-1), average="macro")
    assert float(found["f1"]) == pytest.approx(f1)
    assert float(found["auc"]) == pytest.approx(reference.roc_auc_score(labels, logits[:, 1]))


@pytest.mark.parametrize("name", ["accuracy", "perplexity", "f1", "auc"])
def test_a_label_out_of_range_is_an_error(name):
    data = np.full((11, 2), 0.5, np.float32), np.array([0, 1] * 5 + [2])
    with pytest.raises(ex.ShapeError, match="label 2, but there are 2 classes"):
        evaluated(lambda *batch: {"score": getattr(ex.metrics, name)(*batch)}, data)
    with pytest.raises(ex.ShapeError, match="label 2, but there are 2 classes"):
        getattr(ex.metrics, name)(*data)


def test_nan_scores_give_nan_and_logits_are_not_taken_for_probabilities():
    scores, labels = jnp.array([[0.5, 0.5], [np.nan, 0.5]]), jnp.array([0, 1])
    assert np.isnan(float(ex.metrics.f1(scores, labels)))
    assert np.isnan(float(ex.metrics.auc(scores[:, 0], labels)))
    with pytest.raises(ex.ShapeError, match="softmax"):
        evaluated(lambda *batch: {"auc": ex.metrics.auc(*batch)}, (LOGITS, LABELS))
    with pytest.raises(ex.ShapeError, match="'binary' takes logits for two"):
        ex.metrics.f1(LOGITS, LABELS, "binary")


def test_a_mean_of_vectors_is_one_number():
    found = evaluated(
        lambda x: {"mean": ex.Mean(x.sum(0), jnp.full(2, len(x)))}, (LOGITS[:, :, 0],)
    )
    assert found == pytest.approx({"mean": LOGITS[:, :, 0].mean()})


MAPS = RNG.normal(size=(6, 3, 4, 3)).astype(np.float32)  # The last axis could be the classes too.
PIXELS = np.where(RNG.random((6, 4, 3)) < 0.2, -100, RNG.integers(0, 3, (6, 4, 3)))
SOFT = np.moveaxis(RNG.dirichlet(np.ones(3), (6, 4, 3)), -1, 1).astype(np.float32)
FORMS = {
    "maps": (MAPS, PIXELS),
    "bytes": (MAPS, (PIXELS % 3).astype(np.uint8)),
    "probabilities": (MAPS, SOFT),
    "one example": (MAPS[0, :, 0, 0], 2),
    "one example with a list": (MAPS[0, :, 0, 0], [1]),
    "one example with probabilities": (MAPS[0, :, 0, 0], SOFT[0, :, 0, 0]),
    "whole logits": ([[1, 2, 0], [3, 2, 0]], [1, 2]),
}


@pytest.mark.sampled
@pytest.mark.parametrize("form", FORMS)
def test_metrics_take_what_cross_entropy_takes(form):
    logits, target = FORMS[form]
    names = "perplexity", "accuracy", "f1", "precision", "recall"
    found = jax.jit(
        lambda: (
            {name: getattr(ex.metrics, name)(logits, target, axis=1).value for name in names}
            | {"top 2": ex.metrics.top_k_accuracy(logits, target, 2, axis=1).value}
            | {"loss": nn.functional.cross_entropy(logits, target)}
        )
    )()
    axis = min(np.ndim(logits) - 1, 1)
    labels = np.ravel(np.argmax(target, axis) if "probabilities" in form else target)
    scores, labels = np.moveaxis(logits, axis, -1).reshape(-1, 3)[labels >= 0], labels[labels >= 0]
    expected = {
        name: getattr(reference, x)(labels, scores.argmax(1), average="macro", zero_division=0)
        for name, x in SCORES.items()
    }
    expected["accuracy"] = reference.accuracy_score(labels, scores.argmax(1))
    expected["top 2"] = reference.top_k_accuracy_score(labels, scores, k=2, labels=range(3))
    expected["perplexity"] = np.exp(found.pop("loss"))
    assert jax.tree.map(float, found) == pytest.approx(expected, rel=1e-5)


def test_one_hot_maps_score_as_their_labels_do_over_batches_and_devices():
    def metric_fn(chances, labels, one_hot):
        return {
            "auc": ex.metrics.auc(chances, labels, axis=1),
            "columns": ex.metrics.auc(chances, one_hot, axis=1),
            "accuracy": ex.metrics.accuracy(chances, one_hot, axis=1),
        }

    one_hot = np.moveaxis(PIXELS[..., None] == np.arange(3), -1, 1).astype(np.float32)
    found = evaluated(metric_fn, (SOFT, PIXELS, one_hot), ex.Synchronous(devices=4))
    chances, truths = (np.moveaxis(x, 1, -1).reshape(-1, 3) for x in (SOFT, one_hot))
    labels = PIXELS.ravel()
    expected = {
        "auc": reference.roc_auc_score(truths[labels >= 0], chances[labels >= 0]),
        "columns": reference.roc_auc_score(truths, chances),
        "accuracy": (chances.argmax(1) == labels)[labels >= 0].mean(),
    }
    assert found == pytest.approx(expected)


def test_a_wrong_axis_or_target_is_an_error_that_names_the_fix():
    for metric in (ex.metrics.accuracy, ex.metrics.auc):
        with pytest.raises(ex.ShapeError, match="pass axis=1"):
            metric(MAPS, PIXELS)
        with pytest.raises(ex.ConfigError, match=r"axis must be one of -4, .* 3, but got 4"):
            metric(MAPS, PIXELS, axis=4)
    with pytest.raises(ex.ShapeError, match="must hold probabilities, but it holds -"):
        ex.metrics.accuracy(SOFT, MAPS, axis=1)
    with pytest.raises(ex.ShapeError, match=r"whole labels, but got 0\.\d"):
        ex.metrics.auc(MAPS, SOFT, axis=1)
    assert np.isnan(float(ex.metrics.accuracy(MAPS, SOFT * np.nan, axis=1)))
