import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import embrax as ex
from embrax import nn
from embrax.testing.compile import quick_jit
from tests.nn.cases.pooling import distinct, maximum, sliding

F = nn.functional
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    "pool", [nn.MaxPool1d(3, return_indices=True), nn.AdaptiveMaxPool1d(3, return_indices=True)]
)
def test_first_maximum_or_last_nan_gets_the_index_and_the_gradient(pool):
    input = np.array([[1, 2, 2, NAN, NAN, 9, -INF, -INF, -INF]], np.float32)
    gradient = jax.grad(lambda x: pool(x)[0].sum())
    (values, indices), slopes = quick_jit(lambda x: (pool(x), gradient(x)))(input)
    np.testing.assert_array_equal(values, [[2, NAN, -INF]])
    assert indices.tolist() == [[1, 4, 6]]
    assert slopes.tolist() == [[0, 1, 0, 0, 1, 0, 1, 0, 0]]


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kernel", [1, 6])
def test_smallest_and_large_max_pools_work_under_shard_map(kernel, check_vma):
    pool, input = nn.MaxPool2d(kernel, 2, kernel // 2, return_indices=True), distinct(2, 1, 7, 6)
    mesh, rows = Mesh(jax.devices()[:2], "i"), PartitionSpec("i")
    run = jax.shard_map(
        lambda x: pool(x), mesh=mesh, in_specs=rows, out_specs=rows, check_vma=check_vma
    )
    for got, expected in zip(quick_jit(run)(input), maximum(sliding, pool, input), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("kernel", [3, 35])
def test_padding_never_wins_among_integers(kernel):
    input = np.array([[-128, -128]], np.int8)
    values, indices = F.max_pool1d(input, kernel, 1, kernel // 2, return_indices=True)
    assert (values.tolist(), values.dtype, indices.tolist()) == ([[-128, -128]], np.int8, [[0, 0]])


def test_ceil_mode_adds_no_window_that_starts_in_the_padding():
    input = np.array([[1.0, 2, 3, 4, 5]])
    assert F.max_pool1d(input, 2, ceil_mode=True).tolist() == [[2, 4, 5]]
    assert F.max_pool1d(input, 2, padding=1, ceil_mode=True).tolist() == [[1, 3, 5]]
    assert F.avg_pool1d(input, 2, ceil_mode=True).tolist() == [[1.5, 3.5, 5]]


def test_nan_stays_in_its_adaptive_window():
    output = F.adaptive_avg_pool1d(np.array([[NAN, 1, 2, 3, 4]]), 3)
    np.testing.assert_allclose(output, [[NAN, 2, 3.5]], rtol=1e-6)


@pytest.mark.parametrize("pool", [nn.AvgPool1d(4), nn.AdaptiveAvgPool1d(1)])
def test_half_precision_sums_do_not_overflow(pool):
    assert pool(np.full((1, 4), 60000, np.float16)).tolist() == [[60000]]


def test_lp_pool_of_zeros_has_no_gradient():
    gradient = quick_jit(jax.grad(lambda x: F.lp_pool1d(x, 2, 2).sum()))
    np.testing.assert_allclose(gradient(np.array([[0.0, 0, 3, 4]])), [[0, 0, 0.6, 0.8]], rtol=1e-6)


def test_fractional_pool_draws_its_windows_for_each_key_and_plane():
    pool = nn.FractionalMaxPool2d(1, output_ratio=0.4).eval()
    input = np.broadcast_to(np.arange(400.0).reshape(20, 20), (4, 4, 20, 20))
    run = quick_jit(lambda key: ex.apply(pool, input, rng=key)[0])
    first, again, other = (np.asarray(run(jax.random.key(seed))) for seed in (0, 0, 1))
    assert first.shape == (4, 4, 8, 8)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert len(np.unique(first.reshape(16, -1), axis=0)) > 8


def test_fractional_pool_saves_its_samples():
    samples = np.full((1, 1, 2), 0.5, np.float32)
    assert list(ex.buffers(nn.FractionalMaxPool2d(2, 2, _random_samples=samples))) == [
        "_random_samples"
    ]
    assert not ex.buffers(nn.FractionalMaxPool2d(2, 2))


def test_unpooling_puts_maxima_back_and_gives_nan_for_a_stray_index_under_jit():
    unpool = quick_jit(lambda values, indices: F.max_unpool1d(values, indices, 2))
    output = unpool(np.array([[5.0, 6], [7, 8]]), np.array([[1, 2], [0, -1]]))
    np.testing.assert_array_equal(output, [[0, 5, 6, 0], [NAN] * 4])
