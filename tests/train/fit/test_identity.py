"""A checkpoint's folder belongs to one run, and says how another differs."""

import itertools
import random
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import assert_close, classify, examples, new_state

SAME = {
    "seed": 0,
    "key": 1,
    "activation": nn.ReLU,
    "dropout": 0.1,
    "rate": 0.01,
    "decay": 0.1,
    "warm_up": 100,
    "smoothing": 0.0,
    "weight": 1.0,
    "accumulate": 1,
    "autocast": None,
    "wrong_rows": 0,
    "order": 0,
    "validation": 1,
    "strategy": None,
}
OTHER = {
    "seed": ([1, 2], "starting weights"),
    "key": ([2, 3], "random key"),
    "activation": ([nn.Tanh, nn.GELU], "layer 1: .* here, but ReLU"),
    "dropout": ([0.0, 0.2], r"setting 2\.p: .* here, but 0\.1"),
    "rate": ([0.0101, 1e-3], "optimiser.*learning rate"),
    "decay": ([0.0, 0.2], "optimiser"),
    "warm_up": ([99, 5000], "optimiser.*schedule"),
    "smoothing": ([0.05, 0.1], "the loss"),
    "weight": ([0.5, 1.001], r"extra\[0\]"),
    "accumulate": ([2, 4], "accumulate"),
    "autocast": ([jnp.bfloat16], "autocast"),
    "wrong_rows": ([1, 5], "training data"),
    "order": ([1, 2], "loader.*seed"),
    "validation": ([2, 3], "validation data"),
    "strategy": ([ex.Synchronous("sum", 2)], "strategy.*sum"),
}


def run(folder, steps, options=(), **changes):
    it = type("Ingredients", (), SAME | changes)
    layers = nn.Linear(3, 4), it.activation(), nn.Dropout(it.dropout), nn.Linear(4, 3)
    model = nn.Sequential(*layers).init(jax.random.key(it.seed))
    schedule = optax.linear_schedule(it.rate / 2, it.rate, it.warm_up)
    data = examples(400)
    data["y"][200 : 200 + it.wrong_rows] = (data["y"][200 : 200 + it.wrong_rows] + 1) % 3

    def loss(model, batch, weight):
        return weight * F.cross_entropy(model(batch["x"]), batch["y"], label_smoothing=it.smoothing)

    return ex.fit(
        new_state(model, optax.adamw(schedule, weight_decay=it.decay), it.key),
        loss,
        ex.DataLoader(data, 8, shuffle=True, seed=it.order),
        steps=steps,
        extra=(it.weight,),
        accumulate=it.accumulate,
        autocast=it.autocast,
        strategy=it.strategy,
        validation=[examples(4, it.validation)],
        checkpoint_dir=folder,
        progress=False,
        **dict(options),
    )


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(len(OTHER)))
def test_a_run_with_one_other_ingredient_is_refused_by_name(tmp_path, seed):
    draw, name = random.Random(seed), list(OTHER)[seed]
    harmless = draw.choice(
        [x for x in OTHER if x not in (name, "activation", "dropout", "autocast", "strategy")]
    )
    base, (values, message) = {harmless: draw.choice(OTHER[harmless][0])}, OTHER[name]
    run(tmp_path, draw.randint(1, 4), **base)
    before = {x.name: x.read_bytes() for x in tmp_path.iterdir()}
    with pytest.raises(ex.ConfigError, match=rf'(?s)another run.*{message}.*resume="anyway"'):
        run(tmp_path, 5, **base, **{name: draw.choice(values)})
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == before
    assert run(tmp_path, 5, **base).steps == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", [ex.Synchronous(), ex.Synchronous(devices=2, engine="pmap"), ex.Sharded(2)], ids=str
)
def test_other_devices_are_the_same_run(tmp_path, strategy):
    run(tmp_path, 2)
    assert run(tmp_path, 4, strategy=strategy).steps == 4
    assert run(tmp_path, 5).steps == 5


def test_a_run_that_another_jax_began_is_the_same_run(tmp_path):
    """`run(folder, 2)` wrote that checkpoint with JAX 0.10.2."""
    shutil.copytree(Path(__file__).with_name("jax-0.10"), folder := tmp_path / "run")
    with pytest.raises(ex.ConfigError, match="the loss"):
        run(folder, 3, smoothing=0.1)
    assert_close(run(folder, 3).state.model, run(None, 3).state.model)


def small(folder, steps, state=None, loss=classify, loader=None, **options):
    state = state or new_state(
        nn.Linear(3, 3).init(jax.random.key(0)), options.pop("optimizer", None)
    )
    loader = [examples(4), examples(4, 1)] if loader is None else loader
    return ex.fit(
        state, loss, loader, steps=steps, checkpoint_dir=folder, progress=False, **options
    )


def test_a_finished_run_comes_back_but_not_for_fewer_steps(tmp_path):
    first = small(tmp_path, 3)
    assert_close(small(tmp_path, 3).state.model, first.state.model, 0)
    with pytest.raises(ex.ConfigError, match="step 3, which is past steps=2"):
        small(tmp_path, 2)
    assert_close(small(tmp_path, 5, first.state).state.model, small(None, 5).state.model, 0)


@pytest.mark.parametrize("make", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_anyway_goes_on_at_a_new_rate_and_keeps_the_earlier_best(tmp_path, make):
    options = {"validation": [examples(4)], "keep_last": 1}
    first = small(tmp_path, 2, optimizer=make(0.1), **options)
    with pytest.raises(ex.ConfigError, match="optimiser"):
        small(tmp_path, 4, optimizer=make(0.5), **options)
    small(tmp_path, 4, optimizer=make(0.5), resume="anyway", **options)
    result = small(tmp_path, 6, optimizer=make(0.5), **options)
    expected = small(None, 4, new_state(first.state.model, optax.sgd(0.5)))
    assert_close(result.state.model, expected.state.model)
    assert result.best_checkpoint != first.best_checkpoint
    assert_close(ex.load(first.state.model, first.best_checkpoint), first.state.model, 0)


@pytest.mark.parametrize("change", ["monitor", "validation"])
def test_a_new_ranking_starts_afresh_and_keeps_the_old_best(tmp_path, change):
    options = {"validation": [examples(4)], "keep_last": 1}
    first = small(tmp_path, 2, **options)
    harder = {"validation": [examples(4) | {"x": 100 * examples(4, 1)["x"]}], "resume": "anyway"}
    options |= {"monitor": "loss", "mode": "max"} if change == "monitor" else harder
    result = small(tmp_path, 8, **options)
    assert int(result.best_checkpoint.stem[5:]) > 2
    assert first.best_checkpoint.exists()


def test_a_loss_that_differs_only_in_its_gradient_is_another(tmp_path):
    def halved(model, batch):
        return (classify(model, batch) + jax.lax.stop_gradient(classify(model, batch))) / 2

    small(tmp_path, 2)
    with pytest.raises(ex.ConfigError, match="the loss"):
        small(tmp_path, 3, loss=halved)


def test_large_weights_are_told_apart_by_more_than_rounding(tmp_path):
    def state(change):
        model = nn.Linear(3, 30_000).init(jax.random.key(0))
        return new_state(ex.replace(model, {"weight": change(np.array(model.weight))}))

    small(tmp_path, 1, state(lambda x: x))
    assert small(tmp_path, 2, state(lambda x: np.nextafter(x, np.float32(1)))).steps == 2
    with pytest.raises(ex.ConfigError, match="starting weights at weight"):
        small(tmp_path, 3, state(lambda x: x[::-1]))


def test_another_transform_is_other_data(tmp_path):
    def loader(scale):
        return ex.DataLoader(examples(8), 4, transform=lambda x, _: x | {"x": scale * x["x"]})

    small(tmp_path, 2, loader=loader(1))
    with pytest.raises(ex.ConfigError, match="first batches"):
        small(tmp_path, 3, loader=loader(2))


def test_what_is_left_to_chance_or_changed_by_the_run_is_no_difference(tmp_path):
    class Noisy:
        def __iter__(self):
            return (examples(4, None) for _ in range(2))

    class Anneal(ex.callbacks.Callback):
        def on_epoch_end(self, run, metrics):
            settings["weight"] /= 2

    def annealed(model, batch):
        return settings["weight"] * classify(model, batch)

    settings = {"weight": 1.0}
    for steps in (2, 4):
        assert small(tmp_path / "noisy", steps, loader=Noisy()).steps == steps
        assert (
            small(tmp_path / "annealed", steps, loss=annealed, callbacks=[Anneal()]).steps == steps
        )


def test_a_generator_and_no_loader_resume_and_are_checked(tmp_path):
    def stream():
        return (examples(4, seed) for seed in itertools.count())

    small(tmp_path / "a", 3, loader=stream())
    with pytest.raises(ex.ConfigError, match="the loss"):
        small(tmp_path / "a", 5, loader=stream(), loss=lambda *x: 2 * classify(*x))
    resumed = small(tmp_path / "a", 5, loader=stream())
    assert_close(resumed.state.model, small(None, 5, loader=stream()).state.model, 0)
    state, options = new_state({"x": 1.0}), {"checkpoint_dir": tmp_path / "b", "progress": False}
    for steps in (2, 3):
        result = ex.fit(
            state, lambda m, batch: m["x"] ** 2 + (batch is not None), steps=steps, **options
        )
    assert_close(result.history["loss"], list(np.float32([1, 0.8, 0.64]) ** 2))


def test_a_second_live_run_is_refused_and_the_folder_is_free_afterwards(tmp_path):
    class Intrude(ex.callbacks.Callback):
        def on_step(self, _):
            small(tmp_path, 1)

    with pytest.raises(ex.ConfigError, match="Another live run"):
        small(tmp_path, 1, callbacks=[Intrude()])
    assert small(tmp_path, 1).steps == 1
