"""`ex.to_onnx`: trace with symbolic sizes, translate, write, and check."""

import collections
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import embrax.export.rules  # noqa: F401
from embrax.core.arrays import is_half, is_key, require_fits, widen
from embrax.core.checks import import_extra, require_module
from embrax.core.edit.query import require_initialized
from embrax.core.errors import ConfigError
from embrax.core.forward.apply import apply
from embrax.core.module.base import Module
from embrax.core.node import leaves, modules, set_leaves
from embrax.core.numerics.precision import autocast
from embrax.export import check, file
from embrax.export.graph import Body, Graph, Inexpressible, Node, Value, pruned
from embrax.export.inputs import (
    Dynamic,
    Input,
    example_sizes,
    named_leaves,
    read_example,
    with_free_axes,
)
from embrax.export.lowering import lower
from embrax.kernels.operators import for_onnx
from embrax.kernels.switch import reference_kernels
from embrax.records.atomic import PathLike, as_path

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2


def to_onnx(
    model: Module,
    path: PathLike,
    *example: Any,
    dynamic: Dynamic | None = None,
    kwargs: Mapping[str, Any] | None = None,
    method: Callable[..., Any] | None = None,
) -> None:
    """Writes `model(*example, **kwargs)`, in eval mode, as an ONNX file. Needs the extra `onnx`.

    The arrays of the example become the file's inputs, named after the parameters that they are
    given for. Other arguments are fixed in the file. `method(model, ...)` replaces `__call__`.

    The batch size is free, and so is each axis that `dynamic` names: `{1: "length"}` for that
    axis of every input, or `{"image": {2: "height", 3: "width"}}` for one input. A size such as
    `"16*rows"` takes multiples only, and `{0: None}` fixes the batch size.

    Before it replaces `path`, the file is run in ONNX Runtime at the example's sizes and at others,
    and compared with the model. Weights past 2 GB go into a second file beside it. Half-precision
    weights are stored as they are, and computed with in float32.

    >>> import tempfile, onnxruntime
    >>> from embrax import nn
    >>> model = nn.Linear(3, 2).init(jax.random.key(0))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     to_onnx(model, f"{folder}/model.onnx", np.ones((1, 3), np.float32))
    ...     session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    >>> session.run(None, {"input": np.ones((5, 3), np.float32)})[0].shape
    (5, 2)
    """
    require_module("ex.to_onnx", model)
    require_initialized("ex.to_onnx", model)
    import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    target, model = Path(os.path.realpath(as_path(path))), model.eval()
    if target.is_dir():
        raise ConfigError(f"{path} is a folder. Name a file, such as model.onnx.")
    function: Any = method or (type(model).__call__ if callable(model) else None)
    if function is None or isinstance(getattr(function, "__self__", None), Module):
        raise ConfigError(
            f"ex.to_onnx needs a {type(model).__name__}.__call__, or a method= that takes the "
            f"model as its first argument, such as {type(model).__name__}.encode."
        )
    arrays, arguments = read_example(function, example, kwargs or {})
    inputs = with_free_axes(arrays, dynamic, getattr(model, "batch_first", True))
    for input in inputs:
        require_fits(input.example, input.name)
    weights = {x.path: x.value for x in leaves(model) if not is_key(x.value)}
    key = jax.random.key(0)

    def run(weights: Mapping[str, Any], *arrays: Any) -> dict[str, Any]:
        args, kwargs = arguments([widen(x) if is_half(x) else x for x in arrays])
        wide = set_leaves(model, {k: widen(x) if is_half(x) else x for k, x in weights.items()})
        # With a key, a layer that draws in eval mode gets as far as the error that names it.
        output, _ = apply(wide, rng=key, method=lambda bound: function(bound, *args, **kwargs))
        return _named_outputs(output, inputs)

    with reference_kernels(), autocast(None), jax.default_matmul_precision("highest"):
        sizes, graph = example_sizes(inputs), Graph()
        traced, outputs = _trace(run, weights, inputs, sizes)
        try:
            body, read = pruned(_translate(graph, traced, weights, inputs, outputs))
        except Inexpressible as error:
            raise _refusal(model, error.scope, f"uses {error}, which ONNX cannot express") from None
        run = jax.jit(run)
        trials = check.trial_inputs(inputs, sizes, functools.partial(run, weights))
        expected = [jax.device_get(run(weights, *arrays.values())) for arrays in trials]
    proto = file.as_proto(body, functools.partial(_layer_in, dict(modules(model))))
    tensors = {name: x for name, x in graph.tensors.items() if name in read}
    with file.writing(target, proto, tensors) as written:
        tolerance = _HALF_TOLERANCE if graph.has_half_precision else _TOLERANCE
        _check(model, written, trials, expected, tolerance)


def _named_outputs(output: Any, inputs: Sequence[Input]) -> dict[str, Any]:
    """By their keys and fields. A lone array is `output`, and a pair's first `output.0`."""
    taken, named = {x.name for x in inputs}, collections.OrderedDict()  # JAX sorts a plain dict.
    for name, array in named_leaves(output).items():
        while not name[:1].isalpha() or name in taken:
            name = f"output.{name}".rstrip(".")
        named[name] = array
    if not named:
        raise ConfigError("The model returns no array, so there is nothing to export.")
    return named


def _trace(run: Any, weights: Any, inputs: Sequence[Input], sizes: Any) -> tuple[Any, list[str]]:
    """The jaxpr for all sizes of the free axes, and the names of its results."""

    def traced_for(sizes: Any) -> Any:
        types = [x.as_traced(sizes) for x in inputs]
        with for_onnx():
            return jax.make_jaxpr(run, return_shape=True)(weights, *types)

    scope = jax.export.SymbolicScope()
    try:
        traced, results = traced_for(
            {x: jax.export.symbolic_shape(x, scope=scope)[0] for x in sizes}
        )
    except Exception as error:
        traced_for(sizes)  # An error that the example itself causes is raised as it is.
        shapes = ", ".join(f"{x.name} {_spelled(x)}" for x in inputs)
        notes = (x for x in getattr(error, "__notes__", ()) if "\n" not in x)  # Not JAX's own.
        cause = " ".join([str(error).partition("\n")[0], *notes])
        raise ConfigError(
            f"The model takes the example, but not every size of {shapes}. {cause}\nIn dynamic=, "
            'give axes that go together one name, ask for multiples as in {2: "16*rows"}, or fix '
            "an axis as in {0: None}."
        ) from error
    return traced, list(results)


def _spelled(input: Input) -> str:
    sizes = (str(input.free.get(axis, size)) for axis, size in enumerate(input.example.shape))
    return f"({', '.join(sizes)})"


def _translate(
    graph: Graph, traced: Any, weights: Any, inputs: Sequence[Input], names: list[str]
) -> Body:
    taken = {*names, *(x.name for x in inputs)}
    operands = []
    for path in sorted(weights):
        try:
            operands += [graph.constant(np.asarray(weights[path]), None if path in taken else path)]
        except Inexpressible as error:
            error.scope = path.rpartition(".")[0]
            raise
    body = Body([], graph.nodes, [])
    for input, kind in zip(inputs, traced.in_avals[len(operands) :], strict=True):
        for axis, free in input.free.items():
            graph.define_size(free.name, input.name, axis, free.multiple)
        name, dtype = input.name, input.example.dtype
        body.inputs.append(Value(name, kind.shape, dtype))
        if dtype == np.int64 != kind.dtype:  # An id that does not fit must not wrap around.
            name = graph.op("Clip", name, np.int64(-(2**31)), np.int64(2**31 - 1))
        name = name if dtype == kind.dtype else graph.cast(name, kind.dtype)
        operands.append(Value(graph.widened(name, kind.dtype), kind.shape, kind.dtype))
    for name, x in zip(names, lower(graph, traced, operands), strict=True):
        dtype = np.dtype(np.float32) if is_half(x) else x.dtype
        graph.nodes.append(Node("Identity", [graph.cast(x, dtype)], [name], {}, ""))
        body.outputs.append(Value(name, x.shape, dtype))
    return body


def _layer_in(layers: Mapping[str, Any], scope: str) -> str:
    """The path of the innermost layer in one of JAX's name stacks."""
    return next((x for x in reversed(re.split(r"[/()]", scope)) if x and x in layers), "")


def _refusal(model: Module, scope: str, predicate: str) -> ConfigError:
    path = _layer_in(layers := dict(modules(model)), scope)
    kind = type(layers[path]).__name__
    return ConfigError(
        f"{f'{path} ({kind})' if path else kind} {predicate}. Replace that layer, or run it "
        "outside the exported model, or use jax.export, which takes all of JAX."
    )


def _check(model: Module, path: str, trials: Any, expected: Any, tolerance: float) -> None:
    try:
        results = check.run_file(path, trials)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        node = re.search(r"[\w.]*/[A-Z]\w*/", str(error))
        said = str(error).strip().rstrip(".")
        predicate = f"does not run in ONNX Runtime, which says: {said}"
        raise _refusal(model, node[0] if node else "", predicate) from None
    for arrays, outputs, wanted in zip(trials, results, expected, strict=True):
        for name, output in zip(wanted, outputs, strict=True):
            if found := check.difference(output, wanted[name], tolerance):
                shapes = ", ".join(f"{key} {x.shape}" for key, x in arrays.items())
                raise ConfigError(
                    f"ONNX Runtime and {type(model).__name__} disagree for {shapes}: its {name} "
                    f"{found}. Nothing was written. If the model's code branches on a size, as "
                    "squeeze() does, fix that axis, as in dynamic={0: None}. Otherwise use "
                    "jax.export."
                )
