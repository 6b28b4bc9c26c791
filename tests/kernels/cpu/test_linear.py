import jax
import numpy as np

from embrax.nn import functional as F
from tests.kernels.forms import lowered, normal
from tests.support import assert_close

X, WEIGHT = (normal(*shape).astype(np.float32) for shape in [(2, 3, 512), (600, 512)])


def test_only_the_cpu_puts_a_large_weight_first():
    has_barrier = ["barrier" in lowered(F.linear, x, X, WEIGHT) for x in ("cpu", "cuda", "tpu")]
    assert has_barrier == [True, False, False]


def test_values_and_gradients_are_those_of_the_product():
    assert_close(jax.jit(F.linear)(X, WEIGHT), X @ WEIGHT.T, 1e-4)
    grads = jax.jit(jax.grad(lambda *x: (F.linear(*x) ** 2).sum() / 1024, (0, 1)))(X, WEIGHT)
    slopes = X @ WEIGHT.T / 512
    assert_close(grads, (slopes @ WEIGHT, np.einsum("abo,abi->oi", slopes, X)), 1e-4)
