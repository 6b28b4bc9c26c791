from functools import partial

import numpy as np

import embrax as ex
from embrax import nn
from embrax.testing import Case, ErrorCase

F = nn.functional
STYLES = {"Reflection": "reflect", "Replication": "edge", "Circular": "wrap"}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def padded(kind, module, x):
    pairs = [(0, 0), (0, 0), *np.reshape(module.padding, (-1, 2))[::-1]]
    if kind in STYLES:
        return np.pad(x, pairs, STYLES[kind])
    return np.pad(x, pairs, constant_values=1.5 if kind == "Constant" else 0)


def pad_case(kind, dims):
    name, value = f"{kind}Pad{dims}d", [1.5] if kind == "Constant" else []
    make = partial(getattr(nn, name), (2, 1, 0, 1, 1, 0)[: 2 * dims], *value)
    return Case(name, make, (normal(2, 2, *(2, 2, 3)[-dims:]),), partial(padded, kind))


def shuffled(module, x):
    output = np.zeros((len(x), x.shape[1] // 4, 2 * x.shape[2], 2 * x.shape[3]))
    for row, column in np.ndindex(2, 2):
        output[..., row::2, column::2] = x[:, 2 * row + column :: 4]
    return output


def unshuffled(module, x):
    planes = np.ndindex(x.shape[1], 2, 2)
    return np.stack([x[:, c, row::2, column::2] for c, row, column in planes], 1)


def bilinear(module, x):
    for axis, count in zip((2, 3), module.size, strict=True):
        size = x.shape[axis]
        centres = (np.arange(count) + 0.5) * size / count - 0.5
        x = np.apply_along_axis(partial(np.interp, centres, np.arange(size)), axis, x)
    return x


class Upsamplings(ex.Module):
    nearest: nn.UpsamplingNearest2d
    bilinear: nn.UpsamplingBilinear2d

    def __call__(self, x):
        return self.nearest(x), self.bilinear(x)


CASES = [
    *(pad_case(kind, dims) for kind in ("Constant", "Zero", *STYLES) for dims in (1, 2, 3)),
    Case("Identity", partial(nn.Identity, 4, unused=True), (normal(2, 3),), lambda _, x: x),
    Case("Flatten", partial(nn.Flatten), (normal(2, 3, 2),), lambda _, x: x.reshape(2, 6)),
    Case(
        "Unflatten",
        partial(nn.Unflatten, 1, (-1, 2)),
        (normal(2, 6),),
        lambda _, x: x.reshape(2, 3, 2),
    ),
    Case("PixelShuffle", partial(nn.PixelShuffle, 2), (normal(2, 8, 2, 3),), shuffled),
    Case("PixelUnshuffle", partial(nn.PixelUnshuffle, 2), (normal(2, 2, 2, 4),), unshuffled),
    Case(
        "Upsample", partial(nn.Upsample, (3, 5), mode="bilinear"), (normal(2, 2, 4, 3),), bilinear
    ),
    Case(
        "Upsampling2d",
        partial(Upsamplings, nn.UpsamplingNearest2d((1, 4)), nn.UpsamplingBilinear2d((1, 4))),
        (normal(1, 2, 1, 2),),
        lambda _, x: (x.repeat(2, -1), x @ [[3, 2, 1, 0], [0, 1, 2, 3]] / 3),
    ),
    Case(
        "ChannelShuffle",
        partial(nn.ChannelShuffle, 2),
        (normal(1, 6, 2),),
        lambda _, x: x[:, [0, 3, 1, 4, 2, 5]],
    ),
]

row, image = normal(1, 1, 3), normal(1, 1, 3, 3)

ERRORS = [
    ErrorCase(name, run, ex.ConfigError, match)
    for name, run, match in [
        ("Pad-sides", partial(nn.ReflectionPad2d, (1, 1)), r"sequence of 4.*\(1, 1\)"),
        ("Pad-odd", partial(F.pad, row, (1, 1, 1)), "pairs of whole numbers"),
        ("Pad-mode", partial(F.pad, row, (1, 1), "edge"), "'replicate'.*but got 'edge'"),
        ("Pad-value", partial(F.pad, row, (1, 1), "reflect", 2.0), "needs mode='constant'"),
        ("Pad-dtype", partial(F.pad, np.ones(2, np.uint8), (1, 1), value=-1), "dtype uint8"),
        ("Unflatten-sizes", partial(nn.Unflatten, 1, (-1, -1)), "at most one -1"),
        ("Upsample-no-size", nn.Upsample, "exactly one of size and scale_factor"),
        ("Upsample-factor", partial(nn.Upsample, scale_factor=0), "above 0"),
        ("Upsample-corners", partial(nn.Upsample, 2, align_corners=True), "must be None in"),
        ("Upsample-recompute", partial(nn.Upsample, 2, recompute_scale_factor=True), "needs"),
        ("Upsample-antialias", partial(F.interpolate, row, 2, antialias=True), "got 'nearest'"),
        ("Upsample-lanczos", partial(F.interpolate, image, 2, mode="lanczos"), "antialias=True"),
    ]
] + [
    ErrorCase(name, run, ex.ShapeError, match)
    for name, run, match in [
        ("Pad-reflect", partial(nn.ReflectionPad1d(3), row), r"at most 2, but got \(3, 3\)"),
        ("Pad-wrap", partial(nn.CircularPad1d(4), row), r"at most 3, but got \(4, 4\)"),
        ("Pad-crop", partial(nn.ZeroPad1d(-2), row), "crops too much"),
        ("Pad-rank", partial(nn.ZeroPad2d(1), normal(3)), "covers 2 axes"),
        ("Flatten-axis", partial(nn.Flatten(), normal(3)), "start_dim=1 is not an axis"),
        ("Flatten-order", partial(nn.Flatten(2, 1), row), "must not come after"),
        ("Unflatten-size", partial(nn.Unflatten(2, (2, -1)), row), r"size 3, into \(2, -1\)"),
        ("PixelShuffle-channels", partial(nn.PixelShuffle(2), image), "C divisible by 4"),
        ("PixelUnshuffle-size", partial(nn.PixelUnshuffle(2), image), "downscale_factor=2"),
        ("ChannelShuffle-groups", partial(nn.ChannelShuffle(2), image), "divide the 1 channels"),
        ("Upsample-rank", partial(nn.Upsample(2, mode="bilinear"), row), "takes a 4-D input"),
        ("Upsample-sizes", partial(nn.Upsample((2,)), image), "each of the 2 spatial axes"),
        ("Upsample-nothing", partial(nn.Upsample(scale_factor=0.1), row), "leaves nothing"),
    ]
]
