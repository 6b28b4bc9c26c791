from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.testing import Case, ErrorCase

F = nn.functional


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def taps(module, counts):
    """Each place in the kernel, with the slices of the larger side that it pairs with."""
    for tap in np.ndindex(*module.kernel_size):
        along = zip(tap, module.dilation, module.stride, counts, strict=True)
        yield (
            (..., *tap),
            (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in along)),
        )


def spans(module):
    return np.multiply(module.dilation, np.subtract(module.kernel_size, 1)) + 1


def add_bias(module, output):
    return output if module.bias is None else (output.T + module.bias[:, None]).T


def convolution(module, x):
    if module.padding == "same":
        pairs = [((span - 1) // 2, span // 2) for span in spans(module)]
    else:
        pairs = [(amount, amount) for amount in module.padding]
    modes = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    x = np.pad(x, [(0, 0), (0, 0), *pairs], modes[module.padding_mode])
    counts = (x.shape[2:] - spans(module)) // module.stride + 1
    x = x.reshape(len(x), module.groups, -1, *x.shape[2:])
    weight = module.weight.reshape(module.groups, -1, *module.weight.shape[1:])
    output = sum(
        np.einsum("goi,ngi...->ngo...", weight[t], x[at]) for t, at in taps(module, counts)
    )
    return add_bias(module, output.reshape(len(x), -1, *counts))


def transposed(module, x, output_size=None):
    sizes, padding = x.shape[2:], np.array(module.padding)
    full = np.subtract(sizes, 1) * module.stride + spans(module)
    wanted = output_size or full - 2 * padding + module.output_padding
    x = x.reshape(len(x), module.groups, -1, *sizes)
    weight = module.weight.reshape(module.groups, -1, *module.weight.shape[1:])
    output = np.zeros((len(x), module.groups, weight.shape[2], *(full + wanted)))
    for tap, at in taps(module, sizes):
        output[at] += np.einsum("gio,ngi...->ngo...", weight[tap], x)
    output = output[(..., *map(slice, padding, padding + wanted))]
    return add_bias(module, output.reshape(len(x), -1, *wanted))


def case(name, shape, *args, **kwargs):
    make = partial(getattr(nn, name.partition("-")[0]), *args, **kwargs)
    return Case(name, make, (normal(*shape),), transposed if "Transpose" in name else convolution)


CASES = [
    case("Conv1d", (2, 2, 5), 2, 3, 2, padding="same", padding_mode="reflect"),
    case("Conv2d", (2, 2, 4, 5), 2, 3, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)),
    case("Conv2d-grouped", (2, 4, 3, 3), 4, 2, 2, groups=2, bias=False),
    case("Conv2d-depthwise", (2, 2, 3, 4), 2, 4, (1, 3), stride=2, padding=(0, 1), groups=2),
    case("Conv3d", (2, 2, 2, 3, 3), 2, 3, (1, 2, 2)),
    case("ConvTranspose1d", (2, 4, 3), 4, 2, 3, stride=2, padding=1, output_padding=1, groups=2),
    case("ConvTranspose2d", (2, 2, 2, 3), 2, 3, 2, stride=(2, 1), dilation=(1, 2)),
    case("ConvTranspose3d", (2, 2, 2, 2, 3), 2, 3, (2, 1, 2), padding=(0, 0, 1)),
    case("LazyConv1d", (2, 2, 4), 3, 2, stride=2),
    case("LazyConv2d", (2, 2, 3, 4), 3, 2, bias=False),
    case("LazyConv3d", (2, 2, 2, 3, 3), 3, (2, 1, 1)),
    case("LazyConvTranspose1d", (2, 2, 3), 3, 2, stride=2, output_padding=1),
    case("LazyConvTranspose2d", (2, 2, 2, 3), 3, 2),
    case("LazyConvTranspose3d", (2, 2, 2, 1, 3), 3, (1, 2, 1), bias=False),
]


def call(layer, *shape, **kwargs):
    return lambda: layer.init(jax.random.key(0))(np.ones(shape, np.float32), **kwargs)


ERRORS = [
    ErrorCase(f"Conv-{name}", run, ex.ConfigError, match)
    for name, run, match in [
        ("groups", partial(nn.Conv2d, 3, 4, 1, groups=2), "in_channels .* groups=2, but got 3"),
        ("kernel", partial(nn.Conv2d, 1, 1, (3, 3, 3)), r"kernel_size .* 2 such.*\(3, 3, 3\)"),
        ("stride", partial(nn.Conv1d, 1, 1, 3, stride=0), "stride .* at least 1"),
        ("negative-padding", partial(nn.Conv1d, 1, 1, 3, padding=-1), "padding .* at least 0"),
        ("named-padding", partial(nn.Conv1d, 1, 1, 3, padding="SAME"), "'same', 'valid'"),
        ("strided-same", partial(nn.Conv1d, 1, 1, 3, 2, "same"), "'same' needs stride 1"),
        ("mode", partial(nn.ConvTranspose1d, 1, 1, 3, padding_mode="reflect"), "'zeros', but"),
        ("output-padding", partial(nn.ConvTranspose1d, 1, 1, 3, 2, 0, 2), "smaller than stride"),
        ("unsized", lambda: nn.LazyConv1d(1, 1)(np.ones((1, 1))), "does not know its input size"),
    ]
] + [
    ErrorCase(f"Conv-{name}", run, ex.ShapeError, match)
    for name, run, match in [
        ("channels", call(nn.Conv2d(3, 1, 1), 1, 4, 2, 2), "Conv2d: .* 3 channels on axis 1.* 4"),
        ("rank", call(nn.Conv2d(1, 1, 1), 2, 2), r"4-D \(N, C, H, W\) or 3-D .*\(2, 2\)"),
        ("small", call(nn.Conv1d(1, 1, 3, dilation=2), 1, 4), r"spans \(5,\).*only \(4,\)"),
        ("cropped-away", call(nn.ConvTranspose1d(1, 1, 1, padding=1), 1, 2), "leaves an output"),
        ("output-size", call(nn.ConvTranspose1d(1, 1, 2, 2), 1, 2, output_size=[6]), "between"),
        ("bias", partial(F.conv1d, normal(1, 2), normal(3, 1, 1), normal(1)), r"\(3,\), but"),
        ("weight", partial(F.conv2d, normal(1, 2, 2), normal(3, 1, 1)), "weight must be 4-D"),
        ("fold", partial(F.fold, normal(4, 3), (3, 3), 2), r"C \* 4, 4\), but got \(4, 3\)"),
    ]
]
