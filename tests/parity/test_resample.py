import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import assume, given, strategies as st

from embrax import nn
from embrax.nn.functional import resample_tables
from tests.parity.agreement import assert_agrees, channels_first, ints, normal

RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}
MODES = [
    (mode, False) for mode in ("nearest", "nearest-exact", "area", *RANKS) if mode != "lanczos"
]
MODES += [(mode, True) for mode in ("bilinear", "bicubic", "lanczos")]


@pytest.mark.parametrize(("mode", "antialias"), MODES)
@given(data=st.data(), batch=st.sampled_from([2, 1, 0]), channels_last=st.booleans())
def test_interpolation_matches_pytorch(mode, antialias, data, batch, channels_last):
    dims = RANKS.get(mode) or data.draw(st.integers(1, 3))
    settings = {"mode": mode, "antialias": antialias}
    if mode in RANKS and mode != "lanczos":
        settings["align_corners"] = data.draw(st.sampled_from([None, True, False]))
    if data.draw(st.booleans()):
        settings["size"] = data.draw(ints(dims, 1, 12))
    else:
        factors = st.sampled_from([2, 0.5, 1, 0.37, 0.71, 1.63, 3])
        settings["scale_factor"] = data.draw(factors | st.tuples(*[factors] * dims))
        settings["recompute_scale_factor"] = data.draw(st.sampled_from([None, True, False]))
    ours = functools.partial(nn.functional.interpolate, **settings, channels_last=channels_last)
    theirs = functools.partial(torch.nn.functional.interpolate, **settings)
    input = normal(batch, 2, *data.draw(ints(dims, 3, 9)))
    # With antialias and an output one pixel wide, PyTorch repeats its first row in all the others.
    assume(not antialias or theirs(torch.tensor(input)).shape[-1] > 1)
    assert_agrees(channels_first(ours, dims) if channels_last else ours, theirs, input)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_rounds_as_pytorch_does_in_float32(mode):
    for size, count in itertools.product(range(1, 100), repeat=2):
        input = torch.arange(size, dtype=torch.float32)[None, None, None]
        expected = torch.nn.functional.interpolate(input, (1, count), mode=mode).flatten()
        got = resample_tables.nearest(resample_tables.Stretch(size, count, None), mode != "nearest")
        assert got.tolist() == expected.tolist(), (size, count)


@pytest.mark.parametrize(("mode", "antialias"), MODES)
@pytest.mark.parametrize("factor", [1.2, 2.2])
def test_a_factor_that_keeps_or_doubles_the_size_matches_pytorch(mode, antialias, factor):
    for dims in [RANKS[mode]] if mode in RANKS else [1, 2, 3]:
        input = normal(1, 2, *(4, 20, 3)[:dims]).astype(np.float32)
        settings = {"scale_factor": factor, "mode": mode, "antialias": antialias}
        expected = torch.nn.functional.interpolate(torch.tensor(input), **settings)
        got = nn.functional.interpolate(input, **settings)
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["PixelShuffle", "PixelUnshuffle"])
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.parametrize("factor", [1, 2, 3])
def test_pixel_shuffles_match_pytorch(name, batch, factor):
    input = normal(*batch, 2 * factor**2, 2 * factor, 3 * factor)
    ours, theirs = getattr(nn, name)(factor), getattr(torch.nn, name)(factor)
    if input.size:
        assert_agrees(ours, theirs, input)
    else:
        assert ours(input).shape == (0, *theirs(torch.ones(input.shape[1:])).shape)
