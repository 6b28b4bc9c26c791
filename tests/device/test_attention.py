"""The accelerator's own attention kernels, against the definition in NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from embrax.kernels.cuda import cudnn, flash
from embrax.kernels.tpu import splash
from embrax.nn.functional import scaled_dot_product_attention as attention
from tests.kernels.attention_cases import NAMES, assert_follows_the_definition, problem, read

CALLS = {"gpu": {cudnn: "fmha", flash: "triton"}, "tpu": {splash: "tpu_custom_call"}}
SHAPES = [
    *((name, 300, 64, jnp.bfloat16) for name in NAMES),
    *((name, 1024, 128, jnp.float16) for name in ("causal lengths grouped", "causal keys dropout")),
    *((name, 129, 40, jnp.bfloat16) for name in ("causal", "lengths", "mask", "window")),
    *((name, 256, 256, jnp.bfloat16) for name in ("causal", "segments")),
]


@pytest.mark.parametrize(("name", "length", "size", "dtype"), SHAPES)
def test_half_precision_follows_the_definition(name, length, size, dtype):
    assert_follows_the_definition(attention, *problem(name, length, size, dtype), 0.02)


@pytest.mark.parametrize("name", ["none", "causal segments window lengths grouped dropout", "bias"])
def test_float32_follows_the_definition(name):
    with jax.default_matmul_precision("highest"):
        assert_follows_the_definition(attention, *problem(name, 600), 1e-5)


@pytest.mark.parametrize("name", ["causal", "keys", "causal keys dropout", "segments"])
def test_the_first_kernel_that_fits_runs_each_pass_once(name):
    arrays, options = problem(name, 256, 64, jnp.bfloat16)
    attend, calls = functools.partial(attention, **options), CALLS[jax.default_backend()]
    both = jax.jit(jax.value_and_grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1, 2)))
    targets = re.findall(r'custom_call_target="(.*?)"', both.lower(*arrays).compile().as_text())
    chosen = next((kernel for kernel in calls if kernel.fits(*read(arrays, options))), None)
    # Dropout has a kernel on a GPU only, and only where JAX has Pallas's Triton backend.
    assert chosen is not None or "dropout" in name, "no kernel was chosen"
    for kernel, call in calls.items():
        passes = 0 if kernel is not chosen else 2 if kernel is cudnn else 3
        assert sum(call in target for target in targets) == passes, targets
