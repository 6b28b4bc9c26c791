"""With no option given, a run ends with the right result or with an error that keeps its work."""

import json
import os
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, classify, examples, new_state

ONES = [np.ones(1, np.float32)] * 2


def fit(loader=ONES, state=None, loss=lambda model, x: model(x).mean(), **options):
    """By default each step lowers the weight by 1."""
    state = state or new_state(Weight(jnp.zeros(())), optax.sgd(1.0))
    return ex.fit(state, loss, loader, progress=False, **options)


def at_step(step, action):
    def on_step(self, run):
        if run.step == step:
            action()

    return type("AtStep", (ex.callbacks.Callback,), {"on_step": on_step})()


def throw(error):
    raise error


def saved_weights(folder):
    return [float(ex.load(Weight(jnp.zeros(())), x).w) for x in sorted(folder.glob("step-*"))]


@pytest.mark.parametrize(
    ("interrupt", "error"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
        (lambda: throw(KeyboardInterrupt), KeyboardInterrupt),
    ],
)
@pytest.mark.parametrize("step", [3, 6])
def test_an_interrupted_run_is_saved_and_does_not_return(tmp_path, interrupt, error, step):
    options = {"epochs": 3, "validation": ONES, "checkpoint_dir": tmp_path}
    with pytest.raises(error) as caught:
        fit(callbacks=[at_step(step, interrupt)], **options)
    assert caught.value.state.model.w == saved_weights(tmp_path)[-1] == -step
    assert getattr(caught.value, "code", 143) == 143
    assert dict(fit(**options).history) == dict(fit(epochs=3, validation=ONES).history)


@pytest.mark.parametrize(
    "checkpoint_format", ["safetensors", pytest.param("orbax", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("failing", [1, 2])
@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_validation_that_fails_or_is_cut_short_loses_no_step(
    tmp_path, error, failing, checkpoint_format
):
    class Validation:
        def __iter__(self):
            passes.append(len(list(tmp_path.glob("[so]*"))))
            if len(passes) == failing:
                os.kill(os.getpid(), signal.SIGTERM) if error is SystemExit else throw(error)
                pytest.fail("The validation went on.")
            return iter(ONES)

    passes, options = (
        [],
        {"epochs": 3, "validation": Validation(), "checkpoint_format": checkpoint_format},
    )
    with pytest.raises(error) as caught:
        fit(checkpoint_dir=tmp_path, **options)
    assert (passes[0], caught.value.state.step) == (1, 2 * failing)
    resumed = fit(checkpoint_dir=tmp_path, callbacks=[at_step(2 * failing, pytest.fail)], **options)
    assert resumed.history["val_loss"] == [-2, -4, -6]
    assert ex.load(resumed.state.model, resumed.best_checkpoint).w == -6


def test_labels_that_start_at_1_end_the_run_with_its_last_good_state(tmp_path):
    good, state = [examples(4, seed) for seed in range(3)], new_state(nn.Linear(3, 3).init(KEY))
    bad = examples(4) | {"y": np.array([1, 2, 3, 1])}
    with pytest.raises(ex.IndexRangeError, match=r"(?s)label 3.*step 4") as caught:
        fit([*good, bad, *good], state, classify, epochs=9)
    assert_close(caught.value.state.model, fit(good, state, classify, epochs=1).state.model, 0)
    assert fit(good, caught.value.state, classify, steps=4).steps == 4


def test_a_batch_without_labels_is_passed_over_but_a_run_of_nothing_else_is_an_error():
    state, empty = new_state(nn.Linear(3, 3).init(KEY)), examples(4) | {"y": np.full(4, -100)}
    result = fit([empty, examples(4)], state, classify, epochs=1)
    assert_close(result.state.model, fit([examples(4)], state, classify, epochs=1).state.model, 0)
    with pytest.raises(ex.ConfigError, match="No label counted"):
        fit([empty], state, classify, epochs=2)


@pytest.mark.parametrize(
    ("name", "best"), [("accuracy", -8), ("top_5_accuracy", -8), ("mse_loss", -2)]
)
def test_the_direction_of_a_metric_follows_from_its_name(tmp_path, name, best):
    options = {"validation": ONES, "metric_fn": lambda m, _: {name: -m.w}, "monitor": f"val_{name}"}
    stop = ex.callbacks.EarlyStopping(f"val_{name}", 2)
    result = fit(epochs=4, checkpoint_dir=tmp_path, callbacks=[stop], **options)
    assert ex.load(result.state.model, result.best_checkpoint).w == best
    assert result.steps == (8 if best == -8 else 6)


@pytest.mark.parametrize("name", ["val_bleu", "val_neg_loss", "gloss", "val_accuracy_drop"])
def test_any_other_name_needs_a_mode(name):
    for use in (ex.callbacks.EarlyStopping, lambda x: fit(epochs=1, validation=ONES, monitor=x)):
        with pytest.raises(ex.ConfigError, match='mode="min" or mode="max"'):
            use(name)


def test_a_trained_state_needs_to_be_told_its_epoch_in_new_data():
    trained, tens = fit(epochs=3).state, [10 * ONES[0]] * 4
    for loader in (tens, ex.DataLoader(np.full(4, 10.0), 1)):
        with pytest.raises(ex.ConfigError, match=r"step 6.*initial_epoch=0"):
            fit(loader, trained, epochs=2)
        result = fit(loader, trained, epochs=2, initial_epoch=0)
        assert (result.steps, result.state.model.w) == (14, -86)
    assert fit(ONES, trained, epochs=4, initial_epoch=3).steps == 8
    loader = ex.DataLoader(np.ones(2), 1)
    assert fit(loader, fit(loader, epochs=3).state, epochs=4).steps == 8
    with pytest.raises(ex.ConfigError, match="nothing to train"):
        fit(state=new_state(ex.freeze(Weight(jnp.zeros(())))), epochs=1)


@pytest.mark.parametrize("stop_at", [None, 1])
def test_an_epoch_s_training_metrics_are_those_of_the_whole_epoch(tmp_path, stop_at):
    reference = pytest.importorskip("sklearn.metrics")
    logits, labels = examples(11)["x"], examples(11)["y"]

    def loss(model, batch):
        logits, labels = batch
        metrics = {name: getattr(ex.metrics, name)(logits, labels) for name in ("f1", "perplexity")}
        metrics |= {"auc": ex.metrics.auc(logits[:, 0], labels == 0), "rows": ex.Sum(len(labels))}
        return 0 * model.w + logits.mean(), metrics

    class Keep(ex.callbacks.Callback):
        def on_epoch_end(self, run, metrics):
            found.update(metrics)

    found = {}
    for steps in filter(None, (stop_at, 3)):
        loader = ex.DataLoader((logits, labels), 4)
        fit(loader, loss=loss, steps=steps, callbacks=[Keep()], checkpoint_dir=tmp_path)
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    expected = {"loss": logits.mean(), "perplexity": np.exp(entropy), "rows": 11, "skipped": 0}
    expected["f1"] = reference.f1_score(labels, logits.argmax(-1), average="macro")
    expected["auc"] = reference.roc_auc_score(labels == 0, logits[:, 0])
    assert_close(found, expected)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_average_of_a_spectrally_normed_layer_has_norm_1(tmp_path, wrap):
    model, average = wrap(nn.Linear(3, 3, bias=False)).init(KEY), ex.callbacks.MovingAverage(0.99)
    options = {"steps": 30, "callbacks": [average], "checkpoint_dir": tmp_path, "keep_last": 1}
    fit([examples(8)] * 30, new_state(model, optax.adam(0.3)), classify, **options)
    for each in (average.model, ex.load(model, next(tmp_path.glob("step-*")), prefix="average")):
        assert_close(np.linalg.norm(each.eval()(np.eye(3, dtype=np.float32)), 2), 1, 1e-2)


def test_the_average_moves_with_updates_not_with_steps():
    average = ex.callbacks.MovingAverage(0.5)
    fit(
        state=new_state(Weight(jnp.zeros(())), optax.MultiSteps(optax.sgd(1.0), 4)),
        steps=8,
        callbacks=[average],
    )
    assert average.model.w == -1.25


def test_the_average_and_the_rate_follow_an_unfreezing():
    class Unfreeze(ex.callbacks.Callback):
        def on_epoch_end(self, run, metrics):
            run.state = run.state.replace(model=ex.unfreeze(run.state.model))

    model = ex.freeze(nn.Sequential(*(Weight(jnp.zeros(())) for _ in range(4))), "0")
    schedule, average = optax.linear_schedule(1.0, 4.0, 3), ex.callbacks.MovingAverage(0.5)
    callbacks = [Unfreeze(), average, ex.callbacks.LearningRate(schedule)]
    state = new_state(model, optax.sgd(schedule))
    result = fit(ONES, state, lambda m, _: sum(x.w for x in m), epochs=2, callbacks=callbacks)
    assert result.history["learning_rate"] == [1, 2, 3, 4]
    assert [x.w for x in result.state.model][:2] == [-7, -10]
    assert [x.w for x in average.model][:2] == [-4.25, -6.9375]


def test_early_stopping_on_another_metric_starts_afresh(tmp_path):
    options = {"validation": ONES, "checkpoint_dir": tmp_path}
    options["metric_fn"] = lambda m, _: {"far_loss": 100 + m.w}
    fit(epochs=2, callbacks=[ex.callbacks.EarlyStopping("val_loss", 1)], **options)
    assert (
        fit(epochs=5, callbacks=[ex.callbacks.EarlyStopping("val_far_loss", 1)], **options).steps
        == 10
    )


def test_a_number_that_the_loss_closes_over_takes_effect():
    settings = {"weight": 1.0}
    change = at_step(2, lambda: settings.update(weight=10.0))
    result = fit(
        loss=lambda m, x: settings["weight"] * m(x).mean(),
        epochs=2,
        validation=ONES,
        callbacks=[change],
    )
    assert (result.state.model.w, result.history["val_loss"]) == (-22, [-20, -220])


@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_resume_takes_back_only_its_own_lines_of_a_shared_log(tmp_path, saved_at):
    def logged(name, *callbacks, **options):
        log = ex.callbacks.JSONLines(tmp_path / "log")
        fit(
            ONES * 3,
            steps=5,
            log_every=1,
            checkpoint_dir=tmp_path / name,
            callbacks=[log, *callbacks],
            **options,
        )

    def steps():
        return [json.loads(x)["step"] for x in (tmp_path / "log").read_text().splitlines()]

    with pytest.raises(RuntimeError):
        logged("a", at_step(4, lambda: throw(RuntimeError)), checkpoint_every=saved_at or None)
    logged("b")
    assert steps() == [1, 2, 3, 1, 2, 3, 4, 5]
    logged("a")
    assert steps() == [*range(1, saved_at + 1), 1, 2, 3, 4, 5, *range(saved_at + 1, 6)]
    foreign = "".join(f'{{"step": {step}}}\n' for step in range(100))
    (tmp_path / "log").write_text(foreign)
    logged("a")
    assert (tmp_path / "log").read_text() == foreign


def test_a_metric_s_name_stays_text(tmp_path):
    def loss(model, x):
        return model(x).mean(), {"price_$ (min_$)": 3.0, "step": 7.0}

    history = fit(loss=loss, steps=1, callbacks=[ex.callbacks.JSONLines(tmp_path / "log")]).history
    line = json.loads((tmp_path / "log").read_text())
    assert (line["step"], line["metric_step"], line["price_$ (min_$)"]) == (1, 7, 3)
    pytest.importorskip("matplotlib")
    assert history.plot(tmp_path / "a.png").axes[1].get_title() == "price_$ (min_$)"


def test_a_callback_that_reads_the_history_gets_no_slower():
    class Read(ex.callbacks.Callback):
        def on_epoch_end(self, run, metrics):
            curves.append(run.history["loss"])

    curves = []
    assert fit(epochs=3, callbacks=[Read()]).history["loss"] == [0, -1, -2, -3, -4, -5]
    assert curves[0] is curves[-1]
