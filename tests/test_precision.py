"""Half precision, through layers, the step and the state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import KEY, Weight, assert_close, classify, examples, new_state, run_steps

BF16 = jnp.bfloat16


def gradients(model, loss_fn, batch, **options):
    state = new_state(model, optax.chain(optax.trace(0.0), optax.set_to_zero()))
    return ex.make_train_step(loss_fn, **options)(state, batch)[0].opt_state[0].trace


def mean_output(model, x):
    return model(x).astype(jnp.float32).mean()


@pytest.mark.parametrize(
    "strategy", [None, ex.Synchronous(engine="pmap"), ex.Sharded(engine="jit")]
)
def test_a_convolution_s_bias_gradient_is_a_float32_sum(strategy):
    images = np.ones((4, 2, 32, 32), np.float32)
    model, options = nn.Conv2d(2, 2, 1).init(KEY), {"autocast": BF16, "strategy": strategy}
    assert_close(gradients(model, mean_output, images, **options)["bias"], [0.5] * 2 * np.ones(2))


def test_a_token_that_is_looked_up_often_gets_its_whole_gradient():
    model, ids = nn.Embedding(2, 1).init(KEY), np.zeros(4096, np.int32)
    assert_close(gradients(model, mean_output, ids, autocast=BF16)["weight"], np.eye(2, 1))


def _scanned(w, x):
    return jax.lax.scan(lambda _, row: (None, row * w[0]), None, x)[1]


USER_CODE = {
    "broadcast": lambda w, x: x * w,
    "lookup": lambda w, x: w[jnp.zeros(len(x), int)] * x,
    "scan": _scanned,
    "jit and remat": jax.jit(jax.checkpoint(lambda w, x: x * w)),
    "cond": lambda w, x: jax.lax.cond(x[0] > 0, lambda: x * w, lambda: x),
    "cumsum": lambda w, x: jnp.cumsum(jnp.pad(w, (0, len(x) - 1))),
}


@pytest.mark.parametrize("use", USER_CODE.values(), ids=USER_CODE)
def test_gradient_sums_in_a_user_s_own_code_are_float32(use):
    def loss(model, x):
        return use(model.w.astype(BF16), x.astype(BF16)).astype(jnp.float32).mean()

    found = gradients(Weight(jnp.ones(1)), loss, np.ones(4096, np.float32), autocast=BF16)
    assert_close(found["w"], np.ones(1))


def test_autocast_leaves_the_batch_alone():
    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1]), {"wave": jnp.sin(batch[2])}

    state, batch = new_state(Weight(jnp.ones(()))), tuple(np.float32([[1000], [1001], [937]]))
    metrics = ex.make_train_step(loss, autocast=BF16)(state, batch)[1]
    assert_close((metrics["loss"], metrics["wave"]), (1, np.sin(937)))


@pytest.mark.slow
def test_gpt2_s_loss_is_not_rounded_to_bfloat16():
    model = ex.cast(ex.models.GPT2(1100, 16, 8, 1, 2).init(KEY).eval(), BF16)
    ids = np.random.default_rng(0).integers(0, 1100, (12, 16))
    logits = np.asarray(model(ids), np.float32)[:, :-1]
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()
    assert model.loss(ids).dtype == jnp.float32
    assert_close(model.loss(ids), expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "none"}])
def test_an_unaligned_vocabulary_is_padded_to_no_effect(options):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in [(150, 8), (1030, 8), 1030]]
    labels = rng.integers(0, 1030, 150)

    def fused(x, weight, bias):
        return F.linear_cross_entropy(x, weight, labels, linear_bias=bias, **options).sum()

    def plain(*arrays):
        return F.cross_entropy(F.linear(*arrays), labels, **options).sum()

    with ex.autocast(BF16):
        program = jax.jit(jax.value_and_grad(fused, (0, 1, 2)))
        assert "1152x8xbf16" in program.lower(*arrays).as_text()
        actual = program(*arrays)
    expected = jax.value_and_grad(plain, (0, 1, 2))(*arrays)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) < 0.02 * np.linalg.norm(b)


def test_autocast_nests_and_jit_follows_it():
    layer, x = nn.Linear(2, 2).init(KEY), jnp.ones(2)
    call = jax.jit(lambda x: layer(x))
    seen = [call(x).dtype]
    with ex.autocast(BF16):
        seen.append(call(x).dtype)
        with ex.autocast(None):
            seen.append(call(x).dtype)
        with ex.autocast("float16"):
            seen.append(call(x).dtype)
    assert seen == [jnp.float32, BF16, jnp.float32, jnp.float16]


def test_evaluate_fit_and_its_validation_take_autocast():
    def loss(model, batch):
        return classify(model, batch), {"bytes": model(batch["x"]).dtype.itemsize}

    model, data = nn.Linear(3, 3).init(KEY), [examples(4)]
    assert ex.evaluate(model, lambda *x: loss(*x)[1], data, autocast=BF16) == {"bytes": 2}
    result = ex.fit(new_state(model), loss, data, 1, validation=data, autocast=BF16, progress=False)
    assert (result.history["bytes"][0], result.history["val_bytes"][0]) == (2, 2)
    assert result.state.model.weight.dtype == jnp.float32


def test_float16_autocast_scales_the_loss():
    def tiny(model, x):
        return mean_output(model, x) * 2.0**-28

    model, x = nn.Linear(1, 1).init(KEY), np.ones((1, 1), np.float32)
    assert gradients(model, tiny, x, autocast=jnp.float16)["weight"] == 2.0**-28


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int8, "bf16", True])
def test_an_unsupported_autocast_dtype_is_refused(dtype):
    for use in (ex.autocast, lambda dtype: ex.make_train_step(classify, autocast=dtype)):
        with pytest.raises(ex.ConfigError, match=r"autocast takes jnp\.bfloat16 or jnp\.float16"):
            use(dtype)


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize("strategy", [None, ex.Sharded(), ex.LocalSGD(3)])
def test_small_updates_add_up_in_a_master_weight(strategy):
    state = new_state(Weight(jnp.ones(4, BF16)), optax.adam(1e-3))
    step = ex.make_train_step(lambda model, x: model.w.sum(), strategy)
    state, _ = run_steps(step, state, [ONES] * 100)
    assert (state.model.w.dtype, state.opt_state[0].mu["w"].dtype) == (BF16, jnp.float32)
    assert_close(state.model.w, 0.9 * ONES, 2e-3)


def test_master_weights_can_be_left_out():
    state = ex.TrainState.create(
        Weight(jnp.ones((), BF16)), optax.sgd(1e-3, 0.0), KEY, master_weights=False
    )
    state, _ = run_steps(ex.make_train_step(mean_output), state, [ONES] * 10)
    assert (state.model.w, state.opt_state[0].trace["w"].dtype) == (1, BF16)


def test_master_weights_outlast_checkpoints_and_replace(tmp_path):
    fresh = state = new_state(Weight(jnp.ones((), BF16)), optax.sgd(1e-3))
    step = ex.make_train_step(mean_output)
    for _ in range(8):  # No one step moves the rounded weight.
        ex.save_state(tmp_path / "run", step(state, ONES)[0].replace(step=0))
        state = ex.load_state(tmp_path / "run", fresh)
    assert state.model.w == 1 - 2**-7
    changed = state.replace(model=Weight(jnp.full((), 3, BF16)))
    assert step(changed, ONES)[0].model.w == 3


def test_adapters_on_a_bfloat16_model_are_float32_and_all_move():
    model = nn.add_lora(ex.cast(nn.Sequential(nn.Linear(3, 3)).init(KEY), BF16), "0").init(KEY)
    state = ex.TrainState.create(model, optax.adam(2e-5), KEY, master_weights=False)
    state, _ = run_steps(ex.make_train_step(classify), state, [examples(8)] * 200)
    assert (state.model[0].lora_A != model[0].lora_A).all()
    assert state.model(jnp.ones(3, BF16)).dtype == BF16


def test_cast_spares_what_keep_matches():
    class Rotary(ex.Module):
        inv_freq: jax.Array = ex.buffer()

    model = nn.Sequential(nn.Linear(1, 1), Rotary(jnp.array([0.7499]))).init(KEY)
    model = ex.cast(model, BF16, keep=["*.inv_freq"])
    assert model[0].weight.dtype == BF16
    assert_close(jnp.cos(4001 * model[1].inv_freq), np.cos([4001 * 0.7499]), 1e-3)
    with pytest.raises(ex.ConfigError, match="inv_frq"):
        ex.cast(model, BF16, keep=["*.inv_frq"])
