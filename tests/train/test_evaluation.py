import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close

LOGITS = np.random.default_rng(0).normal(size=(7, 2, 5)).astype(np.float32)
LABELS = np.random.default_rng(1).integers(0, 5, (7, 2))


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("batch_size", [5, 3])
def test_one_right_of_five_is_a_fifth_on_any_number_of_devices(devices, batch_size):
    def metrics(model, batch):
        hits = model(batch["x"]).argmax(-1) == batch["y"]
        return {
            "each": hits,
            "scalar": hits.mean(),
            "mean": ex.metrics.accuracy(model(batch["x"]), batch["y"]),
        }

    data = {"x": np.tile([0.0, 1.0], (5, 1)), "y": np.array([0, 0, 0, 0, 1])}
    loader, strategy = ex.DataLoader(data, batch_size), ex.Synchronous(devices=devices)
    result = ex.evaluate(nn.Dropout(1.0), metrics, loader, strategy)
    assert result == pytest.approx({"each": 0.2, "scalar": 0.2, "mean": 0.2})


def test_top_k_and_perplexity_are_exact_over_uneven_batches_with_ignored_labels():
    def metrics(model, batch):
        return {"top": ex.metrics.top_k_accuracy(*batch, k=2), "ppl": ex.metrics.perplexity(*batch)}

    counted = np.arange(14).reshape(7, 2) % 5 > 1
    loader = ex.DataLoader((LOGITS, np.where(counted, LABELS, -100)), 4)
    in_top = (np.argsort(-LOGITS)[..., :2] == LABELS[..., None]).any(-1)
    chance = np.take_along_axis(np.exp(LOGITS), LABELS[..., None], -1)[..., 0] / np.exp(LOGITS).sum(
        -1
    )
    expected = {"top": in_top[counted].mean(), "ppl": np.exp(-np.log(chance[counted]).mean())}
    assert_close(ex.evaluate(nn.Identity(), metrics, loader, ex.Synchronous()), expected)


def test_ties_nan_and_bad_labels_do_not_count_as_hits():
    assert float(ex.metrics.accuracy(jnp.zeros((2, 3)), jnp.array([0, 2]))) == 0.5
    assert np.isnan(float(ex.metrics.accuracy(jnp.full((1, 3), np.nan), jnp.array([0]))))
    with pytest.raises(ex.ShapeError, match="label 3"):
        ex.metrics.accuracy(jnp.zeros((1, 3)), jnp.array([3]))
    with pytest.raises(ex.ShapeError, match=r"\(2, 3\) and \(2, 1\)"):
        ex.metrics.accuracy(jnp.zeros((2, 3)), jnp.zeros((2, 1), int))


@pytest.mark.parametrize(
    ("fn", "batches", "message"),
    [
        (lambda m, x: {"x": x}, [], "no batches"),
        (lambda m, x: {"x": x}, {"x": np.ones(2)}, "iterable of batches"),
        (lambda m, x: x, [np.ones(2)], "dict of name to value"),
    ],
)
def test_bad_evaluations_are_refused(fn, batches, message):
    with pytest.raises(ex.ConfigError, match=message):
        ex.evaluate(Weight(jnp.ones(())), fn, batches)


def test_the_decay_mask_spares_norms_and_biases():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm((2, 2)), nn.BatchNorm1d(2)).init(KEY)
    optimizer = optax.add_decayed_weights(1.0, mask=ex.decay_mask(model))
    params = ex.trainable(model)
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert [path for path, x in updates.items() if x.any()] == ["0.weight"]


def test_a_resumed_loader_is_evaluated_whole_and_keeps_its_place():
    loader = ex.DataLoader(np.arange(5.0), 2, shuffle=True)
    next(iter(loader))
    place = loader.state_dict()
    loader.load_state_dict(place)
    assert ex.evaluate(ex.nn.Identity(), lambda _, x: {"mean": x}, loader) == {"mean": 2}
    assert (loader.state_dict(), len(list(loader))) == (place, 2)


@pytest.mark.parametrize("strategy", [None, ex.Sharded(4)], ids=bool)
def test_predict_gives_every_sample_s_output_in_order(strategy):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(0.5)).init(KEY)
    loader, expected = ex.DataLoader(LOGITS, 5), model.eval()(LOGITS)
    assert_close(ex.predict(model, loader, strategy=strategy), expected)

    def fn(model, x, scale):
        return {"scaled": scale * model(x), "parts": (model(x).argmax(1),)}

    found = ex.predict(model, loader, fn, strategy, extra=(2,))
    assert_close(found, {"scaled": 2 * expected, "parts": (expected.argmax(1),)})
    assert (type(found["scaled"]), found["parts"][0].dtype) == (np.ndarray, np.int32)


def test_outputs_that_make_no_array_of_rows_are_refused():
    with pytest.raises(ex.ShapeError, match="a row for each of the batch's 7 examples"):
        ex.predict(nn.Identity(), [LOGITS], lambda _, x: x.mean(0))
    with pytest.raises(ex.ShapeError, match=r"\(2, 5\) in one batch and \(1, 5\) in another"):
        ex.predict(nn.Identity(), [LOGITS, LOGITS[:, :1]])
    with pytest.raises(ex.ConfigError, match="shuffles or drops"):
        ex.predict(nn.Identity(), ex.DataLoader(LOGITS, 2, shuffle=True))
    with pytest.raises(ex.EmbraxError, match="fn=lambda"):
        ex.predict(nn.Linear(5, 1).init(KEY), [{"x": LOGITS}])
