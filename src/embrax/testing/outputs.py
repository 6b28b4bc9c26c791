"""Checks of what a call computes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import is_floating
from embrax.core.edit.query import params
from embrax.core.forward.apply import apply
from embrax.core.module.base import Module
from embrax.core.node import modules, set_leaves
from embrax.testing.compare import (
    SINGLE,
    NotApplicable,
    assert_close,
    by_name,
    is_close,
    require,
    to_host,
)
from embrax.testing.compile import quick_jit
from embrax.testing.subject import RNG, Subject, accepts


def check_forward(subject: Subject) -> None:
    for name, value in by_name(subject.eager_result).items():
        require(not np.isnan(value).any(), f"{name} holds NaN.")


def check_reference(subject: Subject) -> None:
    case, values = subject.case, to_host(subject.values)
    if case.reference is None:
        raise NotApplicable("no reference was given")
    if case.random and subject.model.training:
        raise NotApplicable("the reference holds in evaluation mode only")
    args, kwargs = subject.call_arguments(values)
    expected = case.reference(set_leaves(subject.model, values), *args, **kwargs)
    assert_close(subject.eager_result["output"], expected, "the output differs from the reference")


def _require_dtype(subject: Subject, result: Any, dtype: Any) -> None:
    if not any(map(is_floating, subject.values.values())):
        return
    for name, value in by_name(result["output"], "the output").items():
        require(
            not is_floating(value) or value.dtype == dtype,
            f"{name} has dtype {value.dtype} for {np.dtype(dtype)} weights and inputs.",
        )


def check_dtypes(subject: Subject) -> None:
    _require_dtype(subject, subject.result, np.float64)
    # 64-bit types change which numbers a key gives.
    expected = None if subject.is_random else subject.result
    with jax.enable_x64(subject.ambient_x64):
        single = subject.cast(np.float32)
        _require_dtype(single, single.result, np.float32)
        if expected is not None:
            assert_close(single.result, expected, "float32 differs from float64", SINGLE)
        for dtype in (jnp.bfloat16, jnp.float16):
            half = subject.cast(dtype)
            _require_dtype(half, jax.eval_shape(half.run, half.values), dtype)


def check_train_eval(subject: Subject) -> None:
    claim = subject.case.modes_differ
    if claim is None:
        raise NotApplicable("modes_differ was not given")
    evaluated = subject.call(subject.real_model.eval(), subject.on_device)["output"]
    differ = not is_close(evaluated, subject.eager_result["output"])
    require(
        differ == claim,
        f"modes_differ is {claim}, but training and eval mode give "
        f"{'different outputs' if differ else 'the same output'}.",
    )


def check_inplace(subject: Subject) -> None:
    if not accepts(subject.case, "inplace"):
        raise NotApplicable("make has no inplace argument")
    for inplace in (True, False):
        values = to_host(subject.values)
        model = set_leaves(subject.rebuilt(inplace=inplace), subject.on_device)
        result = subject.call(model, values)
        assert_close(result, subject.eager_result, f"inplace={inplace} changes the result")
        assert_close(values, subject.values, f"inplace={inplace} alters an input", 0)


def _attributes(model: Module) -> list[dict[str, int]]:
    return [{name: id(x) for name, x in vars(node).items()} for _, node in modules(model)]


def check_mutation(subject: Subject) -> None:
    def watched(model: Module) -> Any:
        before = _attributes(model)
        output = model(*args, **kwargs)  # type: ignore[operator]
        require(_attributes(model) == before, "the call altered the module.")
        return output

    expected = subject.eager_result["output"]
    for name, value in subject.on_device.items():
        require(not value.is_deleted(), f"the call donated {name}, which its caller still holds.")
    values = to_host(subject.values)  # Only NumPy arrays can be written to.
    args, kwargs = subject.call_arguments(values)
    output, _ = apply(subject.real_model, rng=values[RNG], method=watched)
    assert_close(values, subject.values, "the call altered an input", 0)
    assert_close(output, expected, "a second call gives another output")


def _strided(value: Any) -> Any:
    return np.stack([value, np.zeros_like(value)], axis=-1)[..., 0]


def check_strides(subject: Subject) -> None:
    layouts: dict[str, Any] = {
        "strided": _strided,
        "column-major": functools.partial(np.array, order="F"),
    }
    for label, lay_out in layouts.items():
        values = {**subject.values, **{n: lay_out(subject.values[n]) for n in subject.arguments}}
        variables = {name: values[name] for name in subject.variables}
        gradients = subject.backward(variables, values, subject.cotangent)[1]
        assert_close(gradients, subject.gradients, f"{label} inputs change the gradient")
        result = subject.call(subject.real_model, values)
        assert_close(result, subject.eager_result, f"{label} inputs change the result")


def check_channels_last(subject: Subject) -> None:
    case = subject.case
    names = [name for name in subject.arguments if name.startswith("inputs")]
    if not accepts(case, "channels_last") or not names:
        raise NotApplicable("make has no channels_last argument")
    rank = subject.values[names[0]].ndim
    was_last = bool(getattr(subject.model, "channels_last", False))

    def move(x: Any) -> Any:
        return np.moveaxis(x, *((-1, 1) if was_last else (1, -1))) if x.ndim == rank > 1 else x

    def move_inputs(values: dict[str, Any]) -> dict[str, Any]:
        return {name: move(x) if name in names else x for name, x in values.items()}

    values = move_inputs(subject.values)
    inputs = subject.call_arguments(values)[0]
    other = subject.having(case=dataclasses.replace(case, inputs=inputs), values=values)
    other = other.having(model=other.rebuilt(channels_last=not was_last))
    assert_close(params(other.model), params(subject.rebuilt()), "the weights differ", 0)

    def both(variables: Any, values: Any, cotangent: Any) -> Any:
        return other.run(values), other.pull_back(variables, values, cotangent)[1]

    expected = {**subject.result, "output": jax.tree.map(move, subject.result["output"])}
    shapes = [
        [x.shape for x in jax.tree.leaves(r)] for r in (other.forward.eval_shape(values), expected)
    ]
    require(shapes[0] == shapes[1], f"the results have shapes {shapes[0]}, not {shapes[1]}.")
    result, gradients = quick_jit(both)(other.variables, values, list(map(move, subject.cotangent)))
    assert_close(result, expected, "the two layouts give different results")
    assert_close(gradients, move_inputs(subject.gradients), "the two layouts' gradients differ")
