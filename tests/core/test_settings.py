"""A block inside a jit sets the precision of every product, those that are traced later too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from embrax import nn
from embrax.nn import functional as F
from tests.kernels.forms import lowered
from tests.support import KEY

CASES = {
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (1, 2, 300, 8)),
    "few rows": (lambda x: F.linear(x, jnp.ones((1024, 512))), (4, 512)),
    "quantised": (lambda x: nn.quantize(nn.Linear(8, 8).init(KEY))(x), (4, 8)),
    "fused loss": (lambda x: F.linear_cross_entropy(x, x[:8], np.zeros(5000, int)), (5000, 8)),
    "recurrent": (lambda x: nn.GRU(8, 8).init(KEY)(x)[0], (3, 2, 8)),
}


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
@pytest.mark.parametrize(("function", "shape"), CASES.values(), ids=CASES)
def test_every_product_has_the_block_s_precision(function, shape, transform):
    @jax.jit
    def precise(x):
        with jax.default_matmul_precision("highest"):
            return jnp.sin(function(x)).sum()

    text = lowered(transform(precise), "cuda", np.ones(shape, np.float32))
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []
