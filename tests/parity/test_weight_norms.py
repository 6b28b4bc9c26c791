"""Both families of weight and spectral norms: keys, outputs, gradients and buffers."""

import operator

import jax
import numpy as np
import pytest
import torch

import embrax as ex
from embrax import nn
from tests.parity.agreement import normal
from tests.support import KEY

pytestmark = [pytest.mark.filterwarnings("ignore::FutureWarning"), pytest.mark.usefixtures("x64")]

NORMS = [f"{x}{y}_norm" for x in ("", "parametrizations.") for y in ("weight", "spectral")]
# The layer, its input, and the settings of each norm that it gets.
LAYERS = {
    "linear": (lambda n: n.Linear(3, 4), normal(2, 3), [{}, {"name": "bias"}]),
    "conv": (lambda n: n.Conv1d(2, 3, 2), normal(2, 2, 3), [{"dim": -1}]),
    "transposed": (lambda n: n.ConvTranspose2d(2, 3, 2), normal(1, 2, 2, 2), [{}]),
    "embedding": (lambda n: n.Embedding(4, 3), np.array([1, 3, 1]), [{"dim": 1}]),
    "rnn": (lambda n: n.RNN(2, 3), normal(2, 2), [{"name": "weight_hh_l0"}]),
}


def build(n, norm, layer):
    make, _, settings = LAYERS[layer]
    module = make(n)
    for options in settings:
        if norm == "spectral_norm" and options.get("dim") == -1:
            options = {"dim": 2}  # PyTorch's older function cannot count from the end.
        steps = {"n_power_iterations": 2} if "spectral" in norm and layer == "conv" else {}
        module = operator.attrgetter(norm)(n.utils)(module, **options, **steps)
    return module


def twins(norm, layer):
    theirs = build(torch.nn, norm, layer).double()
    for tensor in theirs.state_dict().values():
        tensor += 0.3 * torch.randn_like(tensor)
    return ex.load_record(ex.cast(build(nn, norm, layer), float), theirs.state_dict()), theirs


def first(output):
    return output[0] if isinstance(output, tuple) else output


def assert_same(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    for key, tensor in theirs.items():
        np.testing.assert_allclose(ours[key], tensor.detach(), 1e-9, 1e-9, err_msg=key, strict=True)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("layer", LAYERS)
def test_two_training_calls_and_an_evaluation_match_pytorch(norm, layer):
    (ours, theirs), x = twins(norm, layer), LAYERS[layer][1]
    # PyTorch's RNN reads its weights a varying number of times, and each read is an iteration.
    modes = [False] if (layer, norm) == ("rnn", NORMS[3]) else [True, True, False]

    def loss(model):
        total = 0
        for mode in modes:
            output, model = ex.apply(model.train(mode), x)
            total += (first(output) ** 3).sum()
        return total, model

    (value, after), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(ours)
    expected = sum((first(theirs.train(mode)(torch.tensor(x))) ** 3).sum() for mode in modes)
    expected.backward()
    np.testing.assert_allclose(value, expected.item(), 1e-9)
    assert_same(ex.params(grads), {key: x.grad for key, x in theirs.named_parameters()})
    assert_same(ex.to_record(after), theirs.state_dict())


@pytest.mark.parametrize("norm", NORMS[1::2])
def test_reading_the_weight_in_a_training_pass_iterates_where_pytorch_does(norm):
    ours, theirs = twins(norm, "embedding")
    _, after = ex.apply(ours, method=lambda layer: layer.weight)
    assert theirs.weight.shape == (4, 3)
    assert_same(ex.buffers(after), dict(theirs.named_buffers()))


@pytest.mark.parametrize("norm", NORMS[::2])
@pytest.mark.parametrize("dim", [0, 2, -2, -1, None])
def test_weight_norm_splits_a_given_weight_as_pytorch_does(norm, dim):
    theirs, function = torch.nn.Conv1d(2, 3, 4).double(), operator.attrgetter(norm)
    ours = ex.load_record(nn.Conv1d(2, 3, 4, dtype=float), theirs.state_dict())
    ours, theirs = function(nn.utils)(ours, dim=dim), function(torch.nn.utils)(theirs, dim=dim)
    assert_same(ex.to_record(ours), theirs.state_dict())
    assert list(ex.to_record(ours)) == list(theirs.state_dict())


@pytest.mark.parametrize(
    ("norm", "remover", "options"),
    [
        (NORMS[0], "remove_weight_norm", ()),
        (NORMS[1], "remove_spectral_norm", ()),
        (NORMS[2], "parametrize.remove_parametrizations", ()),
        (NORMS[3], "parametrize.remove_parametrizations", ()),
        (NORMS[3], "parametrize.remove_parametrizations", (False,)),
    ],
)
def test_removal_matches_pytorch(norm, remover, options):
    (ours, theirs), function = twins(norm, "linear"), operator.attrgetter(remover)
    for name in ("weight", "bias"):
        ours = function(nn.utils)(ours, name, *options)
        function(torch.nn.utils)(theirs.eval(), name, *options)
        assert_same(ex.to_record(ours), theirs.state_dict())
        for asked in (None, "weight", "bias"):
            expected = torch.nn.utils.parametrize.is_parametrized(theirs, asked)
            assert nn.utils.parametrize.is_parametrized(ours, asked) == expected
    assert jax.tree.structure(ours) == jax.tree.structure(nn.Linear(3, 4).init(KEY))
