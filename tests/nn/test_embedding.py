import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import embrax as ex
from embrax import nn
from embrax.core.errors import IndexRangeError
from embrax.nn import functional as F

KEY = jax.random.key(0)
TABLE = np.float32([[3, 4], [0.3, 0.4], [-6, 8]])
call = jax.jit(lambda layer, indices: layer(indices))


def table(**options):
    return nn.Embedding.from_pretrained(TABLE, freeze=False, **options)


@jax.jit
def gradient(layer, indices):
    return jax.grad(lambda layer: layer(indices).sum())(layer).weight


@pytest.mark.parametrize("index", [-1, 3, 2**32 + 1])
@pytest.mark.parametrize("wrap", [np.array, np.int64, list], ids=["array", "scalars", "list"])
def test_a_known_index_out_of_range_is_an_error(index, wrap):
    with pytest.raises(IndexRangeError, match=f"Embedding.*index {index},.*0 to 2"):
        table()(wrap([0, index]))
    with pytest.raises(IndexRangeError, match=f"index {index},"):
        F.one_hot(wrap([0, index]), 3)


def test_a_jax_array_of_indices_is_checked_too():
    with pytest.raises(IndexRangeError, match="index -1"):
        table()(jnp.array([0, -1]))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2, "max_norm": 99.0}])
def test_a_traced_index_out_of_range_gives_nan_and_trains_no_row(options):
    indices = np.int32([1, -1, 3, -3, 2**31 - 1, -(2**31)])
    output = call(table(**options), indices)
    assert_array_equal(output[0], TABLE[1])
    assert np.isnan(output[1:]).all()
    assert_array_equal(gradient(table(**options), indices)[:, 0], [0, 1, 0])


def test_narrow_and_unsigned_indices_do_not_wrap():
    layer = nn.Embedding.from_pretrained(np.arange(300.0)[:, None])
    assert_array_equal(call(layer, np.uint8([255, 44]))[:, 0], [255, 44])
    assert_array_equal(call(layer, np.int8([127, -1]))[:, 0], [127, np.nan])
    assert_array_equal(call(layer, np.uint32([299, 2**32 - 1]))[:, 0], [299, np.nan])


def test_traced_64_bit_indices_do_not_wrap(x64):
    assert np.isnan(call(table(), np.int64([2**32 + 1]))).all()


def test_the_padding_row_starts_at_zero_and_the_others_as_without_it():
    expected = np.array(nn.Embedding(4, 3).init(KEY).weight)
    expected[3] = 0
    layer = nn.Embedding(4, 3, padding_idx=-1)
    assert_array_equal(layer.init(KEY).weight, expected)
    assert_array_equal(jax.jit(layer.init)(KEY).weight, expected)


def test_the_padding_row_is_read_but_not_trained():
    layer, indices = table(padding_idx=0), np.array([0, 2, 2])
    assert_array_equal(call(layer, indices), TABLE[indices])
    assert_array_equal(gradient(layer, indices)[:, 0], [0, 0, 2])


def test_max_norm_shortens_long_rows_and_passes_the_gradient_through():
    layer, indices = table(max_norm=1.0), np.arange(3)
    assert_allclose(call(layer, indices), [[0.6, 0.8], [0.3, 0.4], [-0.6, 0.8]], rtol=1e-6)
    assert_array_equal(gradient(layer, indices), 1)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_are_scaled_by_frequency_in_the_whole_batch(check_vma):
    layer, indices = table(scale_grad_by_freq=True), np.array([0, 0, 0, 2])
    spread = jax.shard_map(
        lambda layer, indices: layer(indices),
        mesh=Mesh(jax.devices()[:2], (ex.REPLICA_AXIS,)),
        in_specs=(P(), P(ex.REPLICA_AXIS)),
        out_specs=P(ex.REPLICA_AXIS),
        check_vma=check_vma,
    )
    on_two = jax.jit(jax.grad(lambda layer: spread(layer, indices).sum()))(layer).weight
    for actual in (gradient(layer, indices), on_two):
        assert_allclose(actual[:, 0], [1, 0, 1], rtol=1e-6)


def test_pretrained_rows_are_frozen_by_default():
    assert ex.trainable(nn.Embedding.from_pretrained(TABLE)) == {}
    assert list(ex.trainable(table())) == ["weight"]


def test_one_hot_marks_a_traced_index_out_of_range_with_the_most_negative_integer():
    rows = jax.jit(F.one_hot, static_argnums=1)(np.array([1, 2, -1]), 2)
    assert_array_equal(rows, [[0, 1], [-(2**31)] * 2, [-(2**31)] * 2])


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["max", "mean"])
def test_under_jit_a_bad_index_spoils_its_bag_and_bad_offsets_spoil_all(mode):
    bags = jax.jit(nn.EmbeddingBag.from_pretrained(TABLE, mode=mode).__call__)
    assert_array_equal(bags(np.array([0, 3, 2]), np.array([0, 2])), [[np.nan] * 2, TABLE[2]])
    assert np.isnan(bags(np.array([0, 1, 2]), np.array([1, 2]))).all()


@pytest.mark.slow
def test_a_bag_is_summed_in_float32_and_ends_at_the_last_offset():
    table, indices = jnp.ones((1, 1), jnp.bfloat16), np.zeros(600, int)
    total = F.embedding_bag(
        indices, table, np.array([0, 512]), mode="sum", include_last_offset=True
    )
    assert (total.dtype, total.tolist()) == (jnp.bfloat16, [[512]])
