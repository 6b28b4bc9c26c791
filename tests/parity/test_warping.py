import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from embrax.nn import functional as F
from tests.parity.agreement import assert_agrees, channels_first, normal

MODES = [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")]
PADDINGS = ["zeros", "border", "reflection"]


def twins(name, **settings):
    return (functools.partial(getattr(f, name), **settings) for f in (F, torch.nn.functional))


@pytest.mark.parametrize(("dims", "mode"), MODES)
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sample_matches_pytorch(dims, mode, padding_mode, align_corners):
    # Quarters land on the centres and the edges of pixels, where the gradient has its kinks.
    exact = np.array(list(itertools.product(np.arange(-13, 14) / 4, repeat=2)))[:, [0, 1, 0][:dims]]
    points = np.stack([exact, 2 * normal(*exact.shape)])
    grid = points.reshape(2, *(27, 9, 3) if dims == 3 else (27, 27), dims)
    sizes = ((1, 3, 5) if align_corners else (2, 1, 4)) if dims == 3 else (3, 5)
    settings = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_agrees(*twins("grid_sample", **settings), normal(2, 3, *sizes), grid)


def test_grid_sample_takes_channels_last():
    ours = channels_first(functools.partial(F.grid_sample, channels_last=True), 2)
    theirs = functools.partial(torch.nn.functional.grid_sample, align_corners=False)
    assert_agrees(ours, theirs, normal(2, 3, 4, 5), normal(2, 3, 2, 2))


def test_grid_sample_finds_the_pixels_of_a_wide_image_in_half_precision():
    image, grid = (jnp.asarray(x, jnp.bfloat16) for x in (normal(1, 1, 2, 999), normal(1, 9, 9, 2)))
    tensors = [torch.tensor(np.asarray(x, np.float64)) for x in (image, grid)]
    expected = torch.nn.functional.grid_sample(*tensors, align_corners=False)
    got = F.grid_sample(image, grid)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(got, np.float64), expected, 2**-8, 1e-3)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (1, 1, 1, 3), (2, 1, 2, 3, 4)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_affine_grid_matches_pytorch(size, align_corners):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    assert_agrees(*twins("affine_grid", size=size, align_corners=align_corners), theta)
