"""What goes wrong inside a compiled program reaches the caller, and changes nothing."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.models.tiny import LLAMA
from tests.support import KEY, Weight, assert_close, classify, examples, new_state, run_steps

STRATEGIES = [
    None,
    ex.Synchronous(),
    ex.Synchronous(engine="pmap"),
    ex.Sharded(),
    ex.LocalSGD(2),
    ex.Asynchronous(1),
]
EMBEDDER = nn.Sequential({"tokens": nn.Embedding(5, 3), "head": nn.Linear(3, 3)}).init(KEY)
GOOD = {"x": np.arange(8) % 5, "y": np.arange(8) % 3}
BAD = GOOD | {"x": np.array([0, 1, 2, 3, 4, 0, 1, 77])}


@pytest.mark.sampled
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_a_token_past_the_vocabulary_halts_the_steps_and_names_its_layer(strategy, accumulate):
    step = ex.make_train_step(classify, strategy, accumulate, donate=True, max_skipped=None)
    with pytest.raises(ex.IndexRangeError, match=r"tokens \(Embedding\).*77") as caught:
        run_steps(step, new_state(EMBEDDER), [GOOD, GOOD, BAD, GOOD, GOOD])[0].model  # noqa: B018
    expected, _ = run_steps(step, new_state(EMBEDDER), [GOOD] * 3)
    assert_close(step(caught.value.state, GOOD)[0], expected, 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda: ex.evaluate(EMBEDDER, lambda m, b: {"loss": classify(m, b)}, [GOOD, BAD]),
        lambda: ex.predict(EMBEDDER, [BAD], lambda m, b: m(b["x"]).argmax(-1)),
        lambda: ex.jit(classify)(EMBEDDER, BAD),
        lambda: ex.jit(lambda x: jax.lax.map(EMBEDDER, x))(BAD["x"]),
        lambda: ex.jit(jax.vmap(jax.jit(EMBEDDER)))(BAD["x"]),
        lambda: ex.jit(jax.grad(jax.checkpoint(classify)))(EMBEDDER, BAD),
    ],
)
def test_each_compiled_call_raises_it(use):
    with pytest.raises(ex.IndexRangeError, match=r"Embedding.*77"):
        use()


def test_under_the_user_s_own_jit_it_is_nan():
    assert np.isnan(jax.jit(classify)(EMBEDDER, BAD))


@pytest.mark.parametrize("mask", [[1, 1, 2, 2, 0], [0.0, 0.0, 0.0, -1e9, -1e9]])
def test_a_mask_of_anything_but_ones_and_zeros_is_an_error(mask):
    model, ids = ex.models.Llama(**LLAMA | {"num_hidden_layers": 1}).init(KEY), np.ones((1, 5), int)
    with pytest.raises(ex.ShapeError, match="1 at tokens and 0 at padding"):
        ex.jit(lambda *x: model(*x))(ids, np.array([mask]))
    assert np.isnan(jax.jit(lambda *x: model(*x))(ids, np.array([mask]))).all()


def test_a_nan_feature_is_an_error_in_a_step_an_update_and_a_prediction(tmp_path):
    state, batch = new_state(nn.Linear(3, 3).init(KEY)), examples(4)
    batch["x"][2, 1] = np.nan
    after = ex.make_train_step(classify)(state, batch)[0]
    for use in (
        lambda: after.model,
        lambda: ex.save_state(tmp_path / "run", after),
        lambda: jax.tree.leaves(after),
    ):
        with pytest.raises(ex.NonFiniteError, match=r"batch\['x'\] \(nan\)") as caught:
            use()
        assert_close(caught.value.state.model, state.model, 0)
    with pytest.raises(ex.NonFiniteError, match="gradient of weight"):
        state.apply_gradients(ex.grad(classify)(state.model, batch)).model  # noqa: B018
    with pytest.raises(ex.NonFiniteError, match=r"Linear.*nan"):
        ex.predict(state.model, [batch], lambda m, b: m(b["x"]).argmax(-1))


def test_a_loop_that_never_reads_its_state_still_ends():
    step = ex.make_train_step(lambda m, x: m(x).mean())
    with pytest.raises(ex.NonFiniteError, match="step 1\\."):
        run_steps(step, new_state(Weight(jnp.ones(()))), [np.full(1, np.nan)] * 100)


def test_max_skipped_counts_steps_in_a_row():
    step, state = (
        ex.make_train_step(lambda m, x: m(x).mean(), max_skipped=2),
        new_state(Weight(jnp.zeros(()))),
    )
    state, _ = run_steps(step, state, np.float32([np.nan, np.nan, 1, np.nan, np.nan])[:, None])
    assert_close(state.model.w, -0.1)
    with pytest.raises(ex.NonFiniteError, match="step 6, nor in the 2 before"):
        step(state, np.float32([np.nan]))[0].step  # noqa: B018


def test_a_step_waits_for_no_earlier_one():
    def slow(model, x):
        return model(jax.lax.fori_loop(0, 300, lambda _, y: jnp.sort(-y), x)).mean()

    step, x = ex.make_train_step(slow), np.ones(4000, np.float32)
    state, first = step(step(new_state(Weight(jnp.ones(()))), x)[0], x)
    run_steps(step, state, [x] * 3)
    assert not first["loss"].is_ready()


def test_the_weight_that_is_nan_is_named(tmp_path):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5))).init(KEY)
    state = new_state(ex.replace(model, {"3.weight": jnp.full((3, 3), np.nan)}))
    for use in (
        lambda: ex.save_state(tmp_path / "run", state),
        lambda: ex.fit(state, classify, [examples(4)], 1),
    ):
        with pytest.raises(ex.NonFiniteError, match=r"^(.*the model's )?3\.weight"):
            use()


def test_one_logit_is_no_choice_of_classes():
    with pytest.raises(ex.ShapeError, match="one class"):
        ex.metrics.accuracy(np.float32([[1], [-1], [1], [-1]]), np.zeros(4, int))


def test_a_batch_and_an_extra_may_be_refilled_once_the_step_returns():
    def slow(model, x, y):
        return model(x).mean() + y.mean() + 0 * jnp.sort(x @ x.T).sum()

    raw = np.zeros(1 << 18, np.float32)
    start = -raw.ctypes.data % 64 // 4  # JAX shares only memory that is aligned.
    buffer, losses = raw[start : start + (1 << 16)].reshape(256, 256), []
    step, state = ex.make_train_step(slow), new_state(Weight(jnp.ones(())), optax.sgd(0.0))
    for value in range(10):
        buffer[:] = value
        state, metrics = step(state, buffer, buffer)
        losses.append(metrics["loss"])
    assert losses == list(range(0, 20, 2))


def test_a_loop_may_change_a_number_that_the_loss_closes_over():
    step, state = ex.make_train_step(lambda m, x: weight * m.w), new_state(Weight(jnp.zeros(())))
    for weight in (1.0, 1.0, 10.0):  # noqa: B007
        state, _ = step(state, None)
    assert_close(state.model.w, -1.2)
    assert len(step.traces) == 2


def test_chexify_and_a_traced_step_count_work():
    def loss(model, x):
        chex.assert_tree_all_finite(x)
        return model(x).mean()

    step = chex.chexify(ex.make_train_step(loss), async_check=False)
    state, _ = step(new_state(Weight(jnp.zeros(()))), np.ones(2))
    assert_close(state.model.w, -0.1)
    with pytest.raises(AssertionError, match="finite"):
        step(state, np.full(2, np.nan))
    assert jax.jit(lambda s, n: s.replace(step=n))(state, 7).step == 7
