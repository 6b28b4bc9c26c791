import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

KEY = jax.random.key(0)
apply = jax.jit(ex.apply)


def sample(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def column(*values):
    return np.array(values, np.float32)[:, None]


def test_training_normalises_with_the_batch_not_the_running_mean():
    norm = ex.replace(nn.BatchNorm1d(1).init(KEY), {"running_mean": np.float32([100])})
    assert_allclose(apply(norm, column(0, 2))[0], column(-1, 1), atol=1e-4)


def test_training_moves_the_running_statistics_and_eval_does_not():
    _, trained = apply(nn.BatchNorm1d(1).init(KEY), column(1, 3))
    output, evaluated = apply(trained.eval(), column(5, 9))
    for norm in (trained, evaluated):
        assert_allclose([norm.running_mean, norm.running_var], [[0.2], [1.1]], rtol=1e-6)
        assert norm.num_batches_tracked == 1
    assert_allclose(output, (column(5, 9) - 0.2) / np.sqrt(1.1 + 1e-5), rtol=1e-6)


def test_no_momentum_keeps_the_average_of_all_batches():
    norm, batches = nn.BatchNorm1d(1, momentum=None).init(KEY), sample(3, 2, 1)
    for batch in batches:
        _, norm = apply(norm, batch)
    assert_allclose(norm.running_mean, batches.mean(), rtol=1e-5)
    assert_allclose(norm.running_var, batches.var(1, ddof=1).mean(), rtol=1e-5)


def test_frozen_statistics_are_used_and_kept_in_training_mode():
    start = {"running_mean": np.float32([1]), "running_var": np.float32([4])}
    norm = ex.replace(nn.BatchNorm1d(1, eps=0).init(KEY), start)
    model = ex.freeze(nn.Sequential(norm), "0.running_*").train()
    output, after = apply(model, column(3, 5))
    assert_allclose(output, column(1, 2), rtol=1e-6)
    assert_allclose(model(column(3, 5)), column(1, 2), rtol=1e-6)
    jax.tree.map(assert_array_equal, ex.buffers(after), ex.buffers(model))


def test_untracked_batch_norm_has_no_buffers_and_needs_no_apply():
    norm = nn.BatchNorm1d(1, track_running_stats=False).init(KEY)
    assert ex.buffers(norm) == {}
    assert_allclose(jax.jit(lambda x: norm(x))(column(0, 2)), column(-1, 1), atol=1e-4)


def test_an_empty_batch_leaves_the_statistics_and_gives_zero_gradients():
    def loss(norm):
        output, after = ex.apply(norm, np.zeros((0, 2), np.float32))
        return output.sum(), after

    grads, after = jax.jit(jax.grad(loss, has_aux=True))(nn.BatchNorm1d(2).init(KEY))
    assert_array_equal([grads.weight, grads.bias, after.running_mean, after.running_var - 1], 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_inputs_leave_the_statistics_in_float32(dtype):
    x = column(-1024, 3072).astype(dtype)  # The variance overflows float16.
    output, norm = apply(nn.BatchNorm1d(1).init(KEY), x)
    assert (output.dtype, norm.running_var.dtype) == (dtype, np.float32)
    assert_array_equal(output, column(-1, 1))
    assert_allclose(norm.running_var, 0.9 + 0.2 * 2048**2, rtol=1e-6)


def test_the_counter_of_a_half_precision_layer_counts_past_256():
    norm = nn.BatchNorm1d(1, dtype=jnp.bfloat16).init(KEY)
    norm = ex.replace(norm, {"num_batches_tracked": jnp.float32(256)})
    assert apply(norm, column(0, 2))[1].num_batches_tracked == 257


ROW_NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape),
    "batch": lambda x: F.batch_norm(x[:, None], None, None, training=True)[:, 0],
    "instance": lambda x: F.instance_norm(x[None, None])[0, 0],
    "group": lambda x: F.group_norm(x[None], 1)[0],
}


@pytest.mark.parametrize("name", ROW_NORMS)
def test_variance_survives_a_large_mean(name):
    output = jax.jit(ROW_NORMS[name])(np.float32([10000, 10001, 10002]))
    assert_allclose(output, [-1.2247, 0, 1.2247], atol=1e-4)


@pytest.mark.parametrize("name", ROW_NORMS)
def test_values_and_gradients_survive_large_means_and_outliers(name):
    noise, cotangent = sample(50_000), sample(50_000, seed=1)

    @jax.jit
    def both(x):
        output, pull = jax.vjp(ROW_NORMS[name], x)
        return output, pull(cotangent)[0]

    for x in (noise + 1e6, np.r_[0, noise[1:] + 1e4], np.r_[1e6, noise[1:]], noise * 0 + 12345.678):
        x = x.astype(np.float32)
        exact = x.astype(np.float64)
        deviation = np.sqrt(exact.var() + 1e-5)
        expected = (exact - exact.mean()) / deviation
        slope = cotangent - cotangent.mean() - expected * (cotangent * expected).mean()
        output, gradient = both(x)
        assert_allclose(output, expected, rtol=1e-5, atol=1e-5)
        assert_allclose(gradient * deviation, slope, atol=1e-4)
    # Here the sums round by far more than eps.
    assert_allclose(both(np.full_like(noise, 3.3e9))[0], 0, atol=1e-5)


def loss_and_gradients(norm, x, cotangent):
    def loss(norm, x):
        output, after = ex.apply(norm, x)
        return (output * cotangent).sum(), (output, ex.buffers(after))

    return jax.grad(loss, (0, 1), has_aux=True)(norm, x)


def on_four_replicas(check_vma):
    def replica(norm, x, cotangent):
        if check_vma:
            varying = jax.tree.map(lambda w: jax.lax.pcast(w, axis, to="varying"), ex.params(norm))
            norm = ex.replace(norm, varying)
        (by_norm, by_input), rest = loss_and_gradients(norm, x, cotangent)
        return (ex.all_reduce(by_norm, axis, "sum"), by_input), rest

    axis = ex.REPLICA_AXIS
    mapped = jax.shard_map(
        replica,
        mesh=Mesh(jax.devices()[:4], (axis,)),
        in_specs=(P(), P(axis), P(axis)),
        out_specs=((P(), P(axis)), (P(axis), P())),
        check_vma=check_vma,
    )
    return jax.jit(mapped)


@pytest.mark.parametrize(
    ("layer", "shape", "check_vma"),
    [
        (nn.BatchNorm1d(3), (4, 3), True),
        (nn.BatchNorm2d(3), (8, 3, 2, 2), False),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (8, 3, 4), True),
    ],
    ids=["one row each", "images", "instances"],
)
def test_replicas_give_the_whole_batchs_output_gradients_and_statistics(layer, shape, check_vma):
    arguments = layer.init(KEY), 3 * sample(*shape) + 10_000, sample(*shape, seed=1)
    actual = on_four_replicas(check_vma)(*arguments)
    expected = jax.jit(loss_and_gradients)(*arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-5), actual, expected)


def test_batch_norm_syncs_twice_going_forward_and_once_going_back():
    arguments = nn.BatchNorm1d(3).init(KEY), sample(4, 2, 3), sample(4, 2, 3)
    program = jax.make_jaxpr(jax.pmap(loss_and_gradients, ex.REPLICA_AXIS, in_axes=(None, 0, 0)))
    assert len(re.findall(r"= psum\w*\[", str(program(*arguments)))) == 3


@pytest.mark.parametrize("channels_last", [False, True])
def test_instance_norm_takes_one_sample_without_a_batch_axis(channels_last):
    norm = nn.InstanceNorm1d(2, track_running_stats=True, channels_last=channels_last).init(KEY)
    x = sample(2, 5)
    output, norm = apply(norm, x.T if channels_last else x)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_allclose(output.T if channels_last else output, expected, atol=1e-5)
    assert_allclose(norm.running_var, 0.9 + 0.1 * x.var(1, ddof=1), rtol=1e-5)


@pytest.mark.parametrize("p", [1, 2, 3.5, np.inf])
def test_normalize_gives_unit_vectors_and_leaves_zero_with_a_finite_gradient(p):
    x = np.float32([[3, -4, 0], [0, 0, 0]])
    output, tangent = jax.jit(lambda x: jax.jvp(lambda x: F.normalize(x, p), (x,), (x + 1,)))(x)
    assert_allclose(output, [x[0] / np.linalg.norm(x[0], p), x[1]], rtol=1e-6)
    assert np.isfinite(tangent).all()


@pytest.mark.parametrize(("channels_last", "size"), [(False, 3), (True, 4)])
def test_a_lazy_norm_finds_the_channels_of_an_unbatched_input(channels_last, size):
    lazy = nn.LazyInstanceNorm1d(0.1, None, bias=False, channels_last=channels_last)
    layer = lazy.init(jax.random.key(0), np.ones((3, 4)))
    plain = nn.InstanceNorm1d(size, 0.1, None, True, True, bias=False, channels_last=channels_last)
    assert repr(layer) == repr(plain.init(jax.random.key(0)))
