"""Validation by steps, metrics that callbacks add, the average, and steps of the user's own."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, classify, examples, new_state

ONES = [np.ones(2, np.float32)] * 4


def descend(model, batch):
    return model(batch).mean()


def fit(loader=ONES, optimizer=None, **options):
    state = new_state(Weight(jnp.zeros(())), optimizer or optax.sgd(1.0))
    return ex.fit(state, descend, loader, progress=False, **options)


def test_validation_by_steps_ranks_checkpoints_and_counts_for_early_stopping(tmp_path):
    result = fit(
        steps=99,
        validation=ONES[:1],
        validate_every=3,
        metric_fn=lambda model, _: {"gap": abs(model.w + 6)},
        monitor="val_gap",
        mode="min",
        checkpoint_dir=tmp_path,
        callbacks=[ex.callbacks.EarlyStopping("val_gap", 2, "min")],
    )
    assert result.history.steps("val_gap") == [3, 6, 9, 12]
    assert (result.history["val_gap"], result.stop_reason) == ([3, 0, 3, 6], "stopped")
    assert ex.load(result.state.model, result.best_checkpoint).w == -6
    assert fit(steps=8, validation=ONES, validate_every=3).history.steps("val_loss") == [3, 6, 8]


@pytest.mark.parametrize("inject", [False, True])
def test_the_logged_rate_is_the_one_used_after_a_skipped_step_and_a_resume(tmp_path, inject):
    schedule = optax.linear_schedule(8.0, 0.0, 8)
    optimizer = (optax.inject_hyperparams(optax.sgd) if inject else optax.sgd)(schedule)
    callbacks = [ex.callbacks.JSONLines(tmp_path / "log"), ex.callbacks.LearningRate(schedule)]
    options = {"checkpoint_dir": tmp_path / "run", "callbacks": callbacks, "max_skipped": 1}
    loader = [ONES[0], ONES[0] * np.nan, *ONES]
    with pytest.warns(ex.EmbraxWarning, match="1 steps were not finite"):
        fit(loader, optimizer, steps=3, **options)
    result = fit(loader, optimizer, steps=5, **options)
    logged = [json.loads(x)["learning_rate"] for x in (tmp_path / "log").read_text().splitlines()]
    assert logged == result.history["learning_rate"] == [8, 7, 7, 6, 5]
    assert result.state.model.w == -(8 + 7 + 6 + 5)


def test_a_metric_that_a_callback_adds_is_logged_and_monitored_in_any_order(tmp_path):
    class Score(ex.callbacks.Callback):
        def on_epoch_end(self, run, metrics):
            metrics["score"] = abs(run.state.model.w + 8)

    log, stop = (
        ex.callbacks.JSONLines(tmp_path / "log"),
        ex.callbacks.EarlyStopping("score", 1, "min"),
    )
    result = fit(
        epochs=9,
        callbacks=[log, stop, Score()],
        monitor="score",
        mode="min",
        checkpoint_dir=tmp_path,
    )
    assert result.history["score"] == [4, 0, 4]
    assert result.best_checkpoint.name == "step-000000008.safetensors"
    assert '{"score": 0.0, "step": 8}' in (tmp_path / "log").read_text()


def test_the_average_is_validated_saved_and_loaded_as_a_model(tmp_path):
    layers = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
    model = ex.tie(nn.Sequential(*layers).init(KEY), "2.weight", to="0.weight")
    average, data = ex.callbacks.MovingAverage(0.5, validate=True), [examples(8)]
    options = {"validation": data, "checkpoint_dir": tmp_path, "callbacks": [average]}
    result = ex.fit(new_state(model), classify, data, 1, progress=False, **options)
    before, after = ex.to_record(model), ex.to_record(result.state.model)
    paths = [*ex.params(model), "1.running_mean", "1.running_var"]
    expected = ex.replace(result.state.model, {k: (before[k] + after[k]) / 2 for k in paths})
    assert_close(ex.load(model, result.best_checkpoint, prefix="average"), expected)
    assert_close(result.history["val_loss"], [classify(expected.eval(), data[0])])
    ex.save(average.model, tmp_path / "average")
    assert_close(ex.load(model, tmp_path / "average"), expected)


def test_the_best_checkpoint_of_a_schedule_free_run_is_what_was_validated(tmp_path):
    optimizer = optax.contrib.schedule_free_sgd(1.0)
    result = fit(optimizer=optimizer, steps=4, validation=ONES, checkpoint_dir=tmp_path)
    best = ex.load(result.state.model, result.best_checkpoint)
    assert_close(best.w, result.history["val_loss"][-1])
    assert (
        best.w
        == result.state.model.w
        == ex.load_state(result.best_checkpoint, result.state).model.w
    )


def pair_step(states, batch, scale):
    step = ex.make_train_step(descend)
    (first, metrics), (second, _) = step(states[0], batch), step(states[1], scale * batch)
    return (first, second), {"first": metrics, "mean": ex.Mean(6.0, 3)}


def test_several_states_are_trained_and_validated_together():
    state = new_state(Weight(jnp.zeros(())), optax.sgd(1.0))
    result = ex.fit(
        (state, state),
        loader=ONES,
        train_step=pair_step,
        steps=2,
        extra=(3.0,),
        validation=ONES,
        metric_fn=lambda models, batch, scale: {"sum": scale * (models[0].w + models[1].w)},
        progress=False,
    )
    expected = {"first_loss": [0, -1], "first_skipped": [0, 0], "mean": [2, 2], "val_sum": [-24]}
    assert dict(result.history) == expected
    assert [x.model.w for x in (*result.state, state)] == [-2, -6, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_step": None, "loss_fn": descend}, "For several, pass train_step"),
        ({"train_step": lambda states, _: states}, r"must return \(states, metrics\)"),
        ({"train_step": lambda states, _: (states[:1], {})}, "same structure"),
        ({"train_step": lambda states, _: (states, {"d_loss": np.nan})}, "reported d_loss=nan"),
        (
            {"train_step": lambda s, _: (s, {"d_loss": 1}), "monitor": "loss"},
            "not among the metrics",
        ),
        ({"accumulate": 2}, "give accumulate to the ex.make_train_step"),
        ({"validation": ONES}, "metric_fn must be"),
        ({"validate_every": 2}, "needs validation"),
        ({"callbacks": [ex.callbacks.MovingAverage()]}, "states are '0', '1'"),
        ({"checkpoint_format": "pickle"}, "orbax"),
    ],
)
def test_mistakes_with_several_states_are_refused(options, message):
    states, options = [new_state(Weight(jnp.zeros(())))] * 2, {"train_step": pair_step, **options}
    with pytest.raises(ex.EmbraxError, match=message):
        ex.fit(states, loader=ONES, steps=10, progress=False, **options)


def test_a_run_may_end_before_the_epoch_at_which_its_metric_is_added():
    class Score(ex.callbacks.Callback):
        def on_metrics(self, run, step, metrics):
            assert "val_score" not in metrics

        def on_epoch_end(self, run, metrics):
            metrics["val_score"] = run.step

    result = fit(steps=6, validation=ONES, monitor="val_score", mode="max", callbacks=[Score()])
    assert (result.steps, result.history["val_score"]) == (6, [4])
