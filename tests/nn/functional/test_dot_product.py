import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax.nn.functional import scaled_dot_product_attention
from tests.nn.cases.attention import softmax

draw = np.random.default_rng(0).standard_normal
Q, K, V = draw((2, 4, 3, 6)), draw((2, 4, 5, 6)), draw((2, 4, 5, 2))
SEEN = np.array([[1, 0, 1, 1, 0], [1, 1, 0, 0, 1]], bool)[:, None, None]
BIAS = draw((3, 5))
CAUSAL = np.triu(np.full((3, 5), -np.inf), 1)


def attention(*args, **options):
    return jax.jit(functools.partial(scaled_dot_product_attention, **options))(*args)


def reference(q, k, v, bias=0, scale=6**-0.5):
    return softmax(q @ k.swapaxes(-1, -2) * scale + bias) @ v


@pytest.mark.parametrize(
    ("options", "bias"),
    [
        ({}, 0),
        ({"is_causal": True}, CAUSAL),
        ({"attn_mask": SEEN}, np.where(SEEN, 0, -np.inf)),
        ({"attn_mask": SEEN[0, 0, 0]}, np.where(SEEN[0], 0, -np.inf)),
        ({"attn_mask": BIAS, "scale": 2.0}, BIAS),
        ({"attn_mask": BIAS, "is_causal": True}, BIAS + CAUSAL),
    ],
)
def test_masks_and_scale_follow_the_definition(options, bias):
    expected = reference(Q, K, V, bias, options.get("scale", 6**-0.5))
    np.testing.assert_allclose(attention(Q, K, V, **options), expected, atol=1e-5)


def test_consecutive_query_heads_share_a_key_head():
    expected = reference(Q, K[:, [0, 0, 1, 1]], V[:, [0, 0, 0, 0]])
    np.testing.assert_allclose(
        attention(Q, K[:, :2], V[:, :1], enable_gqa=True), expected, atol=1e-5
    )


@pytest.mark.parametrize("additive", [False, True])
def test_hidden_keys_and_empty_rows_reach_no_output_and_no_gradient(additive):
    seen = np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)[:, None, None]
    q, k, v = Q.copy(), K.copy(), V.copy()
    q[1], k[1], v[1], k[0, :, 3:], v[0, :, 3:] = np.nan, np.inf, np.nan, np.nan, -np.inf

    @jax.jit
    def both(operands, mask):
        output, pull = jax.vjp(lambda *x: scaled_dot_product_attention(*x, mask), *operands)
        return output, *pull(jnp.ones_like(output))

    results = both((q, k, v), np.where(seen, 0, -np.inf) if additive else seen)
    alone = both((Q[0], K[0, :, :3], V[0, :, :3]), None)
    chex.assert_trees_all_close(tuple(x[0, :, :3] for x in results), alone, atol=1e-5)
    assert not any(np.any(x[1]) or np.any(x[0, :, 3:]) for x in map(np.asarray, results))


def test_float16_scores_do_not_overflow():
    x = np.float16([[300, 300], [200, 200]])
    output = attention(x, x, x)
    assert output.dtype == jnp.float16
    np.testing.assert_array_equal(output, x[[0, 0]])


def test_dropout_zeroes_weights_and_scales_the_rest():
    x = np.zeros((50, 1))
    weights = np.asarray(attention(x, x, np.eye(50), dropout_p=0.2, rng=jax.random.key(0)))
    np.testing.assert_allclose(weights[weights > 0], 1 / 50 / 0.8, rtol=1e-5)
    assert np.mean(weights == 0) == pytest.approx(0.2, abs=0.03)


def test_dropout_s_draws_are_independent_of_their_neighbours_and_of_other_keys():
    x = np.zeros((4, 4, 250, 1), np.float32)
    kept, other = (
        np.asarray(attention(x, x, np.eye(250), dropout_p=0.3, rng=jax.random.key(seed))) > 0
        for seed in (0, 1)
    )
    centred = (kept - 0.7) / 0.21**0.5
    pairs = [centred * np.roll(centred, 1, axis) for axis in range(4)]
    squares = pairs[2] * np.roll(pairs[2], 1, 3)
    for values in (centred, *pairs, squares, centred * (other - 0.7) / 0.21**0.5):
        assert abs(values.mean()) < 4 / values.size**0.5
    for axis in (2, 3):
        assert kept.sum(axis).var() == pytest.approx(250 * 0.21, rel=0.1)


def test_no_keys_give_zeros():
    np.testing.assert_array_equal(attention(Q, K[:, :, :0], V[:, :, :0]), np.zeros((2, 4, 3, 2)))


@pytest.mark.parametrize(
    ("args", "options", "error", "match"),
    [
        ((Q, K[..., :2], V), {}, ex.ShapeError, r"\(2, 4, 3, 6\), \(2, 4, 5, 2\)"),
        ((Q, K[:, :2], V[:, :2]), {}, ex.ShapeError, "enable_gqa=True"),
        ((Q, K[:, :3], V[:, :3]), {"enable_gqa": True}, ex.ShapeError, "must divide"),
        ((Q, K, V, BIAS.T), {}, ex.ShapeError, r"\(2, 4, 3, 5\), but got \(5, 3\)"),
        ((Q[0], K[0], V[0], SEEN), {}, ex.ShapeError, "attn_mask must broadcast"),
        ((Q, K, V, SEEN.astype(int)), {}, ex.ShapeError, "must be boolean"),
        ((Q, K, V), {"dropout_p": 0.1}, ex.ConfigError, "rng=ex.next_key"),
        ((Q, K, V), {"dropout_p": -1}, ex.ConfigError, "between 0 and 1"),
        ((Q, K, V), {"lengths": [5, 5, 5]}, ex.ShapeError, r"lengths.*\(2,\)"),
        ((Q, K, V), {"lengths": [5.0, 5.0]}, ex.ShapeError, "lengths.*integers"),
        ((Q, K, V), {"lengths": [5, 6]}, ex.ShapeError, "lengths.*5"),
        (
            (K, K, V),
            {"segment_ids": np.zeros((2, 4), int)},
            ex.ShapeError,
            r"segment_ids.*\(2, 5\)",
        ),
        ((Q, K, V), {"segment_ids": np.zeros((2, 3), int)}, ex.ShapeError, "segment_ids"),
        ((Q, K, V), {"window": 0}, ex.ConfigError, "window"),
    ],
)
def test_mistakes_are_refused(args, options, error, match):
    with pytest.raises(error, match=match):
        attention(*args, **options)
