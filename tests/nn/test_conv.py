import jax
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.testing.compile import quick_jit
from tests.nn.cases.conv import convolution, normal, transposed

KEY = jax.random.key(0)


def assert_matches(reference, layer, input, **kwargs):
    layer = layer.init(KEY, input)
    got = quick_jit(lambda layer, input: layer(input, **kwargs))(layer, input)
    expected = reference(jax.tree.map(np.asarray, layer), input, **kwargs)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_strided_convolution_pads_both_ends_equally():
    layer = nn.Conv1d(1, 1, 3, stride=2, padding=1, bias=False)
    layer = ex.replace(layer, {"weight": np.ones((1, 1, 3), np.float32)})
    assert layer(np.array([[1.0, 2, 3, 4]])).tolist() == [[3, 9]]


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_same_padding_puts_the_odd_one_after(mode):
    layer = nn.Conv2d(2, 3, (4, 2), padding="same", dilation=(1, 2), padding_mode=mode)
    assert_matches(convolution, layer, normal(2, 2, 4, 5))


def test_output_size_chooses_among_the_sizes_that_the_stride_allows():
    layer, input = nn.ConvTranspose2d(2, 3, 3, stride=(3, 2), padding=1), normal(1, 2, 2, 3)
    assert_matches(transposed, layer, input, output_size=(6, 5))
    output = jax.eval_shape(lambda: layer.init(KEY)(input, (1, 3, 5, 6)))
    assert output.shape == (1, 3, 5, 6)


@pytest.mark.parametrize(("kind", "size"), [(nn.Conv1d, 2), (nn.ConvTranspose1d, 9)])
@pytest.mark.parametrize("batch", [(), (0,)])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_unbatched_and_empty_inputs_keep_their_batch_shape(kind, size, batch, groups):
    layer = kind(4, 8, 3, stride=2, padding=1, groups=groups, channels_last=True).init(KEY)
    input = np.ones((*batch, 4 if kind is nn.Conv1d else 5, 4), np.float32)
    assert jax.eval_shape(lambda: layer(input)).shape == (*batch, size, 8)


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_lazy_convolution_becomes_the_plain_one_from_an_input_or_a_record(name):
    settings = {"stride": 2, "padding": 1, "groups": 2, "channels_last": True}
    plain = getattr(nn, name)(6, 4, 3, **settings).init(KEY)
    lazy = getattr(nn, f"Lazy{name}")(4, 3, **settings)
    for layer in (lazy.init(KEY, normal(5, 5, 6)), ex.load_record(lazy, ex.to_record(plain))):
        assert jax.tree.structure(layer) == jax.tree.structure(plain)
        np.testing.assert_array_equal(layer.weight, plain.weight)
        np.testing.assert_array_equal(layer.bias, plain.bias)


def test_float32_input_promotes_half_weights():
    layer = nn.Conv1d(1, 1, 1, dtype="bfloat16").init(KEY)
    assert jax.eval_shape(lambda: layer(np.ones((1, 2), np.float32))).dtype == np.float32


def test_unfold_lists_windows_and_fold_sums_them():
    columns = nn.functional.unfold(np.arange(1.0, 7).reshape(1, 2, 3), 2)
    assert columns.tolist() == [[1, 2], [2, 3], [4, 5], [5, 6]]
    assert nn.functional.fold(columns, (2, 3), 2).tolist() == [[[1, 4, 3], [4, 10, 6]]]
