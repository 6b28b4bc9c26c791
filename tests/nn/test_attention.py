import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.nn.cases.attention import multihead, rotary

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)
PADDING = np.array([[False, False, True], [True, True, True]])


def run(model, *args, **kwargs):
    return jax.jit(lambda model, *args: model(*args, **kwargs))(model, *args)


@pytest.mark.parametrize("padding", [PADDING, np.where(PADDING, -np.inf, 0)], ids=["bool", "float"])
def test_padding_reaches_no_output_and_no_gradient_even_if_it_is_a_whole_sequence(padding):
    model = nn.MultiheadAttention(4, 2, batch_first=True).init(KEY)

    @jax.jit
    def both(x, padding):
        def loss(model, x):
            output, weights = model(x, x + 0, x, padding)
            return jnp.sin(output[0, :2]).sum(), (output, weights)

        return jax.grad(loss, (0, 1), has_aux=True)(model, x)

    (expected, inputs), _ = both(X[:1, :2], None)
    for filler in (99, np.nan, np.inf):
        grads, (output, weights) = both(np.where(PADDING[..., None], filler, X), padding)
        chex.assert_tree_all_finite((output, weights))
        chex.assert_trees_all_close((grads[0], grads[1][:1, :2]), (expected, inputs), atol=1e-6)
        assert not np.asarray(grads[1])[PADDING].any()
        assert not np.asarray(weights)[1].any()


def test_nan_outside_the_padding_is_not_hidden():
    model, query = nn.MultiheadAttention(4, 2, batch_first=True).init(KEY), X.copy()
    query[0, 2, 0] = np.nan
    output, _ = run(model, query, X, X, PADDING)
    assert np.isnan(output[0]).any(1).tolist() == [False, False, True]


def test_is_causal_needs_no_mask():
    model = nn.MultiheadAttention(4, 2, batch_first=True).init(KEY)
    expected = multihead(jax.tree.map(np.asarray, model), X, X, X, is_causal=True)
    chex.assert_trees_all_close(run(model, X, X, X, is_causal=True), expected, atol=1e-6)


def test_added_keys_are_seen_by_every_causal_query():
    model = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True).init(KEY)
    _, weights = run(model, X[0], X[0], X[0], is_causal=True)
    np.testing.assert_array_equal(weights > 0, [[1, 0, 0, 1, 1], [1, 1, 0, 1, 1], [1, 1, 1, 1, 1]])


def test_a_replaced_output_layer_is_called():
    model = nn.MultiheadAttention(4, 2).init(KEY)
    negated = ex.replace(model, {"out_proj": nn.Sequential(model.out_proj, jnp.negative)})
    np.testing.assert_allclose(run(negated, X, X, X)[0], -run(model, X, X, X)[0], atol=1e-6)


def test_projections_start_from_xavier_and_biases_from_zero():
    model = nn.MultiheadAttention(32, 2).init(KEY)
    assert np.abs(model.in_proj_weight).max() == pytest.approx(np.sqrt(6 / 128), rel=0.01)
    assert np.abs(model.out_proj.weight).max() == pytest.approx(32**-0.5, rel=0.01)
    assert not np.any(model.in_proj_bias)
    assert not np.any(model.out_proj.bias)


HEADS = np.random.default_rng(1).standard_normal((2, 2, 3, 6))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotary_dim", [None, 4])
def test_rotary_positions_belong_to_the_batch_not_the_heads(interleaved, rotary_dim):
    model = nn.RotaryEmbedding(6, 50, interleaved=interleaved, rotary_dim=rotary_dim)
    positions, offset = np.array([[0, 0, 1], [7, 2, 4]]), np.array([3, 1])
    expected = [rotary(model, *row) for row in zip(HEADS, positions, offset, strict=True)]
    np.testing.assert_allclose(run(model, HEADS, positions, offset=offset), expected, atol=1e-5)


def test_rotary_takes_positions_on_another_axis():
    model = nn.RotaryEmbedding(6, seq_dim=1)
    output = run(model, HEADS.swapaxes(1, 2))
    np.testing.assert_allclose(output, rotary(model, HEADS).swapaxes(1, 2), atol=1e-5)


def test_rotary_angles_are_not_rounded_to_bfloat16():
    model, x = nn.RotaryEmbedding(6), HEADS.astype(jnp.bfloat16)
    expected = rotary(model, x.astype(float), offset=5001)
    np.testing.assert_allclose(run(model, x, offset=5001).astype(float), expected, atol=0.02)
