"""Norms, against NumPy's means and variances."""

from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from embrax.testing import Case, ErrorCase


def sample(*shape):
    return np.random.default_rng(0).normal(0.5, 2, shape)


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def scaled(m, x):
    return x if m.weight is None else (x.swapaxes(1, -1) * m.weight + m.bias).swapaxes(1, -1)


def channel_norm(batch_axes, m, x):
    if m.training or m.running_mean is None:
        return scaled(m, standardized(x, (*batch_axes, *range(2, x.ndim)), m.eps))
    last = (x.swapaxes(1, -1) - m.running_mean) / np.sqrt(m.running_var + m.eps)
    return scaled(m, last.swapaxes(1, -1))


def group_norm(m, x):
    groups = np.split(x, m.num_groups, axis=1)
    return scaled(m, np.concatenate([standardized(g, (1, 2), m.eps) for g in groups], axis=1))


def response_norm(m, x):
    near = [x[:, max(c - m.size // 2, 0) : c + (m.size + 1) // 2] for c in range(x.shape[1])]
    total = np.stack([(part**2).sum(1) for part in near], axis=1)
    return x / (m.k + m.alpha * total / m.size) ** m.beta


def case(layer, shape, batch_axes, tracks=True, **options):
    make = partial(layer, shape[1], track_running_stats=tracks, **options)
    reference = partial(channel_norm, batch_axes)
    return Case(layer.__name__, make, (sample(*shape),), reference, modes_differ=tracks)


class LazyNorms(ex.Module):
    """Each becomes a class that has a case of its own, so one case serves them all."""

    batch1: nn.LazyBatchNorm1d
    batch2: nn.LazyBatchNorm2d
    batch3: nn.LazyBatchNorm3d
    instance1: nn.LazyInstanceNorm1d
    instance2: nn.LazyInstanceNorm2d
    instance3: nn.LazyInstanceNorm3d

    def __call__(self, x):
        return [layer(x.reshape(shape)) for layer, shape, _ in lazy_calls(self, x)]


def lazy_calls(m, x):
    for kind, axes in (("batch", (0,)), ("instance", ())):
        for dims in (1, 2, 3):
            yield getattr(m, f"{kind}{dims}"), x.shape + (1,) * (dims - 1), axes


def lazy_norms():
    layers = LazyNorms.__annotations__.values()
    return LazyNorms(*(layer(affine=False, track_running_stats=False) for layer in layers))


CASES = [
    case(nn.BatchNorm1d, (4, 3), (0,), momentum=None),
    case(nn.BatchNorm2d, (2, 3, 2, 2), (0,)),
    case(nn.BatchNorm3d, (2, 3, 2, 1, 2), (0,), tracks=False, eps=0.1),
    case(nn.InstanceNorm1d, (2, 3, 4), (), tracks=False),
    case(nn.InstanceNorm2d, (2, 3, 2, 2), (), affine=True),
    case(nn.InstanceNorm3d, (2, 3, 2, 1, 2), (), tracks=False, affine=True),
    case(nn.SyncBatchNorm, (4, 2), (0,), affine=False),
    Case(
        "LazyNorms",
        lazy_norms,
        (sample(2, 2, 3),),
        lambda m, x: [channel_norm(axes, f, x.reshape(to)) for f, to, axes in lazy_calls(m, x)],
    ),
    Case("GroupNorm", partial(nn.GroupNorm, 2, 6), (sample(2, 6, 2),), group_norm),
    Case(
        "LayerNorm",
        partial(nn.LayerNorm, (2, 3)),
        (sample(2, 2, 3),),
        lambda m, x: standardized(x, (1, 2), m.eps) * m.weight + m.bias,
    ),
    Case(
        "RMSNorm",
        partial(nn.RMSNorm, 3, 0.01),
        (sample(2, 2, 3),),
        lambda m, x: x / np.sqrt((x**2).mean(-1, keepdims=True) + m.eps) * m.weight,
    ),
    Case(
        "LocalResponseNorm",
        partial(nn.LocalResponseNorm, 4, 0.5, 0.6, 2.0),
        (sample(2, 5, 2),),
        response_norm,
    ),
]


def called(layer, *shape):
    return lambda: ex.apply(layer.init(jax.random.key(0)), sample(*shape))


def bad_input(name, run, match):
    return ErrorCase(name, run, ex.ShapeError, match)


def bad_setting(name, run, match):
    return ErrorCase(name, run, ex.ConfigError, match)


ERRORS = [
    bad_input("BatchNorm1d-one-value", called(nn.BatchNorm1d(3), 1, 3), "more than 1 value"),
    bad_input("BatchNorm2d-rank", called(nn.BatchNorm2d(3), 2, 3, 4), r"4 axes.*\(2, 3, 4\)"),
    bad_input("BatchNorm2d-channels", called(nn.BatchNorm2d(1), 2, 3, 1, 1), r"1 input.*\(2, 3"),
    bad_input("InstanceNorm1d-channels", called(nn.InstanceNorm1d(3), 2, 3), "3 input.*axis 0"),
    bad_input("InstanceNorm1d-one-value", called(nn.InstanceNorm1d(3), 2, 3, 1), "more than 1"),
    bad_input("SyncBatchNorm-rank", called(nn.SyncBatchNorm(3), 3), "at least 2 axes"),
    bad_input(
        "LazyBatchNorm2d-rank",
        lambda: nn.LazyBatchNorm2d().init(jax.random.key(0), sample(2, 3)),
        r"4 axes.*\(2, 3\)",
    ),
    bad_setting("SyncBatchNorm-group", partial(nn.SyncBatchNorm, 3, process_group=1), "REPLICA"),
    bad_input("GroupNorm-rank", called(nn.GroupNorm(1, 3), 3), r"at least 2 axes.*\(3,\)"),
    bad_input("GroupNorm-channels", called(nn.GroupNorm(1, 2, affine=False), 2, 4), "2 input"),
    bad_input("LayerNorm-shape", called(nn.LayerNorm(8), 2, 7), r"LayerNorm.*\(8,\).*\(2, 7\)"),
    bad_input("RMSNorm-rank", called(nn.RMSNorm((2, 3)), 3), r"\(2, 3\).*\(3,\)"),
    bad_input("LocalResponseNorm-rank", called(nn.LocalResponseNorm(2), 2, 3), "at least 3"),
    bad_input("layer_norm-weight", partial(F.layer_norm, sample(2, 3), 3, sample(1)), "weight"),
    bad_input("group_norm-bias", partial(F.group_norm, sample(2, 4), 2, None, sample(2)), "bias"),
    bad_input("group_norm-groups", partial(F.group_norm, sample(2, 4), 3), "divide the 4"),
    bad_setting("BatchNorm1d-eps", partial(nn.BatchNorm1d, 3, -1.0), "eps.*-1.0"),
    bad_setting("BatchNorm1d-momentum", partial(nn.BatchNorm1d, 3, momentum=9), "momentum.*9"),
    bad_setting(
        "BatchNorm1d-outside-apply",
        lambda: nn.BatchNorm1d(3).init(jax.random.key(0))(sample(2, 3)),
        r"BatchNorm1d.*ex\.apply.*\.eval\(\)",
    ),
    bad_setting(
        "BatchNorm1d-frozen-counter",
        called(ex.freeze(nn.BatchNorm1d(3, momentum=None), "num_batches_tracked"), 2, 3),
        "momentum=None",
    ),
    bad_setting("GroupNorm-groups", partial(nn.GroupNorm, 4, 6), "divide.*4 and 6"),
    bad_setting("LayerNorm-empty", partial(nn.LayerNorm, ()), "at least one size"),
    bad_setting(
        "batch_norm-in-place",
        partial(F.batch_norm, sample(2, 3), np.zeros(3), np.ones(3), training=True),
        "cannot update them in place",
    ),
    bad_setting(
        "batch_norm-no-statistics", partial(F.batch_norm, sample(2, 3), None, None), "both"
    ),
    bad_setting("normalize-out", partial(F.normalize, sample(2, 3), out=sample(2, 3)), "out must"),
]
