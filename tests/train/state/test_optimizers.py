"""Every optimiser in optax gives what a loop by hand gives, or is refused with the reason."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, examples, new_state, run_steps

MODEL, BATCH, SGD = nn.Linear(3, 4).init(KEY), examples(8), optax.sgd(0.1)
ARGUMENTS = {
    "learning_rate": 0.01,
    **dict.fromkeys(("base_optimizer", "optimizer", "fast_optimizer", "opt"), SGD),
    "adv_optimizer": optax.chain(contrib.normalize(), optax.sgd(0.01)),
    "sync_period": 2,
    "slow_step_size": 0.5,
    "key": 0,
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.1,
    "seed": 0,
    "freeze_mask": {"weight": False, "bias": True},
}
REFUSED = {"dpsgd": "each example", "lookahead": "two copies"}


def factories():
    """Whatever takes a learning rate or another optimiser."""
    for module in (optax, contrib):
        for name, factory in vars(module).items():
            if inspect.isfunction(factory) and not name.startswith(("scale", "_")):
                signature = inspect.signature(factory)
                given = (x in signature.parameters for x in ("learning_rate", "lr", "optimizer"))
                makes_one = "Transformation" in str(signature.return_annotation)
                wraps = any("optimizer" in x for x in signature.parameters)
                if (makes_one and wraps) or any(given):
                    yield name, factory


def built(factory):
    taken = inspect.signature(factory).parameters.values()
    needed = (x.name for x in taken if x.default is x.empty or x.name == "key")
    return factory(**{name: ARGUMENTS[name] for name in needed if name in ARGUMENTS})


OPTIMIZERS = {name: lambda factory=factory: built(factory) for name, factory in factories()} | {
    "MultiSteps of polyak": lambda: optax.MultiSteps(optax.polyak_sgd(), 2),
    "opaque sam": lambda: contrib.sam(SGD, ARGUMENTS["adv_optimizer"], opaque_mode=True),
    "clipped sam": lambda: optax.chain(optax.clip(1.0), built(contrib.sam)),
    "plateau": lambda: optax.chain(SGD, contrib.reduce_on_plateau(accumulation_size=2)),
}


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def test_the_listing_finds_the_optimisers():
    assert {"adamw", "lbfgs", "lookahead", "muon", "sophia", "sam", "prodigy", "dog"} < set(
        OPTIMIZERS
    )
    assert len(OPTIMIZERS) > 45


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_gives_what_a_loop_by_hand_gives(name):
    optimizer = OPTIMIZERS[name]()
    if name in REFUSED:
        with pytest.raises(ex.ConfigError, match=REFUSED[name]):
            new_state(MODEL, optimizer)
        return

    def loss(params):
        return loss_fn(ex.replace(MODEL, params), BATCH)

    @jax.jit
    def by_hand(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value} if any(x in name for x in ("polyak", "momo", "plateau")) else {}
        extra |= {"value": value, "grad": grads, "value_fn": loss} if name == "lbfgs" else {}
        extra |= {"obj_fn": loss} if name == "sophia" else {}
        extra |= {"grad_fn": lambda x, _: jax.grad(loss)(x)} if name == "opaque sam" else {}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    expected = ex.trainable(MODEL), optimizer.init(ex.trainable(MODEL))
    for _ in range(3):
        expected = by_hand(*expected)
    state, metrics = run_steps(
        ex.make_train_step(loss_fn), new_state(MODEL, optimizer), [BATCH] * 3
    )
    assert not metrics["skipped"]
    assert_close(ex.trainable(state.model), expected[0])


def test_an_optimiser_that_needs_more_says_how_to_give_it():
    def update(grads, state, params, *, curvature):
        return grads, state

    state = new_state(MODEL, optax.GradientTransformationExtraArgs(lambda _: (), update))
    with pytest.raises(ex.ConfigError, match=r"curvature.*apply_gradients"):
        ex.make_train_step(loss_fn)(state, BATCH)


def test_a_complex_weight_goes_downhill():
    def loss(model, x):
        return jnp.abs(model.w) ** 2

    state = by_hand = new_state(Weight(jnp.array(3 + 4j)))
    state, _ = run_steps(ex.make_train_step(loss), state, [np.ones(1)] * 10)
    for _ in range(10):
        by_hand = by_hand.apply_gradients(ex.grad(loss)(by_hand.model, None))
    np.testing.assert_allclose([state.model.w, by_hand.model.w], (3 + 4j) * 0.8**10, 1e-5)


def nan_from(step):
    return optax.sgd(lambda count: jnp.where(count >= step, jnp.nan, 0.1))


@pytest.mark.parametrize("strategy", [None, ex.LocalSGD(2), ex.Asynchronous(0)])
def test_a_step_at_a_rate_that_is_not_finite_is_skipped(strategy):
    step = ex.make_train_step(loss_fn, strategy, max_skipped=1)
    good, _ = step(new_state(MODEL, nan_from(1)), BATCH)
    state, metrics = step(good, BATCH)
    assert metrics["skipped"]
    assert_close(state.model, good.model, 0)


def test_fit_stops_before_it_saves_a_weight_that_its_own_schedule_spoiled(tmp_path):
    optimizer = optax.partition({0: nan_from(1), 1: SGD}, {"weight": 0, "bias": 1})
    with pytest.raises(ex.NonFiniteError, match=r"made weight non-finite.*step-000000001"):
        ex.fit(new_state(MODEL, optimizer), loss_fn, [BATCH], 2, checkpoint_dir=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000001.safetensors"]


def test_a_step_that_would_overflow_running_statistics_is_skipped():
    step, state = (
        ex.make_train_step(lambda m, x: m(x), max_skipped=1),
        new_state(nn.BatchNorm1d(1).init(KEY)),
    )
    state, metrics = step(state, np.float32([[1e20], [-1e20]]))
    assert (metrics["skipped"], state.model.running_var[0]) == (True, 1)


def test_a_schedule_free_run_is_validated_at_its_average():
    state = new_state(MODEL, contrib.schedule_free_sgd(1.0))
    result = ex.fit(state, loss_fn, [BATCH] * 4, 1, validation=[BATCH], progress=False)
    trained = ex.trainable(result.state.model)
    average = contrib.schedule_free_eval_params(result.state.opt_state, trained)
    assert_close(result.history["val_loss"], [loss_fn(ex.replace(MODEL, average), BATCH)])


def test_a_plateau_rule_on_single_batches_is_refused():
    state = new_state(MODEL, optax.chain(SGD, contrib.reduce_on_plateau()))
    with pytest.raises(ex.ConfigError, match="accumulation_size="):
        ex.make_train_step(loss_fn)(state, BATCH)
