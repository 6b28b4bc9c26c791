import itertools
import math
from functools import partial

import numpy as np

import embrax as ex
from embrax import nn
from embrax.testing import Case, ErrorCase


def distinct(*shape):
    """Values that stay apart in bfloat16, so that no maximum is near a tie."""
    size = math.prod(shape)
    return (np.random.default_rng(shape).permutation(size).reshape(shape) - size // 2 + 0.5) / 32


def sliding(module, x):
    """For each spatial axis, the positions of each window, with those in the padding."""
    names = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1}
    settings = (np.broadcast_to(getattr(module, *item), x.ndim - 2) for item in names.items())
    windows = []
    for size, kernel, stride, padding, dilation in zip(x.shape[2:], *settings, strict=True):
        span = dilation * (kernel - 1) + 1
        steps = (size + 2 * padding - span) / stride
        count = (math.ceil if module.ceil_mode else math.floor)(steps) + 1
        starts = [i * stride - padding for i in range(count)]
        ends = [min(start + span, size + padding) for start in starts if start < size]
        windows.append([range(*ends, dilation) for ends in zip(starts, ends, strict=False)])
    return windows


def adaptive(module, x):
    wanted = np.broadcast_to(module.output_size, x.ndim - 2)
    counts = [count or size for count, size in zip(wanted, x.shape[2:], strict=True)]
    return [
        [range(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count)]
        for size, count in zip(x.shape[2:], counts, strict=True)
    ]


def pool(x, windows, reduce):
    """`reduce(values, places, size with padding)` for each window."""
    output = []
    for window in itertools.product(*windows):
        along = zip(window, x.shape[2:], strict=True)
        inside = [[i for i in positions if 0 <= i < size] for positions, size in along]
        places = np.ravel_multi_index(np.ix_(*inside), x.shape[2:]).ravel()
        values = x.reshape(*x.shape[:2], -1)[..., places]
        output.append(reduce(values, places, math.prod(map(len, window))))
    return np.stack(output, -1).reshape(*x.shape[:2], *map(len, windows))


def maximum(windows, module, x):
    values = pool(x, windows(module, x), lambda values, *_: values.max(-1))
    indices = pool(x, windows(module, x), lambda values, places, _: places[values.argmax(-1)])
    return (values, indices) if module.return_indices else values


def average(windows, module, x):
    def mean(values, places, size):
        count = size if getattr(module, "count_include_pad", False) else len(places)
        return values.sum(-1) / (getattr(module, "divisor_override", None) or count)

    return pool(x, windows(module, x), mean)


def norm(module, x):
    p = module.norm_type
    return pool(x, sliding(module, x), lambda values, *_: (values**p).sum(-1) ** (1 / p))


def fractional(module, x):
    def windows(samples, module, x):
        along = zip(x.shape[2:], module.kernel_size, module.output_size, samples, strict=True)
        for size, kernel, count, u in along:
            step = (size - kernel) / max(count - 1, 1)
            starts = [int((i + u) * step) - int(u * step) for i in range(count - 1)]
            yield [range(start, start + kernel) for start in [*starts, size - kernel]]

    output = np.zeros((*x.shape[:2], *module.output_size))
    for n, c in np.ndindex(x.shape[:2]):
        samples, plane = module._random_samples[n, c][:: -1 if x.ndim == 4 else 1], x[[n]][:, [c]]
        found = list(windows(samples, module, plane))
        output[n, c] = pool(plane, found, lambda values, *_: values.max(-1))[0, 0]
    return output


REFERENCES = {
    "MaxPool": partial(maximum, sliding),
    "AvgPool": partial(average, sliding),
    "LPPool": norm,
    "AdaptiveMaxPool": partial(maximum, adaptive),
    "AdaptiveAvgPool": partial(average, adaptive),
    "FractionalMaxPool": fractional,
}


def case(name, shape, *args, **kwargs):
    make = partial(getattr(nn, name), *args, **kwargs)
    return Case(name, make, (distinct(2, 2, *shape),), REFERENCES[name[:-2]])


def samples(dims):
    return np.resize([0.15, 0.85, 0.5, 0.8, 0.2], (2, 2, dims))


CASES = [
    case("MaxPool1d", (6,), 2, 2, 1, dilation=2, ceil_mode=True, return_indices=True),
    case("MaxPool2d", (3, 4), 2, stride=(1, 2)),
    case("MaxPool3d", (2, 3, 4), (1, 1, 2)),
    case("AvgPool1d", (6,), 3, 2, 1, ceil_mode=True),
    case("AvgPool2d", (3, 4), 2, padding=1, count_include_pad=False),
    case("AvgPool3d", (2, 3, 4), (2, 1, 2), divisor_override=3),
    case("LPPool1d", (5,), 2, 3, 2),
    case("LPPool2d", (3, 4), 4, 2),
    case("LPPool3d", (2, 2, 4), 2, (2, 1, 2)),
    case("AdaptiveMaxPool1d", (5,), 3, return_indices=True),
    case("AdaptiveMaxPool2d", (3, 5), (None, 2)),
    case("AdaptiveMaxPool3d", (2, 3, 4), (1, 2, 2)),
    case("AdaptiveAvgPool1d", (5,), 3),
    case("AdaptiveAvgPool2d", (3, 4), 1),
    case("AdaptiveAvgPool3d", (2, 3, 4), (None, 2, 2)),
    case("FractionalMaxPool2d", (3, 5), 2, (2, 3), _random_samples=samples(2)),
    case("FractionalMaxPool3d", (2, 2, 5), (1, 2, 2), (2, 1, 3), _random_samples=samples(3)),
]


def call(layer, *shape, dtype=np.float32):
    return partial(layer, np.ones(shape, dtype))


sampled = partial(nn.FractionalMaxPool2d, 2, 2, None, False)
unpool = partial(nn.functional.max_unpool1d, np.ones((1, 2)), kernel_size=2)

ERRORS = [
    ErrorCase(f"Pool-{name}", run, ex.ConfigError, match)
    for name, run, match in [
        ("padding", partial(nn.MaxPool2d, 3, padding=2), "at most half of kernel_size 3.* 2"),
        ("kernel", partial(nn.AvgPool2d, 2.5), "kernel_size must be a whole number.*2.5"),
        ("divisor", partial(nn.AvgPool2d, 2, divisor_override=0), "other than 0"),
        ("norm", partial(nn.LPPool1d, 0, 2), "norm_type must be a number other than 0"),
        ("output-size", partial(nn.AdaptiveAvgPool2d, (1, 2, 3)), r"2 such.*\(1, 2, 3\)"),
        ("no-target", partial(nn.FractionalMaxPool2d, 2), "exactly one of output_size"),
        ("ratio", partial(nn.FractionalMaxPool2d, 2, output_ratio=1.5), "between 0 and 1"),
        ("sample-range", lambda: sampled(samples(2) + 1), r"lie in \[0, 1\]"),
        ("no-key", call(sampled().eval(), 1, 4, 4), "in eval mode too.*ex.apply"),
        ("no-rng", partial(nn.functional.fractional_max_pool2d, samples(2), 1, 1), "pass rng="),
    ]
] + [
    ErrorCase(f"Pool-{name}", run, ex.ShapeError, match)
    for name, run, match in [
        ("rank", call(nn.MaxPool2d(2), 4, 4), r"MaxPool2d: .*4-D .*\(4, 4\)"),
        ("small", call(nn.AvgPool1d(3), 1, 2), r"spans \(3,\).*only \(2,\)"),
        ("empty", call(nn.AdaptiveAvgPool2d(1), 1, 0, 2), "H, W must be at least 1"),
        ("integers", call(nn.AvgPool1d(2), 1, 2, dtype=np.uint8), "floating, but got uint8"),
        ("too-many", call(nn.FractionalMaxPool2d(2, 2, None, False, samples(2)), 2, 2, 2), "1, 1"),
        ("samples", lambda: sampled(samples(2))(np.ones((3, 2, 4, 4))), r"at least 3, 2, 2\)"),
        ("unpool-index", partial(unpool, np.array([[0, 4]])), "from 0 to 3"),
        ("unpool-size", partial(unpool, np.array([[0, 2]]), output_size=[6]), "less than the"),
    ]
]
