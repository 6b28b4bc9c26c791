import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.nn.cases.recurrent import recurrent

KEY = jax.random.key(0)
run = jax.jit(lambda model, *args, **kwargs: model(*args, **kwargs))


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    "model",
    [
        nn.RNN(3, 4, 2, "relu", bidirectional=True),
        nn.GRU(3, 4, 2, bias=False, bidirectional=True),
        nn.LSTM(3, 4, 2, bidirectional=True),
        nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
    ],
    ids=["RNN", "GRU", "LSTM", "projected"],
)
def test_padded_batch_equals_each_sequence_alone(model):
    model, x, lengths = model.init(KEY), normal(5, 4, 3), np.array([2, 5, 0, 1])
    hx = normal(4, 4, model.proj_size or 4)
    hx = (hx, -normal(4, 4, 4)) if isinstance(model, nn.LSTM) else hx
    expected = recurrent(model, x, hx, lengths)
    chex.assert_trees_all_close(run(model, x, hx, lengths=lengths), expected, atol=1e-5)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_padding_reaches_no_output_and_no_gradient(layer):
    model = layer(1, 2, bidirectional=True).init(KEY)

    @jax.jit
    @jax.value_and_grad
    def loss(pair, lengths):
        outputs = pair[0](pair[1][:, None], lengths=lengths)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(outputs))

    expected, (weights, inputs) = loss((model, np.array([1.0, 2.0])), None)
    for filler in (99, np.nan, np.inf):
        value, grads = loss((model, np.array([1.0, 2.0, filler, -filler])), 2)
        chex.assert_trees_all_close((value, grads[0]), (expected, weights), atol=1e-6)
        np.testing.assert_allclose(grads[1][:2], inputs, atol=1e-6)
        np.testing.assert_array_equal(grads[1][2:], 0)


def test_traced_length_out_of_range_gives_nan_for_that_sequence_only():
    model = nn.RNN(3, 2, nonlinearity="relu").init(KEY)
    output, h = run(model, normal(2, 3, 3), lengths=[3, 1, -1])
    assert np.isnan(output).all((0, 2)).tolist() == [True, False, True]
    assert np.isfinite(h[0]).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3)])
def test_empty_input_returns_the_first_state(shape):
    model, state = nn.LSTM(3, 2).init(KEY), (normal(1, shape[1], 2),) * 2

    @jax.jit
    def both(model):
        return jax.vjp(lambda model: model(np.zeros(shape), state), model)[0]

    output, last = both(model)
    assert output.shape == (*shape[:2], 2)
    chex.assert_trees_all_equal(last, state)


def test_parameters_have_pytorchs_names_in_its_order():
    model = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)
    kinds = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"]
    names = [f"{kind}_l{n}{end}" for n in range(2) for end in ("", "_reverse") for kind in kinds]
    assert list(ex.params(model)) == names
    assert model.weight_ih_l1_reverse.shape == (16, 4)
    assert not hasattr(model, "weight_ih_l2")


def test_parameters_can_be_replaced_frozen_and_tied_by_name():
    model = ex.replace(nn.RNN(2, 2, bidirectional=True), {"bias_ih_l0": np.float32([1, 2])})
    model = ex.tie(model, "weight_hh_l0_reverse", to="weight_hh_l0")
    model = ex.freeze(model, "weight_ih_*").init(KEY)
    np.testing.assert_array_equal(model.bias_ih_l0, [1, 2])
    np.testing.assert_array_equal(model.weight_hh_l0_reverse, model.weight_hh_l0)
    grads = jax.jit(jax.grad(lambda model: model(normal(3, 2))[0].sum()))(model)
    assert not np.any(grads.weight_ih_l0)
    assert np.all(grads.weight_hh_l0)


def test_weights_are_uniform_within_the_inverse_root_of_the_hidden_size():
    weight = np.asarray(nn.GRU(20, 16).init(KEY).weight_ih_l0)
    assert 0.24 < np.abs(weight).max() <= 0.25
    assert weight.std() == pytest.approx(0.25 / np.sqrt(3), rel=0.05)


def test_dropout_acts_between_layers_only():
    model, x = nn.RNN(3, 2, 2, dropout=1.0).init(KEY), normal(4, 2, 3)
    output, _ = jax.jit(lambda model: ex.apply(model, x, rng=KEY))(model)
    cut_off = ex.replace(model, {"weight_ih_l1": np.zeros((2, 2), np.float32)})
    chex.assert_trees_all_close(output, recurrent(cut_off, x), atol=1e-6)


def test_dropout_with_one_layer_warns_the_caller():
    with pytest.warns(UserWarning, match="num_layers=1") as caught:
        nn.GRU(3, 2, dropout=0.5)
    assert caught[0].filename == __file__
