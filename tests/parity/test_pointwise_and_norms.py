"""What PyTorch's module table leaves out: kinks, functional forms, and runs of several steps."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import embrax as ex
from embrax import nn
from embrax.nn import activation, dropout, embedding, linear, norm
from embrax.nn.functional import activations, dropouts, embeddings, normalization

pytestmark = pytest.mark.usefixtures("x64")

KINKS = np.array([-800, -21, -6, -3, -1, -0.5, -1e-9, 0, 1e-9, 0.5, 1, 2, 3, 6, 20, 21, 800])


def sample(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_agree(name, call, *inputs):
    """Compares the outputs and gradients of `call(function, convert, *inputs)`."""
    theirs = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = call(getattr(torch.nn.functional, name), torch.tensor, *theirs)
    cotangent = sample(*expected.shape, seed=1)
    expected.backward(torch.tensor(cotangent))

    @jax.jit
    def ours(*inputs):
        function = getattr(nn.functional, name)
        output, pull = jax.vjp(lambda *xs: call(function, np.array, *xs), *inputs)
        return output, *pull(cotangent)

    for a, b in zip(ours(*inputs), [expected.detach(), *(x.grad for x in theirs)], strict=True):
        # PyTorch's hardsigmoid has a float32 constant in its gradient.
        rtol = 1e-7 if name == "hardsigmoid" else 1e-9
        assert_allclose(a, b.numpy(), rtol=rtol, atol=1e-12, strict=True)


def signature(function):
    found = inspect.signature(function).parameters.values()
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [(p.name, p.default) for p in named if p.name not in ("self", "channels_last", "rng")]


@pytest.mark.parametrize("family", [activation, dropout, embedding, linear, norm])
def test_layers_take_pytorchs_arguments(family):
    for name in family.__all__:
        ours, theirs = getattr(nn, name), getattr(torch.nn, name)
        assert signature(ours) == signature(theirs.__init__), name
        if name != "LazyLinear":
            assert signature(ours.__call__) == signature(theirs.forward), name


@pytest.mark.parametrize("family", [activations, dropouts, embeddings, normalization])
def test_functions_take_pytorchs_arguments(family):
    for name in family.__all__:
        if inspect.isfunction(theirs := getattr(torch.nn.functional, name)):
            assert signature(getattr(family, name)) == signature(theirs), name


PLAIN = set(activations.__all__) - {
    "glu",
    "prelu",
    "threshold",
    "softmax",
    "softmin",
    "log_softmax",
    "gumbel_softmax",
}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ()) for name in sorted(PLAIN)),
        ("celu", (3.0,)),
        ("elu", (-2.0,)),
        ("hardshrink", (0.0,)),
        ("hardtanh", (2.0, 2.0)),
        ("leaky_relu", (-3.0,)),
        ("softplus", (-2.0, 1.0)),
        ("softshrink", (0.0,)),
        ("threshold", (1.0, 5.0)),
    ],
    ids=str,
)
def test_activations_agree_at_kinks_and_far_out(name, arguments):
    assert_agree(name, lambda f, _, x: f(x, *arguments), KINKS)


def test_tanh_gelu_and_prelu_agree_at_kinks_and_far_out():
    assert_agree("gelu", lambda f, _, x: f(x, approximate="tanh"), KINKS)
    assert_agree("prelu", lambda f, _, x, slope: f(x, slope), KINKS, np.array([0.3]))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf, -np.inf])
def test_normalize_agrees_at_zeros_and_ties(p):
    x = np.array([[3, -4, 0], [0, 0, 0], [2, -2, 1], [1e-3, 2e-3, 0], [1, -1, 5]])
    assert_agree("normalize", lambda f, _, x: f(x, p, eps=0.1), x)


def test_cosine_similarity_agrees_on_short_and_broadcast_vectors():
    x = np.array([[3, -4, 1], [0, 0, 0], [1e-3, 2e-3, 0]])
    for y in (sample(3), sample(3, 1)):
        assert_agree("cosine_similarity", lambda f, _, x, y: f(x, y, 1, 0.1), x, y)


def test_functional_norms_agree():
    x, weight, bias = sample(2, 4, 3), sample(4, seed=2), sample(4, seed=3)
    for name, call in [
        ("batch_norm", lambda f, _, x, w, b: f(x, None, None, w, b, True)),
        ("batch_norm", lambda f, to, x, w, b: f(x, to(bias), to(weight**2), w, b)),
        ("instance_norm", lambda f, _, x, w, b: f(x, weight=w, bias=b)),
        ("instance_norm", lambda f, to, x, w, b: f(x, to(bias), to(weight**2), w, b, False)),
        ("group_norm", lambda f, _, x, w, b: f(x, 2, w, b)),
    ]:
        assert_agree(name, call, x, weight, bias)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rms_norm_has_pytorchs_default_eps(dtype):
    x = torch.tensor([1e-4, -3e-4], dtype=getattr(torch, dtype))
    output = nn.functional.rms_norm(jnp.asarray(x.float().numpy(), dtype), [2])
    assert_allclose(output.astype(float), torch.nn.functional.rms_norm(x, [2]).float(), rtol=1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": -1, "scale_grad_by_freq": True},
        {"max_norm": 1.5},
        {"max_norm": 2.0, "norm_type": 1.0, "padding_idx": 0},
    ],
    ids=str,
)
def test_embedding_options_agree(options):
    indices = [[0, 4, 2], [2, 2, 4], [1, 1, 0]]
    assert_agree("embedding", lambda f, to, w: f(to(indices), w, **options), sample(5, 3))


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
def test_running_statistics_agree_after_several_batches(name, momentum):
    options = {"momentum": momentum, "affine": True, "track_running_stats": True, "bias": False}
    theirs = getattr(torch.nn, name)(3, dtype=torch.float64, **options)
    ours = getattr(nn, name)(3, dtype=jnp.float64, **options).init(jax.random.key(0))
    for batch in sample(3, 2, 3, 4):
        theirs(torch.tensor(batch))
        _, ours = jax.jit(ex.apply)(ours, batch)
    record = ex.to_record(ours)
    assert list(record) == list(theirs.state_dict())
    for key, expected in theirs.state_dict().items():
        assert_allclose(record[key], expected.numpy(), rtol=1e-12, strict=True)
