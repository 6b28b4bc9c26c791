from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from embrax.nn.functional.masks import hashed_mask, plain_mask

KEY = jax.random.key(0)
SIDE = 256
SIZE = SIDE * SIDE
LIMIT = 6  # Standard deviations. Chance passes it about once in 500 million figures.
FORMS = pytest.mark.parametrize("form", [hashed_mask, plain_mask])


def related_keys():
    """Keys that differ in one bit, by a small step, or by the order of their words."""
    words = [(0, 0), (0, 3), (3, 0), (1, 1), (2**32 - 1, 2**32 - 1), (0, 2**32 - 1)]
    words += [pair for bit in (0, 1, 4, 15, 31) for pair in [(0, 1 << bit), (1 << bit, 0)]]
    return jax.random.wrap_key_data(np.uint32(words))


@partial(jax.jit, static_argnums=(0, 2))
def masks(form, keys, p):
    return jax.vmap(lambda key: form(key, (SIDE, SIDE), p))(keys)


def scores(form, p=0.5):
    """A mask for each related key, flat, and with mean 0 and variance 1 if it is fair."""
    kept = np.asarray(masks(form, related_keys(), p), np.float64).reshape(-1, SIZE)
    return (kept - (1 - p)) / np.sqrt(p * (1 - p))


def walsh(rows):
    """The Walsh-Hadamard transform, which is to XOR what Fourier's is to a shift."""
    basis = np.where(np.bitwise_count(np.arange(SIDE)[:, None] & np.arange(SIDE)) % 2, -1.0, 1.0)
    return (basis @ rows.reshape(-1, SIDE, SIDE) @ basis).reshape(rows.shape)


@FORMS
@pytest.mark.parametrize("p", [0.01, 0.5, 0.9])
def test_the_rate_is_p_and_rows_and_columns_vary_as_chance_does(form, p):
    z = scores(form, p)
    assert abs(z.sum()) < LIMIT * np.sqrt(z.size)
    assert abs(z.sum(1)).max() < LIMIT * SIDE
    for axis in (1, 2):
        totals = z.reshape(-1, SIDE, SIDE).sum(axis)
        assert (totals**2).mean() / SIDE == pytest.approx(1, abs=LIMIT * np.sqrt(2.5 / totals.size))


@FORMS
@pytest.mark.parametrize("p", [0.5, 0.9])
def test_no_element_predicts_its_neighbour_or_one_at_any_lag(form, p):
    by_lag = np.fft.irfft(abs(np.fft.rfft(scores(form, p))) ** 2)[:, 1 : SIZE // 2] / SIDE
    assert abs(by_lag).max() < LIMIT
    assert abs(by_lag.sum(0)).max() < LIMIT * np.sqrt(len(by_lag))


@FORMS
def test_runs_of_eight_show_every_pattern_equally_often(form):
    counts = np.bincount(np.packbits(scores(form) > 0), minlength=256)
    chi_square = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(chi_square - 255) < LIMIT * np.sqrt(2 * 255)


@FORMS
def test_no_mask_follows_the_bits_of_the_position(form):
    assert abs(walsh(scores(form))).max() < LIMIT * SIDE


def worst_likeness(z):
    """The largest correlation of two masks, under every shift and every XOR of the position."""
    fourier, hadamard, worst = np.fft.rfft(z), walsh(z), 0.0
    for i in range(1, len(z)):
        shifted = np.fft.irfft(fourier[:i] * fourier[i].conj())
        permuted = walsh(hadamard[:i] * hadamard[i]) / SIZE
        worst = max(worst, abs(shifted).max(), abs(permuted).max())
    return worst / SIDE


def test_related_keys_give_neither_shifted_nor_permuted_copies():
    assert worst_likeness(scores(hashed_mask)) < LIMIT + 0.5


def test_the_search_for_copies_finds_them():
    z = scores(plain_mask)[0]
    for copy in (np.roll(z, 77), z[np.arange(SIZE) ^ 0x1234]):
        assert worst_likeness(np.stack([z, copy])) > 100


def test_each_position_is_fair_and_unrelated_over_a_run_of_seeds():
    keys = jax.random.wrap_key_data(np.uint32([(0, seed) for seed in range(4096)]))
    z = np.where(jax.jit(jax.vmap(lambda key: hashed_mask(key, (64,), 0.5)))(keys), 1.0, -1.0)
    assert abs(z.sum(0)).max() < LIMIT * 64
    assert abs(np.triu(z.T @ z, 1)).max() < LIMIT * 64
    assert abs(z[1:].T @ z[:-1]).max() < LIMIT * 64


def test_every_platform_gets_the_hash():
    traced = jax.jit(lambda x, key: F.dropout(x, rng=key)).trace(np.ones(8, np.float32), KEY)
    for platform in ("cpu", "cuda", "tpu"):
        assert "threefry" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_kept_values_and_their_gradients_are_scaled_and_a_dropped_nan_shows():
    @jax.jit
    def both(x):
        output, pull = jax.vjp(partial(F.dropout, p=0.2, rng=KEY), x)
        return output, pull(jnp.ones_like(x))[0]

    x = np.arange(1, 2001, dtype=np.float32)
    output, slope = map(np.asarray, both(x))
    assert (output == 0).mean() == pytest.approx(0.2, abs=0.04)
    assert_allclose(slope, 1.25 * (output != 0))
    assert_allclose(output, x * slope)
    assert np.isnan(both(x * np.nan)[0]).all()


def test_the_mask_depends_on_neither_the_dtype_nor_64_bit_mode():
    kept = jax.jit(lambda x: F.dropout(x, 0.3, rng=KEY) != 0)
    expected = kept(np.ones(500, np.float32))
    assert_array_equal(kept(np.ones(500, jnp.bfloat16)), expected)
    with jax.enable_x64():
        assert_array_equal(kept(np.ones(500)), expected)


def test_keys_of_another_generator_work():
    output = F.dropout(np.ones(2000, np.float32), 0.25, rng=jax.random.key(0, impl="rbg"))
    assert (np.asarray(output) == 0).mean() == pytest.approx(0.25, abs=0.04)


def test_p_of_zero_needs_no_apply_and_p_of_one_drops_everything():
    x = np.ones(50, np.float32)
    assert_array_equal(nn.Dropout(0)(x), x)
    assert_array_equal(jax.jit(ex.apply)(nn.Dropout(1), x, rng=KEY)[0], 0)


@pytest.mark.parametrize(
    ("dropout", "shape", "axes"),
    [
        (F.dropout1d, (40, 5), (1,)),
        (F.dropout2d, (8, 8, 2, 3), (2, 3)),
        (partial(F.dropout2d, channels_last=True), (8, 2, 3, 8), (1, 2)),
        (F.dropout3d, (40, 2, 2, 2), (1, 2, 3)),
    ],
)
def test_channel_dropout_draws_once_for_each_channel_of_each_sample(dropout, shape, axes):
    output = np.asarray(jax.jit(dropout)(np.ones(shape, np.float32), rng=KEY))
    channels = output.max(axes)
    assert_array_equal(output.min(axes), channels)
    assert all(np.ptp(channels, axis).max() == 2 for axis in range(channels.ndim))


def test_dropout2d_warns_that_it_reads_three_axes_as_sequences():
    with pytest.warns(UserWarning, match="batch of sequences"):
        output = np.asarray(jax.jit(F.dropout2d)(np.ones((8, 8, 3), np.float32), rng=KEY))
    assert np.ptp(output, 2).max() == 0
    assert np.ptp(output, 1).max() == 2
