"""Dropout and BatchNorm under every transform and pair of transforms: right, or a clear error."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close


def once(transform):
    return lambda f: lambda xs: transform(f)(xs[0])[None]


def scanned(scan):
    return lambda f: lambda xs: scan(lambda carry, x: (carry, f(x)), None, xs)[1]


def branched(cond):
    return lambda f: lambda xs: cond(xs.sum() < jnp.inf, f, lambda x: x, xs[0])[None]


# Each turns a function of x into one of a stack of them, and uses this many of the stack.
LIFTED = {
    "ex.remat": (once(ex.remat), 1),
    "ex.cond": (branched(ex.cond), 1),
    "ex.scan": (scanned(ex.scan), 2),
    "ex.vmap": (ex.vmap, 2),
}
RAW = {
    "jit": (once(jax.jit), 1),
    "checkpoint": (once(jax.checkpoint), 1),
    "cond": (branched(jax.lax.cond), 1),
    "scan": (scanned(jax.lax.scan), 2),
    "vmap": (jax.vmap, 2),
}
ALL = LIFTED | RAW
CELLS = [*((name,) for name in ALL), *itertools.product(ALL, ALL)]


def run(layer, names, shape):
    lead = [ALL[name][1] for name in names]
    x = np.random.default_rng(0).normal(3, 2, (*lead, *shape)).astype(np.float32)

    def forward(model, x):
        fn = lambda x: model(x)  # noqa: E731
        for name in reversed(names):
            fn = ALL[name][0](fn)
        return fn(x)

    output, new = jax.jit(lambda m, x: ex.apply(m, x, rng=KEY, method=forward))(layer, x)
    return x.reshape(-1, *shape), np.asarray(output).reshape(-1, *shape), new


@pytest.mark.parametrize("names", CELLS, ids=" > ".join)
def test_dropout_draws_a_new_mask_in_every_step_and_lane(names):
    if set(names) & set(RAW):
        with pytest.raises(ex.ConfigError, match=r"ex\.scan.*ex\.remat.*ex\.vmap.*ex\.cond"):
            run(nn.Dropout(), names, (256,))
        return
    x, output, _ = run(nn.Dropout(), names, (256,))
    masks = output != 0
    assert_close(output, 2 * x * masks)
    assert len(np.unique(masks, axis=0)) == len(x)
    assert 0.35 < masks.mean() < 0.65


@pytest.mark.parametrize("names", CELLS, ids=" > ".join)
def test_batchnorm_updates_its_statistics_once_for_each_call(names):
    layer = nn.BatchNorm1d(2).init(KEY)
    if set(names) & {*RAW, "ex.vmap"}:
        with pytest.raises(ex.ConfigError, match=r"ex\.vmap"):
            run(layer, names, (5, 2))
        return
    x, output, new = run(layer, names, (5, 2))
    mean, variance = np.zeros(2), np.ones(2)
    for batch in x:
        mean, variance = (
            0.9 * mean + 0.1 * batch.mean(0),
            0.9 * variance + 0.1 * batch.var(0, ddof=1),
        )
    assert_close(
        [new.running_mean, new.running_var, new.num_batches_tracked], [mean, variance, len(x)]
    )
    assert_close(output, (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5))


@pytest.mark.parametrize("name", ALL)
def test_eval_mode_works_under_every_transform(name):
    x, output, _ = run(
        nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).init(KEY).eval(), [name], (5, 2)
    )
    assert_close(output, x / np.sqrt(1 + 1e-5))


def block():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.3))


X = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


@pytest.mark.parametrize(
    "forward", [lambda m, x: ex.remat(m)(x), lambda m, x: ex.remat(lambda m, x: m(x))(m, x)]
)
def test_remat_changes_no_output_gradient_or_buffer(forward):
    def outcome(method):
        def loss(model):
            output, new = ex.apply(model, X, rng=KEY, method=method)
            return jnp.sin(output).sum(), new

        return jax.jit(ex.value_and_grad(loss, has_aux=True))(block().init(KEY))

    assert_close(outcome(forward), outcome(None))


def test_the_branch_not_taken_updates_nothing():
    def forward(model):
        return ex.cond(False, model, lambda x: x, X)

    assert ex.apply(block().init(KEY), rng=KEY, method=forward)[1][1].num_batches_tracked == 0


@pytest.mark.parametrize("lift", ["scan", "vmap"])
def test_a_stack_of_layers_updates_each_layers_own_buffers(lift):
    lazy, keys = block()[:2], jax.random.split(KEY, 3)

    def forward(stack):
        if lift == "scan":
            return ex.scan(lambda _, layer: (None, layer(X)), None, stack)[1]
        return ex.vmap(lambda layer, x: layer(x), in_axes=(0, None))(stack, X)

    def twice(stack):
        return forward(stack), forward(stack)

    actual = jax.jit(lambda m: ex.apply(m, method=twice))(jax.vmap(lazy.init)(keys))
    alone = jax.jit(lambda m: ex.apply(m, method=lambda m: (m(X), m(X))))
    assert_close(
        actual, jax.tree.map(lambda *xs: np.stack(xs), *(alone(lazy.init(k)) for k in keys))
    )


def test_scan_carries_buffers_that_come_to_vary_under_shard_map():
    layer, xs = nn.BatchNorm1d(2).init(KEY), np.stack([X, 2 * X] * jax.device_count())
    xs = xs + np.arange(len(xs), dtype=np.float32)[:, None, None]

    def means(xs):
        return ex.apply(layer, method=lambda m: scanned(ex.scan)(m)(xs))[1].running_mean[None]

    spec = PartitionSpec("i")
    mapped = jax.shard_map(means, mesh=Mesh(jax.devices(), ("i",)), in_specs=spec, out_specs=spec)
    assert_close(jax.jit(mapped)(xs), 0.09 * xs[::2].mean(1) + 0.1 * xs[1::2].mean(1))
