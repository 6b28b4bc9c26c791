import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import (
    KEY,
    Weight,
    assert_close,
    batchnorm_net,
    classify,
    examples,
    new_state,
    regress,
    run_steps,
)

STRATEGIES = {
    "none": None,
    "pmap": ex.Synchronous(engine="pmap"),
    "jit": ex.Synchronous(),
    "sharded": ex.Sharded(),
    "sharded-pmap": ex.Sharded(engine="pmap"),
    "local": ex.LocalSGD(2),
    "async": ex.Asynchronous(1),
    "async-pmap": ex.Asynchronous(1, engine="pmap"),
}
BOTH_ENGINES = pytest.mark.parametrize("engine", ["pmap", "jit"])
EVERY_STRATEGY = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def scalar(value=0.0):
    return Weight(jnp.array(value))


def linear_loss(model, x):
    return model(x).mean()


@jax.jit
def slice_gradient(model, batch):
    return ex.grad(lambda m: ex.apply(m, batch, method=classify), has_aux=True)(model)


def reference_step(model, batch):
    """SGD on one device, from the public pieces alone."""
    grads, model = slice_gradient(model, batch)
    return ex.replace(model, {k: x - 0.1 * grads[k] for k, x in ex.trainable(model).items()})


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [8, 7, 2])
@pytest.mark.parametrize("name", ["none", "pmap", "jit", "sharded", "sharded-pmap"])
def test_three_steps_of_a_batchnorm_net_match_one_device(name, rows):
    expected, batches = batchnorm_net(), [examples(rows, seed) for seed in range(3)]
    state, _ = run_steps(
        ex.make_train_step(classify, STRATEGIES[name]), new_state(expected), batches
    )
    for batch in batches:
        expected = reference_step(expected, batch)
    assert_close(state.model, expected)
    assert state.step == 3


@pytest.mark.parametrize(("groups", "loops"), [(1, True), (33, False)])
def test_accumulated_convolutions_stay_in_a_loop_only_in_the_cpus_own_form(groups, loops):
    def loss(model, x):
        return (model(x) ** 2).mean()

    state = new_state(nn.Conv1d(2 * groups, 3 * groups, 2, groups=groups).init(KEY))
    x = examples(16 * groups)["x"].reshape(8, -1, 3)
    step = ex.make_train_step(loss, ex.Synchronous(devices=jax.devices("cpu")[:2]), accumulate=4)
    assert_close(step(state, x)[0].model, ex.make_train_step(loss)(state, x)[0].model)
    text = step.lower(state, x).as_text()
    assert text.count("stablehlo.convolution") == text.count("[b, 0, f]x[0, i, o]->[b, 0, f]") > 0
    assert ("stablehlo.while" in text) == loops


@BOTH_ENGINES
@pytest.mark.parametrize(("reduce", "expected"), [("sum", -0.4), ("mean", -0.2)])
def test_sum_and_mean_of_two_devices(engine, reduce, expected):
    step = ex.make_train_step(linear_loss, ex.Synchronous(reduce, jax.devices()[:2], engine))
    assert_close(step(new_state(scalar()), np.array([1.0, 3.0]))[0].model.w, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": ex.Synchronous(devices=2)},
        {"strategy": ex.Synchronous(devices=2, engine="pmap")},
        {"accumulate": 2},
        {"strategy": ex.Synchronous(devices=2, engine="pmap"), "accumulate": 3},
    ],
)
def test_a_mean_weighs_parts_by_their_counts(options):
    def loss(model, batch):
        return ex.Mean((model(batch["g"]) * batch["real"]).sum(), batch["real"].sum())

    batch = {"g": np.array([4.0, 9, 9, 0, 0, 0]), "real": np.array([1, 0, 0, 1, 1, 1])}
    state, _ = ex.make_train_step(loss, **options)(new_state(scalar(), optax.sgd(1.0)), batch)
    assert_close(state.model.w, -1.0)


@BOTH_ENGINES
def test_plain_cross_entropy_with_ignored_targets_is_exact_across_devices(engine):
    def loss(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"])

    # At w = 0 the first token's gradient is 8 / 2, and the last three's is 0.
    x = np.array([[0, 8.0], [0, 9], [0, 9], [0, 0], [0, 0], [0, 0]])
    batch = {"x": x, "y": np.array([0, -100, -100, 0, 0, 0])}
    step = ex.make_train_step(loss, ex.Synchronous(devices=2, engine=engine))
    state, metrics = step(new_state(scalar(), optax.sgd(1.0)), batch)
    assert_close([state.model.w, metrics["loss"]], [-1.0, np.log(2)])


@pytest.mark.parametrize("rows", [8, 5])
@BOTH_ENGINES
def test_per_example_losses_and_metrics_are_averaged_over_the_whole_batch(rows, engine):
    def loss(model, x):
        return model(x), {"scalar": x.mean(), "each": x, "weighted": ex.Mean(x @ x, x.sum())}

    x = np.arange(rows, dtype=np.float32)
    step = ex.make_train_step(loss, ex.Synchronous(engine=engine), accumulate=2)
    _, metrics = step(new_state(scalar(2.0)), x)
    expected = {
        "loss": 2 * x.mean(),
        "scalar": x.mean(),
        "each": x.mean(),
        "weighted": x @ x / x.sum(),
    }
    assert_close(metrics, expected | {"skipped": False})


def test_the_jit_engine_shows_the_loss_the_whole_batch():
    step = ex.make_train_step(lambda m, x: m(x).max() - m(x).min(), ex.Synchronous(engine="jit"))
    assert step(new_state(scalar(1.0)), np.arange(8.0))[1]["loss"] == 7


@pytest.mark.parametrize("rows", [8, 7])
@BOTH_ENGINES
def test_a_users_buffer_and_collective_give_the_one_device_answer(rows, engine):
    class Peak(Weight):
        peak: jax.Array = ex.buffer(default=np.zeros(()))

        def __call__(self, x):
            ex.update_buffer(self, "peak", x.max())
            return self.w * ex.all_reduce(x.mean(), ex.REPLICA_AXIS)

    x = np.arange(rows, dtype=np.float32)
    step = ex.make_train_step(linear_loss, ex.Synchronous(engine=engine))
    state, _ = step(new_state(Peak(np.zeros(()))), x)
    assert_close(state.model, [-0.1 * x.mean(), x.max()])


@BOTH_ENGINES
def test_each_device_and_step_draws_its_own_mask_and_the_seed_repeats_them(engine):
    step = ex.make_train_step(lambda m, x: m(x).sum(), ex.Synchronous(devices=2, engine=engine))

    def masks(seed):
        # Each device's row touches its own half of the weight, whose change shows the mask.
        state = new_state(nn.Sequential(Weight(jnp.zeros(128)), nn.Dropout()), seed=seed)
        first, _ = step(state, np.repeat(np.eye(2), 64, axis=1))
        second, _ = step(first, np.repeat(np.eye(2), 64, axis=1))
        a, b = first.model[0].w, second.model[0].w
        return np.concatenate([a != 0, b != a]).reshape(4, 64)

    assert len(np.unique(np.concatenate([masks(1), masks(2)]), axis=0)) == 8
    assert (masks(1) == masks(1)).all()


def test_a_frozen_weight_is_not_decayed_given_state_or_counted_in_the_norm():
    model = ex.freeze(nn.ModuleList([scalar(1.0), scalar(0.0)]), "0")
    step = ex.make_train_step(lambda m, x: (m[0](1000 * x) + m[1](2 * x)).mean())
    state, _ = run_steps(
        step, new_state(model, optax.adamw(0.1, weight_decay=0.5)), [np.ones(1)] * 10
    )
    assert state.model[0].w == 1.0
    assert list(state.opt_state[0].mu) == ["1.w"]
    clipped = new_state(model, optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)))
    assert_close(step(clipped, np.ones(1))[0].model[1].w, -1.0)


def test_a_frozen_batchnorm_normalises_with_its_statistics_and_keeps_them():
    norm = ex.replace(nn.BatchNorm1d(1, eps=1e-12).init(KEY), {"running_mean": np.array([10.0])})
    model = ex.freeze(nn.Sequential(norm, scalar(1.0)), "0").eval().train()
    state, metrics = ex.make_train_step(linear_loss)(new_state(model), np.array([[1.0], [3.0]]))
    assert_close(state.model[0], norm, 0)
    assert_close(metrics["loss"], -8.0)


@pytest.mark.sampled
@EVERY_STRATEGY
def test_a_non_finite_step_changes_nothing_but_the_count(strategy):
    step, bad = ex.make_train_step(classify, strategy, max_skipped=1), examples(8)
    bad["x"][-1, 0] = np.nan
    before, metrics = run_steps(
        step, new_state(batchnorm_net(), optax.adam(0.1)), [examples(8)] * 3
    )
    after, skipped = step(before, bad)
    assert (metrics["skipped"], skipped["skipped"], after.step) == (False, True, 4)
    assert_close(after.packed.variables, before.packed.variables, 0)


def test_an_infinite_gradient_with_a_finite_loss_is_skipped():
    step = ex.make_train_step(lambda m, x: jnp.sqrt(m(x)).mean(), max_skipped=1)
    state, metrics = step(new_state(scalar()), np.ones(1))
    assert (metrics["loss"], metrics["skipped"], state.model.w) == (0, True, 0)


@pytest.mark.sampled
@EVERY_STRATEGY
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_with_accumulation_keeps_the_stored_dtypes_and_trains_alike(strategy, dtype):
    seen = set()

    def loss(model, batch):
        seen.add(model(batch["x"]).dtype)
        return regress(model, batch) / 16

    state, batches = new_state(nn.Linear(3, 1).init(KEY), optax.sgd(1.0)), [examples(16)] * 3
    half, _ = run_steps(ex.make_train_step(loss, strategy, 2, autocast=dtype), state, batches)
    assert np.dtype(dtype) in seen
    assert half.model.weight.dtype == jnp.float32
    full, _ = run_steps(ex.make_train_step(loss, strategy), state, batches)
    assert_close(half.model, full.model, 5e-3)
    assert np.abs(np.asarray(full.model.bias) - state.model.bias) > 0.05


def test_float16_scaling_saves_small_gradients_and_backs_off_after_overflow():
    def loss(model, batch):
        half = model(batch["x"]).astype(jnp.float16)
        return half.astype(jnp.float32).mean() * 10.0 ** batch["power"][0]

    step, state = (
        ex.make_train_step(loss, autocast=jnp.float16),
        new_state(scalar(), optax.sgd(1e8)),
    )
    state, _ = step(state, {"x": np.ones(1), "power": np.array([-8])})
    assert_close(state.model.w, -1.0, 1e-3)
    reports = []
    for _ in range(4):
        state, metrics = step(state, {"x": np.ones(1), "power": np.array([1])})
        reports.append((float(metrics["loss_scale"]), bool(metrics["skipped"])))
    assert reports == [(2**15, True), (2**14, True), (2**13, True), (2**12, False)]


@pytest.mark.sampled
@EVERY_STRATEGY
def test_donation_gives_the_same_result_spares_the_model_and_refuses_reuse(strategy):
    model, batches = ex.freeze(batchnorm_net(0.5), "0"), [examples(8)] * 3
    state, step = new_state(model), ex.make_train_step(classify, strategy, donate=True)
    with pytest.raises(ex.ShapeError):
        step(state, examples(0))
    donated, _ = run_steps(step, state, batches)
    kept, _ = run_steps(ex.make_train_step(classify, strategy), new_state(model), batches)
    assert_close(donated.model, kept.model, 0)
    assert len(step.traces) == 1
    for use in (lambda: step(state, batches[0]), lambda: state.model):
        with pytest.raises(ex.ConfigError, match=r"donated.*donate=False"):
            use()


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["none", "pmap", "jit"])
def test_a_step_runs_under_the_users_own_scan(name):
    step, state = ex.make_train_step(classify, STRATEGIES[name]), new_state(batchnorm_net())
    batches = [examples(7, seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *batches)
    scanned, _ = jax.jit(lambda s: jax.lax.scan(step, s, stacked))(state)
    assert_close(scanned.model, run_steps(step, state, batches)[0].model)


@pytest.mark.parametrize("name", ["none", "pmap", "jit"])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (examples(0), "empty"),
        ({"x": np.ones((4, 3)), "y": np.ones(3)}, r"\['x'\] has 4, batch\['y'\] has 3"),
        ({"x": np.ones((1, 3)), "y": np.array([2**31])}, r"\['y'\].*2147483648.*int32"),
        ({"x": np.ones((1, 3)), "y": 1}, r"\['y'\] is a scalar"),
        ({"x": np.array(["a"])}, "numeric"),
    ],
)
def test_bad_batches_are_refused_where_they_are_cut(name, batch, message):
    step = ex.make_train_step(classify, STRATEGIES[name], accumulate=1 + (name == "none"))
    with pytest.raises(ex.ShapeError, match=message):
        step(new_state(batchnorm_net()), batch)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ex.make_train_step(classify, accumulate=0), "accumulate"),
        (lambda: ex.make_train_step(classify, ex.Synchronous), "strategy must be"),
        (lambda: ex.make_train_step(classify, autocast=jnp.int8), "bfloat16 or"),
        (lambda: new_state(nn.Linear(1, 1)), "no values yet"),
        (lambda: new_state(scalar(), optax.sgd), "from optax"),
        (lambda: ex.make_train_step(classify)(scalar(), np.ones(1)), r"TrainState\.create"),
        (
            lambda: ex.make_train_step(lambda m, x: None)(new_state(scalar()), np.ones(1)),
            "The loss",
        ),
        (lambda: ex.make_train_step(lambda m, x: (x, x))(new_state(scalar()), np.ones(1)), "dict"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ex.ConfigError, match=message):
        make()


def test_a_loop_on_a_split_cpu_stays_a_few_steps_ahead_at_most():
    def slow(model, x):
        return model(jax.lax.fori_loop(0, 100, lambda _, y: jnp.sort(-y), x)).mean()

    step, state = ex.make_train_step(slow, ex.Synchronous()), new_state(Weight(jnp.ones(())))
    x, losses = np.ones((4, 500), np.float32), []
    for _ in range(12):
        state, metrics = step(state, x)
        losses.append(metrics["loss"])
    assert all(loss.is_ready() for loss in losses[:-5])
