import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn

KEY = jax.random.key(0)


def test_padding_reaches_no_output_and_no_gradient():
    model = nn.Transformer(4, 2, 1, 1, 3, norm_first=True).init(KEY).eval()
    x = np.random.default_rng(0).standard_normal((3, 2, 4))
    padding = np.array([[False, False, True], [True, True, True]])

    @jax.jit
    @jax.value_and_grad
    def loss(model, x, padding):
        masks = {f"{name}_key_padding_mask": padding for name in ("src", "tgt", "memory")}
        return jnp.sin(model(x, -x, **masks)[:2, 0]).sum()

    expected = loss(model, x[:2, :1], None)
    for filler in (99, np.nan, np.inf):
        padded = np.where(padding.T[..., None], filler, x)
        chex.assert_trees_all_close(loss(model, padded, padding), expected, atol=1e-5)


def test_copies_of_a_lazy_layer_differ_and_of_an_initialised_one_agree():
    layer = nn.TransformerEncoderLayer(4, 2, 3)
    first, second = nn.TransformerEncoder(layer, 2).init(KEY).layers
    assert not np.array_equal(first.linear1.weight, second.linear1.weight)
    for copy in nn.TransformerEncoder(first, 2).init(KEY).layers:
        chex.assert_trees_all_equal(copy, first)


def test_every_matrix_starts_from_xavier():
    model = nn.Transformer(32, 2, 1, 1, 48).init(KEY)
    matrices = [np.asarray(x) for x in ex.params(model).values() if x.ndim == 2]
    assert len(matrices) == 10
    for matrix in matrices:
        assert np.abs(matrix).max() == pytest.approx(np.sqrt(6 / sum(matrix.shape)), rel=0.01)


def test_an_initialised_custom_encoder_keeps_its_weights():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 3), 1).init(KEY)
    model = nn.Transformer(4, 2, 1, 1, 3, custom_encoder=encoder).init(jax.random.key(1))
    chex.assert_trees_all_equal(model.encoder, encoder)


def test_full_dropout_leaves_only_the_residual_path():
    layer = nn.TransformerDecoderLayer(4, 2, 3, 1.0, norm_first=True).init(KEY)
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    output, _ = jax.jit(lambda layer: ex.apply(layer, x, x, rng=KEY))(layer)
    np.testing.assert_array_equal(output, x)


def test_causal_mask_hides_later_positions():
    mask = nn.Transformer.generate_square_subsequent_mask(2)
    np.testing.assert_array_equal(mask, np.float32([[0, -np.inf], [0, 0]]), strict=True)
