"""The layers and functions that PyTorch's own table of modules leaves out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.parity.agreement import assert_agrees, channels_first, normal
from tests.support import KEY

TF = torch.nn.functional


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("Unfold", ((2, 3), (2, 1), 1, (1, 2)), (2, 2, 4, 5)),
        ("Fold", ((4, 5), (2, 3), (2, 1), 1, (1, 2)), (12, 12)),
        ("ChannelShuffle", (2,), (2, 6, 3)),
        ("UpsamplingNearest2d", (None, 1.5), (1, 2, 2, 3)),
        ("UpsamplingBilinear2d", ((3, 5),), (1, 2, 2, 3)),
        ("RReLU", (0.1, 0.6), (3, 4)),
    ],
)
def test_layer_matches_pytorch_in_eval_mode(name, settings, shape):
    assert_agrees(*(getattr(n, name)(*settings).eval() for n in (nn, torch.nn)), normal(*shape))


def test_channel_shuffle_takes_channels_last():
    ours = channels_first(nn.ChannelShuffle(3, channels_last=True), 1)
    assert_agrees(ours, torch.nn.ChannelShuffle(3), normal(2, 6, 2))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_max_unpool_matches_pytorch(dims):
    image = torch.tensor(normal(2, 2, *(5,) * dims))
    values, indices = getattr(TF, f"max_pool{dims}d")(image, 2, 3, 1, return_indices=True)
    ours, theirs = (getattr(n, f"MaxUnpool{dims}d")(2, 3, 1) for n in (nn, torch.nn))
    assert_agrees(
        lambda x: ours(x, indices.numpy(), image.shape),
        lambda x: theirs(x, indices, image.shape),
        values.numpy(),
    )


def test_conv_tbc_matches_pytorch():
    twins = (functools.partial(f.conv_tbc, pad=1) for f in (F, TF))
    assert_agrees(*twins, normal(5, 2, 3), normal(2, 3, 4), normal(4))


INDICES = np.array([1, 4, 1, 0, 2, 2, 3, 0])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("input", "offsets", "settings"),
    [
        (INDICES.reshape(2, 4), None, {"max_norm": 1.5}),
        (INDICES, [0, 0, 4, 6, 8], {"padding_idx": -3}),
        (INDICES, [0, 3, 3, 8], {"include_last_offset": True}),
    ],
)
def test_embedding_bag_matches_pytorch(mode, input, offsets, settings):
    def bags(n, convert, weight, *shares):
        starts = offsets and convert(offsets)
        layer = n.EmbeddingBag.from_pretrained(weight, False, mode=mode, **settings)
        if n is torch.nn:  # Its layer wraps the weight in a new leaf.
            arguments = convert(input), starts, *shares
            return torch.func.functional_call(layer, {"weight": weight + 0}, arguments)
        return layer(input, starts, *shares)

    weight = normal(5, 3)
    weight[4, 0] = weight[1, 0] = 0.1 if "max_norm" in settings else 9
    shares = [normal(*input.shape)] * (mode == "sum")
    ours = functools.partial(bags, nn, jnp.array)
    assert_agrees(ours, functools.partial(bags, torch.nn, torch.tensor), weight, *shares)


def test_embedding_bag_scales_by_frequency_as_pytorch_s_embedding_does():
    bags = INDICES.reshape(2, 4)
    assert_agrees(
        lambda weight: F.embedding_bag(bags, weight, scale_grad_by_freq=True),
        lambda weight: TF.embedding(torch.tensor(bags), weight, scale_grad_by_freq=True).mean(1),
        normal(5, 3),
    )


@pytest.mark.parametrize("target", [np.array([0, 2, 3, 5, 6, 8]), np.array(7)])
def test_adaptive_softmax_matches_pytorch(target, x64):
    settings = 8, 9, [3, 6], 2.0, True
    theirs = torch.nn.AdaptiveLogSoftmaxWithLoss(*settings).double()
    ours = nn.AdaptiveLogSoftmaxWithLoss(*settings, dtype=float)
    ours, x = ex.load_record(ours, theirs.state_dict()), 9 * normal(*target.shape, 8)

    def loss(model):
        result, rows = model(x, target), np.atleast_2d(x)
        return result.loss, (result.output, model.log_prob(rows), model.predict(rows))

    (value, results), grads = jax.jit(ex.value_and_grad(loss, has_aux=True))(ours)
    result, rows = theirs(torch.tensor(x), torch.tensor(target)), torch.tensor(np.atleast_2d(x))
    result.loss.backward()
    expected = result.loss, result.output, theirs.log_prob(rows), theirs.predict(rows)
    for got, wanted in zip((value, *results), expected, strict=True):
        np.testing.assert_allclose(got, wanted.detach(), 1e-9, strict=True)
    for key, tensor in theirs.named_parameters():
        np.testing.assert_allclose(grads[key], 0 if tensor.grad is None else tensor.grad, 0, 1e-9)


NORMS = [(f"Lazy{kind}Norm{dims}d", dims) for kind in ("Batch", "Instance") for dims in (1, 2, 3)]


@pytest.mark.parametrize(("name", "dims"), [*NORMS, ("SyncBatchNorm", 4)])
def test_norm_matches_pytorch_and_takes_its_size_from_a_record(name, dims):
    x, sizes = normal(2, 3, *(2,) * dims).astype(np.float32), [3] * (name == "SyncBatchNorm")
    lazy, theirs = (getattr(n, name)(*sizes, momentum=0.3) for n in (nn, torch.nn))
    output, ours = jax.jit(ex.apply)(lazy.init(KEY, x), x)
    np.testing.assert_allclose(output, theirs(torch.tensor(x)).detach(), atol=1e-5)
    assert type(ours).__name__ == type(theirs).__name__
    assert list(ex.to_record(ours)) == list(theirs.state_dict())
    for key, tensor in theirs.state_dict().items():
        np.testing.assert_allclose(ex.to_record(ours)[key], tensor, atol=1e-6, strict=True)
    loaded = ex.load_record(lazy, theirs.state_dict())
    assert jax.tree.structure(loaded) == jax.tree.structure(ours)


@pytest.mark.parametrize("name", ["AlphaDropout", "FeatureAlphaDropout"])
@pytest.mark.parametrize("p", [0.3, 1.0])
def test_alpha_dropout_gives_pytorch_s_two_values_as_often(name, p):
    x = np.full((50, 40, 2), 0.7, np.float32)
    ours = np.asarray(ex.apply(getattr(nn, name)(p), x, rng=KEY)[0])
    theirs = getattr(torch.nn, name)(p)(torch.tensor(x)).numpy()
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), 1e-6)
    assert (ours == ours.min()).mean() == pytest.approx(p, abs=0.04)
    assert (ours == ours[..., :1]).all() == (theirs == theirs[..., :1]).all()


def assert_rows_are_distributed_alike(ours, theirs):
    for rows in zip(np.asarray(ours), theirs.numpy(), strict=True):
        assert stats.ks_2samp(*rows, method="asymp").pvalue > 1e-3


def test_rrelu_draws_pytorch_s_slopes_and_has_them_as_its_gradient():
    x = np.repeat(np.float32([[-2], [0], [3]]), 2000, 1)
    output, pull = jax.vjp(lambda x: ex.apply(nn.RReLU(0.1, 0.5), x, rng=KEY)[0], x)
    tensor = torch.tensor(x, requires_grad=True)
    torch.nn.RReLU(0.1, 0.5)(tensor).sum().backward()
    (slopes,) = pull(np.ones_like(x))
    np.testing.assert_allclose(output, slopes * x, 1e-6)
    assert_rows_are_distributed_alike(slopes, tensor.grad)


def test_gumbel_softmax_has_pytorch_s_distribution():
    logits = np.repeat(np.float32([[-1], [0], [1.5]]), 3000, 1)
    ours = F.gumbel_softmax(logits, 0.6, dim=0, rng=KEY)
    theirs = TF.gumbel_softmax(torch.tensor(logits), 0.6, dim=0)
    assert_rows_are_distributed_alike(ours, theirs)


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [("eye", (2, 3), ()), ("dirac", (6, 2, 3, 2), (2,)), ("dirac", (2, 3, 4), ())],
)
def test_fixed_initialisers_match_pytorch(name, shape, settings):
    expected = getattr(torch.nn.init, name + "_")(torch.empty(shape), *settings)
    np.testing.assert_array_equal(getattr(nn.init, name)(*settings)(KEY, shape, "f4"), expected)


def test_sparse_initialiser_has_pytorch_s_zeros_and_spread():
    ours = np.asarray(nn.init.sparse(0.25, 2.0)(KEY, (10, 400), "f4"))
    theirs = torch.nn.init.sparse_(torch.empty(10, 400), 0.25, 2.0).numpy()
    np.testing.assert_array_equal((ours == 0).sum(0), (theirs == 0).sum(0))
    np.testing.assert_allclose((ours == 0).mean(1), 0.3, atol=0.08)
    assert stats.ks_2samp(ours.ravel(), theirs.ravel()).pvalue > 1e-3
