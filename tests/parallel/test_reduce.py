import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex

A = {"w": np.float32([1, 2]), "b": np.float32(1)}
B = {"b": np.float32(3), "w": np.float32([5, 8])}


def as_lists(grads):
    return {path: value.tolist() for path, value in grads.items()}


def test_gradients_are_reduced_by_name_in_any_order():
    assert as_lists(ex.reduce_grads([A, B], "sum")) == {"w": [6, 10], "b": 4}
    assert as_lists(ex.reduce_grads([A, B], "mean")) == {"w": [3, 5], "b": 2}
    assert list(ex.reduce_grads([A, B])) == ["w", "b"]


def test_gradients_from_several_devices_work_on_any_other():
    devices = jax.devices()
    grads = ex.reduce_grads(
        [jax.device_put(A, devices[1]), jax.device_put(B, devices[2]), A], "sum"
    )
    for device in devices:
        assert (jax.device_put(np.ones(2), device) + grads["w"]).tolist() == [8, 13]


def test_half_precision_is_added_in_float32():
    mean = ex.reduce_grads([{"w": np.float16(40000)}] * 4, "mean")["w"]
    assert (mean.dtype, mean.item()) == (jnp.float16, 40000)
    ones = [{"w": jnp.asarray(x, jnp.bfloat16)} for x in (256, 1, 1)]
    assert ex.reduce_grads(ones, "sum")["w"].item() == 258


def test_reduction_works_under_jit():
    assert as_lists(jax.jit(ex.reduce_grads)([A, B])) == {"w": [3, 5], "b": 2}


@pytest.mark.parametrize(
    ("grads", "error", "match"),
    [
        ([], ex.ConfigError, "at least one"),
        (A, ex.ConfigError, "takes a list"),
        ([A, (1.0, A)], ex.ConfigError, "worker 1 must be a dict"),
        ([A, {**A, "b": None}], ex.ConfigError, "'b' of worker 1"),
        ([A, A, {"w": A["w"]}], ex.ShapeError, r"(?s)worker 2.*missing +b"),
        ([A, {**A, "c": 1.0}], ex.ShapeError, r"(?s)worker 1.*extra +c"),
        ([A, {**A, "w": np.ones(1)}], ex.ShapeError, r"(?s)worker 1.*w is \(1,\), not \(2,\)"),
    ],
)
def test_gradients_that_do_not_match_are_refused(grads, error, match):
    with pytest.raises(error, match=match):
        ex.reduce_grads(grads, "sum")


def test_an_unknown_reduction_is_refused():
    with pytest.raises(ex.ConfigError, match="'sum', 'mean'"):
        ex.reduce_grads([A], "max")
