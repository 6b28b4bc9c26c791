from functools import partial

import jax
import numpy as np
import pytest

from embrax import nn
from embrax.kernels.cpu.max_pool import sliced_maxima
from embrax.kernels.window import Window
from embrax.nn.functional.maxima import plain_maxima
from embrax.testing.compile import quick_jit
from tests.kernels.forms import assert_same_derivatives, lowered, normal

WINDOWS = {
    "overlapping": Window((2, 3), (3, 2), (2, 1), (1, 1), ((1, 1), (1, 0))),
    "dilated-channels-last": Window((1, 2), (2, 2), (3, 1), (2, 3), ((1, 2), (1, 1))),
    "only-padding": Window((0,), (2,), (1,), (3,), ((1, 1),)),
}


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_tuned_form_equals_the_plain_one_with_ties_nan_and_a_large_mean(x64, window):
    draw = normal(2, 4, 5, 4)
    input = np.select([draw > 1.2, draw < -0.5], [np.nan, -np.inf], 1e6 + draw.round())
    tuned, plain = partial(sliced_maxima, window=window), partial(plain_maxima, window=window)
    np.testing.assert_array_equal(*quick_jit(lambda x: (tuned(x)[1], plain(x)[1]))(input))
    assert_same_derivatives(lambda x: tuned(x)[0], lambda x: plain(x)[0], input)


def test_only_the_cpu_gets_the_tuned_form():
    gradient = jax.grad(lambda x: nn.functional.max_pool2d(x, 3, 2, 1).sum())
    programs = [lowered(gradient, on, normal(1, 1, 4, 4)) for on in ("cpu", "cuda", "tpu")]
    for operation in ("reduce_window", "scatter"):
        assert [operation in program for program in programs] == [False, True, True]


def test_backward_pass_keeps_one_byte_for_each_output():
    def residuals(x):
        return jax.vjp(lambda x: sliced_maxima(x, WINDOWS["overlapping"])[0], x)

    output, pull = jax.eval_shape(residuals, normal(2, 4, 8, 8))
    kept = [leaf for leaf in jax.tree.leaves(pull) if leaf.size > 1]
    assert [(leaf.shape, leaf.dtype) for leaf in kept] == [(output.shape, np.int8)]
