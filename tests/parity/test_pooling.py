import functools
import math
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from hypothesis import assume, given, strategies as st

from embrax import nn
from embrax.nn.functional import maxima, windowed_reductions as pools
from tests.parity.agreement import assert_agrees, channels_first, ints, normal

every_rank = pytest.mark.parametrize("dims", [1, 2, 3])
batches = st.sampled_from([(2,), (), (0,)])


def input_of(draw, dims, low=5, high=8):
    return normal(*draw(batches), 2, *draw(ints(dims, low, high)))


def awkward(input):
    """The input with many ties, and with some NaN and -inf."""
    return np.select([input > 1.5, input < -0.3], [np.nan, -np.inf], input.round())


def window_of(draw, dims):
    kernel = draw(ints(dims, 1, 3 if dims == 3 else 4))
    return {
        "kernel_size": kernel,
        "stride": draw(st.none() | ints(dims, 1, 4)),
        "padding": tuple(draw(st.integers(0, size // 2)) for size in kernel),
        "ceil_mode": draw(st.booleans()),
    }


def assert_pools_agree(draw, name, dims, input, **settings):
    channels_last = draw(st.booleans())
    ours = getattr(nn, f"{name}{dims}d")(**settings, channels_last=channels_last)
    if "_random_samples" in settings:
        settings["_random_samples"] = torch.tensor(settings["_random_samples"])
    theirs = getattr(torch.nn, f"{name}{dims}d")(**settings)
    assert_agrees(channels_first(ours, dims) if channels_last else ours, theirs, input)


@every_rank
@pytest.mark.parametrize("form", [maxima.sliding_maxima, maxima.plain_maxima], ids=["cpu", "plain"])
@given(data=st.data())
def test_max_pool_matches_pytorch_with_ties_and_nan(dims, form, data):
    settings = window_of(data.draw, dims) | {"dilation": data.draw(ints(dims, 1, 2))}
    input = awkward(input_of(data.draw, dims, 7, 9))
    with mock.patch.object(pools, "sliding_maxima", form):
        assert_pools_agree(data.draw, "MaxPool", dims, input, **settings, return_indices=True)


@every_rank
@given(data=st.data(), count_include_pad=st.booleans())
def test_average_pool_matches_pytorch(dims, data, count_include_pad):
    settings = window_of(data.draw, dims) | {"count_include_pad": count_include_pad}
    if dims > 1:
        settings["divisor_override"] = data.draw(st.sampled_from([None, None, 3, -2]))
    assert_pools_agree(data.draw, "AvgPool", dims, input_of(data.draw, dims), **settings)


@every_rank
@given(data=st.data(), norm_type=st.sampled_from([2, 1, 1.5, 4, math.inf, -math.inf]))
def test_lp_pool_matches_pytorch_with_zeros(dims, data, norm_type):
    settings = window_of(data.draw, dims) | {"norm_type": norm_type}
    del settings["padding"]
    if dims == 1:
        settings["kernel_size"] = settings["kernel_size"][0]
    input = input_of(data.draw, dims)
    input = np.where(abs(input) < 0.7, 0, abs(input) if norm_type == 1.5 else input)
    assert_pools_agree(data.draw, "LPPool", dims, input, **settings)


@every_rank
@pytest.mark.parametrize("name", ["AdaptiveAvgPool", "AdaptiveMaxPool"])
@given(data=st.data())
def test_adaptive_pool_matches_pytorch_with_ties_and_nan(dims, name, data):
    size = st.integers(1, 7) if dims == 1 else st.integers(1, 7) | st.none()
    settings = {"output_size": data.draw(st.tuples(*[size] * dims))}
    if name == "AdaptiveMaxPool":
        settings["return_indices"] = True
    input = input_of(data.draw, dims, 1, 8)
    input = awkward(input) if data.draw(st.booleans()) else input
    assert_pools_agree(data.draw, name, dims, input, **settings)


@pytest.mark.parametrize("dims", [2, 3])
@given(data=st.data(), seed=st.integers(0, 9))
def test_fractional_pool_matches_pytorch_with_ties_and_nan(dims, data, seed):
    settings = {
        "kernel_size": data.draw(ints(dims, 1, 3)),
        "_random_samples": np.random.default_rng(seed).random((2, 2, dims)),
        "return_indices": True,
    }
    if data.draw(st.booleans()):
        settings["output_size"] = data.draw(ints(dims, 1, 5))
    else:
        settings["output_ratio"] = data.draw(st.tuples(*[st.floats(0.2, 0.6)] * dims))
    input = awkward(input_of(data.draw, dims, 8, 11))
    with jax.enable_x64():
        assert_pools_agree(data.draw, "FractionalMaxPool", dims, input, **settings)


@every_rank
@given(data=st.data())
def test_unpooling_matches_pytorch(dims, data):
    window = window_of(data.draw, dims)
    del window["ceil_mode"]
    # Where windows overlap, PyTorch counts a maximum's gradient once for each that it won.
    window["stride"] = tuple(np.maximum(window["stride"] or 1, window["kernel_size"]).tolist())
    input = input_of(data.draw, dims)
    assume(input.size)

    def there_and_back(functional, input):
        pooled = getattr(functional, f"max_pool{dims}d")(input, **window, return_indices=True)
        unpool = getattr(functional, f"max_unpool{dims}d")
        return unpool(*pooled, **window, output_size=list(input.shape[-dims:]))

    both = (functools.partial(there_and_back, f) for f in (nn.functional, torch.nn.functional))
    assert_agrees(*both, input)
