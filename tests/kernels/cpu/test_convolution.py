from functools import partial

import numpy as np
import pytest

from embrax import nn
from embrax.kernels.cpu import convolution
from embrax.kernels.window import Window
from embrax.nn.functional.convolution import convolve, xla_convolve
from tests.kernels.forms import assert_same_derivatives, lowered, normal

STRIDED = Window((2, 3), (3, 2), (2, 1), (1, 2), ((1, 1), (0, 1)))
CHANNELS_LAST = Window((1,), (3,), (3,), (2,), ((2, 0),))
WIDE = Window((2, 3), (4, 3), (2, 1), (1, 2), ((2, 1), (-1, 3)))
LONG = Window((1,), (11,), (1,), (1,), ((5, 5),))
CROPPED = Window((2,), (2,), (1,), (1,), ((-1, 2),))


@pytest.mark.parametrize(
    ("input", "weight", "window", "spacing"),
    [
        pytest.param((2, 2, 5, 4), (2, 1, 3, 2), STRIDED, (1, 1), id="depthwise"),
        pytest.param((2, 9, 2), (4, 1, 3), CHANNELS_LAST, (1,), id="depthwise-multiplier"),
        pytest.param((2, 2, 4), (2, 1, 2), CROPPED, (2,), id="depthwise-transposed"),
        pytest.param((2, 2, 7, 6), (2, 1, 4, 3), WIDE, (1, 1), id="depthwise-by-taps"),
        pytest.param((2, 2, 300, 220), (2, 1, 4, 3), WIDE, (1, 1), id="depthwise-by-rows"),
        pytest.param((2, 9, 2), (4, 1, 11), LONG, (2,), id="depthwise-long"),
        pytest.param((2, 4, 5, 4), (6, 2, 3, 2), STRIDED, (1, 1), id="grouped"),
        pytest.param((2, 9, 4), (2, 2, 3), CHANNELS_LAST, (1,), id="grouped-channels-last"),
    ],
)
def test_tuned_form_equals_the_plain_one_with_a_large_mean(x64, input, weight, window, spacing):
    input = normal(*input)
    input[0, :9, :9] += 1000
    forms = (
        partial(form, window=window, spacing=spacing, groups=2) for form in (convolve, xla_convolve)
    )
    assert_same_derivatives(*forms, input, normal(*weight))


@pytest.mark.parametrize("per_group", [1, 2])
def test_nan_reaches_the_windows_of_its_own_group_only(x64, per_group):
    input, weight = normal(1, 2 * per_group, 5, 4), normal(2, per_group, 3, 2)
    input[0, 0, 1, 1] = np.nan
    # XLA's own grouped convolution is no reference: in float64 it carries NaN into other groups.
    groups = zip(np.split(input, 2, 1), np.split(weight, 2), strict=True)
    expected = np.concatenate([xla_convolve(*group, STRIDED, (1, 1), 1) for group in groups], 1)
    assert np.isnan(expected).sum((0, 2, 3)).tolist() == [2, 0]
    np.testing.assert_allclose(convolve(input, weight, STRIDED, (1, 1), 2), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("groups", "per_group", "on_the_cpu"),
    [(4, 1, 0), (4, 2, 4), (convolution.MOST_GROUPS + 1, 2, 1)],
)
def test_only_the_cpu_gets_a_tuned_form_and_only_for_few_groups(groups, per_group, on_the_cpu):
    run = partial(nn.functional.conv2d, groups=groups)
    arrays = normal(1, groups * per_group, 4, 4), normal(groups, per_group, 3, 3)
    counts = [lowered(run, on, *arrays).count(".convolution") for on in ("cpu", "cuda", "tpu")]
    assert counts == [on_the_cpu, 1, 1]
