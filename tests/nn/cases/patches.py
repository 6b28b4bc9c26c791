"""Patches, unpooling and warps, against loops over pixels."""

from functools import partial

import numpy as np

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from embrax.testing import Case, ErrorCase

IMAGE = np.random.default_rng(0).standard_normal((1, 2, 2, 3))
GRID = np.array([[[[-0.4, 0.3], [0.5, -0.1]]]])


class Overlaps(ex.Module):
    unfold: nn.Unfold
    fold: nn.Fold

    def __call__(self, x):
        return self.unfold(x), self.fold(self.unfold(x))


def overlaps(_, x):
    return np.stack([x[..., :2].reshape(1, 8), x[..., 1:].reshape(1, 8)], -1), x * [1, 2, 1]


class Unpools(ex.Module):
    one: nn.MaxUnpool1d
    two: nn.MaxUnpool2d
    three: nn.MaxUnpool3d

    def __call__(self, x, indices):
        layers = enumerate((self.one, self.two, self.three))
        shapes = [(layer, (1, *(1,) * axes, 2)) for axes, layer in layers]
        return [layer(x.reshape(to), indices.reshape(to)) for layer, to in shapes]


def unpooled(_, x, indices):
    shapes = (1, 4), (1, 2, 4), (1, 2, 2, 4)
    return [np.bincount(indices, x, np.prod(shape)).reshape(shape) for shape in shapes]


class Warp(ex.Module):
    """The functions have no layer of their own."""

    def __call__(self, x, theta):
        grid = F.affine_grid(theta, (1, 2, 1, 2), align_corners=True)
        return F.grid_sample(x, grid, padding_mode="border", align_corners=True)


def warped(_, x, theta):
    points = theta[0] @ [[-1, 1], [0, 0], [1, 1]]
    across, down = (
        np.maximum(1 - abs((point[:, None] + 1) / 2 * (size - 1) - np.arange(size)), 0)
        for point, size in zip(points, (3, 2), strict=True)
    )
    return np.einsum("nchw,ph,pw->ncp", x, down, across)[:, :, None]


CASES = [
    Case("Unfold-Fold", partial(Overlaps, nn.Unfold(2), nn.Fold((2, 3), 2)), (IMAGE,), overlaps),
    Case(
        "MaxUnpool",
        partial(Unpools, nn.MaxUnpool1d(2), nn.MaxUnpool2d(2), nn.MaxUnpool3d(2)),
        (np.array([0.5, -2.0]), np.array([1, 2])),
        unpooled,
    ),
    Case("grid_sample", Warp, (IMAGE, np.array([[[0.5, 0.1, 0.2], [0.3, 0.9, -0.1]]])), warped),
]

VOLUME, THETA = IMAGE[None], np.zeros((1, 2, 3))

ERRORS = [
    ErrorCase(name, run, ex.ConfigError, match)
    for name, run, match in [
        ("Unfold-kernel", partial(nn.Unfold, (1, 2, 3)), "kernel_size.*sequence of 2"),
        ("Fold-size", partial(nn.Fold, 0, 2), "output_size.*at least 1"),
        ("MaxUnpool-stride", partial(nn.MaxUnpool2d, 2, 0), "stride"),
        ("grid_sample-mode", partial(F.grid_sample, IMAGE, GRID, "trilinear"), "'bilinear'"),
        ("grid_sample-padding", partial(F.grid_sample, IMAGE, GRID, padding_mode="edge"), "border"),
        ("affine_grid-size", partial(F.affine_grid, THETA, (4, 4)), r"\(N, C, H, W\)"),
    ]
] + [
    ErrorCase(name, run, ex.ShapeError, match)
    for name, run, match in [
        ("grid_sample-layout", partial(F.grid_sample, IMAGE, IMAGE), r"\(N, H', W', 2\)"),
        ("grid_sample-batch", partial(F.grid_sample, IMAGE, GRID.repeat(2, 0)), "same N"),
        ("grid_sample-integers", partial(F.grid_sample, IMAGE, GRID.astype(int)), "grid must"),
        ("grid_sample-empty", partial(F.grid_sample, IMAGE[..., :0], GRID), "at least 1"),
        ("grid_sample-bicubic", partial(F.grid_sample, VOLUME, VOLUME, "bicubic"), "4-D input"),
        ("affine_grid-batch", partial(F.affine_grid, THETA, (2, 1, 4, 4)), r"shape \(2, 2, 3\)"),
    ]
]
