"""Tests the use of cuDNN against a stand-in for the kernel, so that no GPU is needed."""

import functools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec as P

from embrax.nn.functional import scaled_dot_product_attention
from embrax.nn.functional.attention import cudnn

draw = np.random.default_rng(0).standard_normal
OPERANDS = draw((4, 4, 3, 8)), draw((4, 2, 3, 8)), draw((4, 2, 3, 8))
plain = functools.partial(scaled_dot_product_attention, is_causal=True, scale=0.7, enable_gqa=True)
fused = functools.partial(cudnn.attention, plain, True, 0.7)


@pytest.fixture
def kernel(monkeypatch):
    """Like the real kernel, this has a reverse rule only. Each pass leaves a mark."""
    xla = jax.nn.dot_product_attention

    def stand_in(*operands, implementation, **options):
        assert implementation == "cudnn"

        def compute(*operands):
            wide = (x.astype(jnp.float32) for x in operands)
            return xla(*wide, **options).astype(operands[0].dtype)

        call = jax.custom_vjp(lambda *x: jnp.flip(jnp.flip(compute(*x))))
        call.defvjp(
            lambda *x: (compute(*x), x),
            lambda x, g: jax.lax.optimization_barrier(jax.vjp(compute, *x)[1](g)),
        )
        return call(*operands)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(cudnn, "compute_capability", lambda: 8.0)
    monkeypatch.delenv(cudnn.SWITCH, raising=False)


def half(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def grad(form):
    return jax.grad(lambda *x: jnp.sin(form(*x)).sum(), (0, 1, 2))


def passes(function, *args, platform="cuda"):
    """Which of the kernel's passes the program holds."""
    text = jax.jit(lambda *x: function(*x)).trace(*args).lower(lowering_platforms=(platform,))
    marks = {"forward": "stablehlo.reverse", "backward": "optimization_barrier"}
    return [name for name, mark in marks.items() if mark in text.as_text()]


def sharded(form):
    mesh = Mesh(jax.devices()[:2], "i")
    return jax.shard_map(grad(form), mesh=mesh, in_specs=P("i"), out_specs=P("i"))


TRANSFORMS = {
    "value": lambda form: form,
    "gradient": grad,
    "gradient of one": lambda form: jax.grad(lambda *x: jnp.sin(form(*x)).sum(), 1),
    "forward mode": lambda form: lambda *x: jax.jvp(form, x, x),
    "forward over reverse": lambda form: lambda *x: jax.jvp(grad(form), x, x),
    "reverse over reverse": lambda form: lambda *x: jax.vjp(grad(form), *x)[1](x),
    "vmap": lambda form: lambda q, k, v: jax.vmap(grad(form), (0, None, None))(q[None], k, v),
    "shard_map": sharded,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_fused_form_equals_the_plain_one(kernel, transform):
    actual, expected = jax.jit(lambda *x: [transform(f)(*x) for f in (fused, plain)])(*OPERANDS)
    chex.assert_trees_all_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_kernel_serves_both_passes_on_cuda_only(kernel):
    operands = half(2, 4, 6, 8), half(2, 2, 6, 8), half(2, 2, 6, 8)
    assert passes(grad(plain), *operands) == ["forward", "backward"]
    assert passes(grad(plain), *operands, platform="cpu") == []
    assert passes(grad(plain), *operands, platform="tpu") == []


def test_vmap_never_reaches_the_kernel(kernel):
    assert passes(jax.vmap(grad(plain)), *[half(3, 2, 4, 6, 8)] * 3) == []


@pytest.mark.parametrize(
    "options", [{"attn_mask": np.ones((6, 6), bool)}, {"dropout_p": 0.1, "rng": jax.random.key(0)}]
)
def test_masks_and_dropout_take_the_plain_form(kernel, options):
    assert passes(functools.partial(plain, **options), *[half(2, 4, 6, 8)] * 3) == []


def test_environment_turns_the_kernel_off(kernel, monkeypatch):
    monkeypatch.setenv("EMBRAX_CUDNN_ATTENTION", "0")
    assert passes(plain, *[half(2, 4, 6, 8)] * 3) == []


@pytest.mark.parametrize(
    ("capability", "query", "key", "is_causal", "expected"),
    [
        (8.0, half(2, 4, 6, 128), half(2, 2, 6, 128), True, True),
        (8.0, half(2, 4, 6, 8), half(2, 4, 9, 8), False, True),
        (9.0, half(2, 4, 6, 256), None, False, True),
        (7.5, half(2, 4, 6, 8), None, False, False),
        (8.0, half(2, 4, 6, 136), None, False, False),
        (8.0, half(2, 4, 6, 12), None, False, False),
        (8.0, half(4, 6, 8), None, False, False),
        (8.0, half(0, 4, 6, 8), None, False, False),
        (8.0, half(2, 4, 1, 8), None, False, False),
        (8.0, half(2, 4, 6, 8), half(1, 4, 6, 8), False, False),
        (8.0, half(2, 1, 6, 8), half(2, 4, 6, 8), False, False),
        (8.0, half(2, 4, 6, 8), half(2, 4, 9, 8), True, False),
        (8.0, jax.ShapeDtypeStruct((2, 4, 6, 8), jnp.float32), None, False, False),
    ],
)
def test_limits_of_the_kernel(kernel, monkeypatch, capability, query, key, is_causal, expected):
    monkeypatch.setattr(cudnn, "compute_capability", lambda: capability)
    key = query if key is None else key
    assert cudnn.fits(query, key, key, is_causal, None) == expected


def test_missing_cudnn_takes_the_plain_form(kernel, monkeypatch):
    def missing(*args, **kwargs):
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(jax.nn, "dot_product_attention", missing)
    assert not cudnn.fits(*[half(2, 4, 6, 8)] * 3, False, None)


@pytest.mark.parametrize(("reported", "expected"), [(["9.0", "8.6"], 8.6), (["gfx90a"], 0)])
def test_compute_capability_is_that_of_the_oldest_nvidia_card(monkeypatch, reported, expected):
    devices = [types.SimpleNamespace(compute_capability=name) for name in reported]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    assert cudnn.compute_capability() == expected
