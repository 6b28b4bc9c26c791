"""Nothing that a user changes, passes or ties is silently lost."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import KEY, Weight, assert_close, new_state

X = np.ones((2, 2), np.float32)


@pytest.mark.parametrize("as_held", [float, lambda x: np.full(5000, x), jnp.float32])
def test_evaluate_sees_what_its_function_closes_over_now(as_held):
    def metrics(model, x):
        return {"above": x[:, None] > threshold}

    found = []
    for value in (0.1, 0.5, 0.9):
        threshold = as_held(value)
        found.append(ex.evaluate(nn.Identity(), metrics, [np.float32([0.3, 0.7])])["above"])
    assert found == [1, 0.5, 0]


@pytest.mark.parametrize("strategy", [None, ex.Synchronous()])
def test_sums_and_rows_keep_their_shapes(strategy):
    def metrics(model, x):
        return {"all": x, "sum": ex.Sum(x.sum(0)), "rows": ex.PerExample(2 * x)}

    x = np.arange(14.0).reshape(7, 2)
    found = ex.evaluate(nn.Identity(), metrics, ex.DataLoader(x, 4), strategy)
    assert_close(found, {"all": x.mean(), "sum": x.sum(0), "rows": 2 * x})


@pytest.mark.parametrize("strategy", [None, ex.Synchronous(engine="pmap")])
def test_a_sum_is_added_over_shards_and_slices(strategy):
    step = ex.make_train_step(lambda m, x: (ex.Sum(m(x)), {"n": ex.Sum(x.sum(0))}), strategy, 2)
    state, metrics = step(new_state(Weight(jnp.ones(()))), np.ones((8, 2)))
    assert_close((state.model.w, metrics["loss"], metrics["n"]), (-0.6, 16, np.full(2, 8)))


class Specified(ex.Module):
    w: jax.Array

    def __init__(self):
        self.w = ex.param(default=jnp.ones(2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (Specified, "field specifier"),
        (lambda: nn.init.xavier_uniform(nn.Linear(2, 2).weight), "changes no array in place"),
        (lambda: nn.init.kaiming_normal(X), "changes no array in place"),
        (lambda: nn.init.uniform(X), "changes no array in place"),
        (lambda: nn.ReLU(X), "Build the layer and then call it"),
        (lambda: nn.Softmax(X), "Softmax"),
    ],
)
def test_pytorch_s_habits_that_would_do_nothing_are_refused(mistake, message):
    with pytest.raises(ex.ConfigError, match=message):
        mistake()


def test_post_init_runs_once_under_any_init():
    class Doubled(nn.Linear):
        def __post_init__(self):
            self.bias = jnp.array([2.0])

    class Counted(Weight):
        def __post_init__(self):
            self.w += 1

    assert (Doubled(1, 1).bias[0], Counted(jnp.zeros(())).w) == (2, 1)


class Hooked(ex.Module):
    linear: nn.Linear
    hook: object = None

    def __call__(self, x, other=None):
        return (other or self.hook)(self.linear(x))


@pytest.mark.parametrize("as_field", [False, True])
def test_hooks_with_state_run_for_each_block_of_a_stack(as_field):
    def hook(h):
        seen.append(h)
        return h + skips.pop()

    blocks = (Hooked(nn.Linear(2, 2), hook if as_field else None) for _ in range(3))
    skips, seen = [], []
    model, results = nn.Stack(blocks).init(KEY), []
    for run in (
        lambda x: model(x, *[hook][as_field:]),
        lambda x: [x := b(x, hook) for b in model][-1],
    ):
        skips, seen = [1.0, 2.0, 3.0], []
        results.append((run(X), seen))
    assert_close(*results)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_layers_taken_out_of_a_tied_model_stay_tied(is_lazy):
    tied = ex.tie(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "1.weight", to="0.weight")
    tied = tied if is_lazy else tied.init(KEY)
    assert ex.num_params(nn.Sequential(*tied, nn.Linear(2, 1))) == 4 + 2 + 2 + 3
    assert ex.num_params(nn.Sequential(tied[1])) == 6


def test_a_dataset_hears_of_each_epoch():
    class Epochs:
        epoch = 0

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.epoch

        def set_epoch(self, epoch):
            self.epoch = epoch

    loader = ex.DataLoader(Epochs(), 1)
    assert [batch[0] for _ in range(3) for batch in loader] == [0, 1, 2]


def test_gpt2_generates_with_a_table_that_has_grown():
    model = ex.models.GPT2(32, 8, 4, 1, 1).init(KEY).eval()
    model = ex.replace(model, {"wte.weight": jax.random.normal(KEY, (34, 4))})
    assert model.generate([[33]], 1)[0, 1] == model(np.array([33]))[0].argmax()


def python_calls(fn):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("work", [nn.add_lora, lambda m: [m[i] for i in range(len(m))]])
def test_work_on_a_model_grows_with_its_layers(work):
    small, large = (nn.Sequential(*(nn.Linear(1, 1) for _ in range(n))) for n in (50, 200))
    assert python_calls(lambda: work(large)) < 4.5 * python_calls(lambda: work(small))


@pytest.mark.parametrize(("pool", "whole"), [(F.avg_pool2d, jnp.mean), (F.max_pool2d, jnp.max)])
def test_a_window_far_larger_than_its_input_costs_what_the_input_does(pool, whole):
    x = jax.random.normal(KEY, (1, 1, 7, 7))
    gradient = jax.jit(jax.grad(lambda x: pool(x, 1280, 1280, ceil_mode=True).sum()))
    assert "1280" not in gradient.lower(x).as_text()
    assert_close(gradient(x), jax.grad(whole)(x))


def test_attention_exports_with_any_batch_and_a_model_as_its_argument():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model = ex.tie(nn.Sequential({"a": layer, "b": jax.nn.relu}), "a.linear2", to="a.linear1")
    model, call = model.init(KEY).eval(), jax.jit(lambda m, x: m(x))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, 4"), jnp.float32)
    again = jax.export.deserialize(jax.export.export(call)(model, rows).serialize())
    x = jax.random.normal(KEY, (5, 3, 4))
    assert_close(again.call(model, x), call(model, x))
