import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax.nn import functional as F


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_far_point_reads_zeros_and_a_nan_point_gives_nan(mode):
    image = np.full((1, 1, 2, 2), np.inf, np.float32)
    grid = np.float32([[[[1e30, 0], [0, -np.inf], [np.nan, 0]]]])
    np.testing.assert_array_equal(F.grid_sample(image, grid, mode), [[[[0, 0, np.nan]]]])


def test_autocast_does_not_round_a_grid():
    with ex.autocast(jnp.bfloat16):
        grid = F.affine_grid(np.eye(2, 3, dtype=np.float32)[None], (1, 1, 1, 999), True)
    np.testing.assert_allclose(grid[0, 0, :, 0], np.linspace(-1, 1, 999), atol=1e-6)
