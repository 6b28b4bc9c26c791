"""The check of a kernel before its first use, with the blockwise form standing in for one."""

import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

import embrax as ex
from embrax.core.opaque import Target
from embrax.kernels import select, trial
from embrax.kernels.portable.attention import blockwise, blockwise_backward
from embrax.nn.functional import scaled_dot_product_attention as attention
from embrax.nn.functional.attention.dot_product import plain
from tests.kernels.attention_cases import assert_follows_the_definition, problem, read

ONE_CPU = Target("cpu", AbstractMesh((1,), ("device",)))


def kernel_with(fault=lambda x: x):
    class Kernel:
        NAME, fits = "faulty", staticmethod(lambda *_: True)
        forward = staticmethod(lambda *args: blockwise(plain, *args))
        backward = staticmethod(lambda *args: tuple(map(fault, blockwise_backward(*args))))

    return Kernel


def passes(kernel, name="causal", length=64, target=ONE_CPU):
    return trial.passes(kernel, plain, target, *read(*problem(name, length, dtype=jnp.bfloat16)))


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda x: x * 2, "off the plain form"), (lambda x: x.no, "attribute")]
)
def test_a_faulty_kernel_is_passed_over_with_a_warning(monkeypatch, fault, cause):
    monkeypatch.setitem(select._ATTENTION_KERNELS, "cpu", (kernel_with(fault),))
    with pytest.warns(ex.EmbraxWarning, match=f"faulty attention kernel.*{cause}") as caught:
        assert_follows_the_definition(attention, *problem("causal keys", 301), 1e-5)
    assert [x.filename.endswith("attention_cases.py") for x in caught] == [True]


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["causal segments window lengths grouped dropout", "mask", "bias"])
def test_a_sound_kernel_passes(name):
    assert passes(kernel_with(), name, 300)


def test_a_kernel_is_tried_at_the_real_length_and_precision():
    seen = set()
    kernel = kernel_with(lambda x: seen.add((x.shape[2], jax.default_matmul_precision.value)) or x)
    with jax.default_matmul_precision("highest"):
        assert passes(kernel, length=67)
    assert seen == {(67, "highest")}


def test_running_out_of_memory_is_no_verdict():
    failures = [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")]

    def once(x):
        if failures:
            raise failures.pop()
        return x

    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        passes(kernel := kernel_with(once))
    assert passes(kernel)


def test_a_kernel_that_fails_on_one_process_is_passed_over_by_all(monkeypatch):
    counts = {"process_count": 2, "local_device_count": 1, "device_count": 2}
    two = types.SimpleNamespace(**vars(jax) | {k: lambda n=n: n for k, n in counts.items()})
    monkeypatch.setattr(trial, "jax", two)
    monkeypatch.setattr(trial, "exchange", lambda _, verdict: [verdict, False])
    assert passes(kernel := kernel_with())
    assert not passes(kernel, target=Target("cpu", AbstractMesh((2,), ("device",))))
