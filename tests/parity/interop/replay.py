"""Traces a PyTorch call into operators, runs those through their rules, and compares."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import embrax.interop.rules  # noqa: F401
from embrax.interop.convert.schema import numpy_dtype, rule_arguments
from embrax.interop.runtime.table import Mutated, find_rule


def no_key():
    raise AssertionError("The rule asked for a key, but has nothing to draw.")


def run(operator, *args, rng=no_key, **kwargs):
    """One operator's rule. Arrays go through `jit`, and the other arguments stay as they are."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

    def traced(arrays):
        args, kwargs = structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
        return call_rule(operator, args, kwargs, lambda x: x, rng)

    return jax.jit(traced)(arrays)


def call_rule(operator, args, kwargs, operand, rng=no_key):
    rule = find_rule(str(operator))
    assert rule is not None, f"{operator} has no rule"
    args, kwargs = rule_arguments(operator, args, kwargs, operand)
    return rule.function(*args, **kwargs, **({"rng": rng} if rule.is_random else {}))


def to_numpy(tensor):
    tensor = tensor.detach().to_dense()
    dtype = jax.dtypes.canonicalize_dtype(numpy_dtype(tensor.dtype))
    values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    if dtype.kind == "i":
        values = values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(values, dtype)


@dataclasses.dataclass
class Call:
    """A function of tensors, with its graph."""

    function: Any
    inputs: list[torch.Tensor]
    graph: torch.fx.GraphModule
    label: str

    @property
    def operators(self):
        targets = (node.target for node in self.graph.graph.nodes)
        return {str(x) for x in targets if isinstance(x, torch._ops.OpOverload)}


def trace(function, *args, **kwargs):
    leaves, structure = pytree.tree_flatten((args, kwargs))
    inputs = [x.detach() for x in leaves if isinstance(x, torch.Tensor)]

    def on_tensors(*tensors):
        copies = iter(tensors)
        filled = [next(copies) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return [x for x in pytree.tree_leaves(function(*args, **kwargs)) if x is not None]

    graph = make_fx(on_tensors, pre_dispatch=True)(*(x.clone() for x in inputs))
    shown = [f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in leaves]
    return Call(on_tensors, inputs, graph, str(pytree.tree_unflatten(shown, structure)))


def replay(graph, arrays, rng=no_key):
    """A write rebinds the written node alone, so no sample may read it through another view."""
    values, arrays = {}, iter(arrays)
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            values[node] = jnp.asarray(next(arrays))
        elif node.op == "get_attr":
            values[node] = jnp.asarray(to_numpy(getattr(graph, node.target)))
        elif node.op == "output":
            return [values[x] for x in pytree.tree_leaves(node.args)]
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif isinstance(node.target, torch._ops.OpOverload):
            values[node] = _apply(node, values, rng)


def _apply(node, values, rng):
    result = call_rule(node.target, node.args, node.kwargs, values.__getitem__, rng)
    if isinstance(result, Mutated):
        values.update({node.args[i]: value for i, value in result.changes.items()})
        return result.result
    if any(x.alias_info and x.alias_info.is_write for x in node.target._schema.arguments[:1]):
        result = values[node.args[0]] = result.astype(values[node.args[0]].dtype)
    return result


def _expected(call, with_gradients):
    """PyTorch's outputs, a cotangent for each differentiable one, and the inputs' gradients."""
    leaves = [
        x.clone().requires_grad_(with_gradients and x.is_floating_point()) for x in call.inputs
    ]
    try:
        outputs = call.function(*(x.clone() for x in leaves))
        outputs = [x + 0 if x.requires_grad else x for x in outputs]
        generator = torch.Generator().manual_seed(1)
        weights = {
            i: torch.randn(x.shape, dtype=x.dtype, generator=generator)
            for i, x in enumerate(outputs)
            if x.requires_grad
        }
        if weights:
            sum((outputs[i] * weight).real.sum() for i, weight in weights.items()).backward()
    except RuntimeError as error:
        reasons = ("not implemented", "not differentiable", "does not support automatic", "grad")
        if not with_gradients or not any(reason in str(error) for reason in reasons):
            raise
        return _expected(call, False)
    gradients = {
        i: to_numpy(torch.zeros_like(x) if x.grad is None else x.grad)
        for i, x in enumerate(leaves)
        if weights and x.requires_grad
    }
    return [*map(to_numpy, outputs)], {i: to_numpy(x) for i, x in weights.items()}, gradients


def _with_gradients(graph, arrays, weights, varied):
    def total(varied):
        outputs = replay(graph, [varied.get(i, x) for i, x in enumerate(arrays)])
        return sum(((outputs[i] * x).real.sum() for i, x in weights.items()), 0.0), outputs

    gradients, outputs = jax.grad(total, has_aux=True)({i: arrays[i] for i in varied})
    return outputs, gradients


def assert_close(got, expected, label, from_half=False):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), label
    if not jnp.issubdtype(got.dtype, jnp.inexact):
        return np.testing.assert_array_equal(got, expected, label)
    tolerance = 2e-2 if from_half or got.dtype.itemsize == 2 else 1e-4
    got, expected = (np.asarray(x, jnp.promote_types(x.dtype, "float32")) for x in (got, expected))
    # The error of a sum goes with the size of its terms, which the typical element shows.
    sizes = np.abs(expected[np.isfinite(expected)])
    floor = tolerance * max(np.median(sizes) if sizes.size else 0, 0.1)
    np.testing.assert_allclose(got, expected, tolerance, floor, err_msg=label)


def assert_match(calls, gradients=True):
    """Values, dtypes and gradients, under one `jit` for all of the calls."""
    expected = [_expected(call, gradients) for call in calls]

    @jax.jit
    def run_all(inputs, weights):
        return [
            _with_gradients(call.graph, arrays, own, varied)
            for call, arrays, own, (_, _, varied) in zip(
                calls, inputs, weights, expected, strict=True
            )
        ]

    results = run_all([[*map(to_numpy, x.inputs)] for x in calls], [x[1] for x in expected])
    for call, (outputs, slopes), (wanted, _, wanted_slopes) in zip(
        calls, results, expected, strict=True
    ):
        for i, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
            assert not got.weak_type, call.label
            assert_close(got, want, f"output {i} of {call.label}")
        from_half = any(x.dtype.itemsize == 2 for x in wanted)
        for i, want in wanted_slopes.items():
            assert_close(slopes[i], want, f"gradient {i} of {call.label}", from_half)
