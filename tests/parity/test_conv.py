import jax
import numpy as np
import pytest
import torch
from hypothesis import assume, given, strategies as st

import embrax as ex
from embrax import nn
from tests.parity.agreement import assert_agrees, channels_first, ints, normal

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
batches = st.sampled_from([(2,), (), (0,)])


def settings_of(draw, dims):
    groups = draw(st.integers(1, 3))
    return {
        "in_channels": groups * draw(st.integers(1, 2)),
        "out_channels": groups * draw(st.integers(1, 2)),
        "kernel_size": draw(ints(dims, 1, 3 if dims == 3 else 4)),
        "stride": draw(ints(dims, 1, 3)),
        "padding": draw(ints(dims, 0, 3)),
        "dilation": draw(ints(dims, 1, 2)),
        "groups": groups,
    }


def assert_layers_agree(name, settings, input, channels_last, **call):
    theirs = getattr(torch.nn, name)(**settings)
    ours = getattr(nn, name)(**settings, channels_last=channels_last)
    assert ours.weight.shape == theirs.weight.shape

    def run_ours(input, weight, bias):
        return ex.replace(ours, {"weight": weight, "bias": bias})(input, **call)

    def run_theirs(input, weight, bias):
        return torch.func.functional_call(theirs, {"weight": weight, "bias": bias}, input, call)

    run = channels_first(run_ours, len(ours.stride)) if channels_last else run_ours
    assert_agrees(run, run_theirs, input, normal(*ours.weight.shape), normal(*ours.bias.shape))


@pytest.mark.parametrize("dims", [1, 2, 3])
@given(data=st.data(), batch=batches, channels_last=st.booleans())
def test_convolution_matches_pytorch(dims, data, batch, channels_last):
    settings = settings_of(data.draw, dims)
    modes = ["zeros", "reflect", "replicate", "circular"]
    settings["padding_mode"] = data.draw(st.sampled_from(modes))
    if name := data.draw(st.sampled_from([None, None, "same", "valid"])):
        settings.update(padding=name, stride=1)
    input = normal(*batch, settings["in_channels"], *data.draw(ints(dims, 7, 9)))
    assert_layers_agree(f"Conv{dims}d", settings, input, channels_last)


@pytest.mark.parametrize("dims", [1, 2, 3])
@given(data=st.data(), batch=batches, channels_last=st.booleans(), by_size=st.booleans())
def test_transposed_convolution_matches_pytorch(dims, data, batch, channels_last, by_size):
    settings, sizes = settings_of(data.draw, dims), data.draw(ints(dims, 3, 6))
    kernel, stride, padding, dilation = (
        np.array(settings[name]) for name in ("kernel_size", "stride", "padding", "dilation")
    )
    least = (np.array(sizes) - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1
    assume(least.min() > 0)
    extra = data.draw(ints(dims, 0, 2)) % (stride if by_size else np.maximum(stride, dilation))
    call = {"output_size": (least + extra).tolist()} if by_size else {}
    settings["output_padding"] = 0 if by_size else tuple(extra.tolist())
    input = normal(*batch, settings["in_channels"], *sizes)
    assert_layers_agree(f"ConvTranspose{dims}d", settings, input, channels_last, **call)


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_initial_weights_have_pytorchs_range(name):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(64, 512, 3, groups=2)
    ours = getattr(nn, name)(64, 512, 3, groups=2).init(jax.random.key(0))
    for key, expected in theirs.state_dict().items():
        got = np.asarray(getattr(ours, key))
        np.testing.assert_allclose(abs(got).max(), expected.abs().max(), rtol=0.02)
        np.testing.assert_allclose(got.std(), expected.std(), rtol=0.1)


@given(ints(2, 1, 3), ints(2, 1, 2), ints(2, 0, 2), ints(2, 1, 3), batches)
def test_unfold_and_fold_match_pytorch(kernel, dilation, padding, stride, batch):
    window, image = (kernel, dilation, padding, stride), normal(*batch, 2, 5, 6)

    def both_ways(functional):
        def run(input):
            columns = functional.unfold(input, *window)
            return functional.fold(columns * weights, (5, 6), *window)

        shape = torch.nn.functional.unfold(torch.tensor(image), *window).shape
        weights = normal(*shape) if functional is nn.functional else torch.tensor(normal(*shape))
        return run

    assert_agrees(both_ways(nn.functional), both_ways(torch.nn.functional), image)
