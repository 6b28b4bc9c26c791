"""The tables of `summary`: a model's arrays, and what each layer gives and costs."""

from collections.abc import Sequence
from typing import Any

import jax

from embrax.core.arrays import is_array
from embrax.core.checks import require_module
from embrax.core.debug.flops import counting, flops_by_layer
from embrax.core.errors import ConfigError
from embrax.core.forward.apply import run
from embrax.core.forward.naming import following_layers
from embrax.core.module.infer import size_from_inputs
from embrax.core.node import Node, class_name, leaves, modules, rebuild, ties, with_layout
from embrax.core.paths import is_under


class _Table(str):
    """Text that a notebook or prompt shows as it is, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


def summary(model: Node, /, *example: Any, **example_kwargs: Any) -> str:
    """A table of every array's path, kind, shape, dtype, count and bytes. Allocates nothing.

    Given an example of the model's arguments, as arrays or `jax.ShapeDtypeStruct`s, a second table
    has each layer's output shape and FLOPs in eval mode, those of its own layers included. As in
    PyTorch's counter, matrix products and convolutions count, with two FLOPs for a multiply-add.

    >>> import numpy as np
    >>> from embrax import nn
    >>> summary(nn.Sequential(nn.Linear(3, 5, bias=False), nn.ReLU()), np.ones((2, 3)))
    path      kind   shape   dtype    count  bytes
    0.weight  param  (5, 3)  float32     15     60
    <BLANKLINE>
    layer    class       output  FLOPs
    0        Linear      (2, 5)     60
    1        ReLU        (2, 5)      0
    (model)  Sequential  (2, 5)     60
    Sequential: 15 parameters (15 trainable), 60 bytes in all
    """
    require_module("ex.summary", model)
    layers = []
    if example or example_kwargs:
        if not callable(model):
            raise ConfigError(
                f"{type(model).__name__} has no __call__, so it cannot be given an example. "
                "Leave the example out, or summarise one of its layers."
            )
        model = size_from_inputs(model, example, example_kwargs)
        layers = ["", *_aligned(_layer_rows(model, (example, example_kwargs)), "<<<>")]
    rows, totals = _array_rows(model)
    lines = [*_aligned(rows, "<<<<>>"), *layers, f"{type(model).__name__}: {totals}"]
    return _Table("\n".join(lines))


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows]


def _array_rows(model: Node) -> tuple[Sequence[Sequence[str]], str]:
    rows = [("path", "kind", "shape", "dtype", "count", "bytes")]
    parameters = trained = total_bytes = 0
    for leaf in leaves(model):
        value = leaf.value
        known = None not in value.shape
        count = int(value.size) if known else 0
        size = count * value.dtype.itemsize
        kind = f"frozen {leaf.kind}" if leaf.frozen else leaf.kind
        figures = (f"{count:,}", f"{size:,}") if known else ("?", "?")
        rows.append((leaf.path, kind, str(value.shape), str(value.dtype), *figures))
        parameters += count if leaf.kind == "param" else 0
        trained += count if leaf.trainable else 0
        total_bytes += size
    rows += [(alias, f"tied to {source}", "", "", "", "") for alias, source in ties(model).items()]
    return rows, f"{parameters:,} parameters ({trained:,} trainable), {total_bytes:,} bytes in all"


def _layer_rows(model: Node, arguments: Any) -> Sequence[Sequence[str]]:
    items, structure = jax.tree.flatten(arguments)
    arrays = {i: x for i, x in enumerate(items) if is_array(x) or type(x) is jax.ShapeDtypeStruct}

    def forward(model: Node, arrays: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(structure, map(arrays.get, range(len(items)), items))
        run(model, lambda bound: bound(*args, **kwargs), jax.random.key(0))

    outline = rebuild(
        model,
        lambda leaf: jax.ShapeDtypeStruct(leaf.value.shape, leaf.value.dtype),
        lambda _, module: with_layout(module, training=False),
    )
    with following_layers() as shapes, counting():
        flops = flops_by_layer(jax.make_jaxpr(forward)(outline, arrays))
    rows, (root, *inside) = [("layer", "class", "output", "FLOPs")], modules(model)
    for path, module in (*inside, root):
        total = sum(count for inner, count in flops.items() if is_under(inner, path))
        if (calls := shapes.get(path, [])) or total:
            output = " or ".join(dict.fromkeys(", ".join(map(str, call)) for call in calls))
            output += f" in {len(calls)} calls" if len(calls) > 1 else ""
            rows.append((path or "(model)", class_name(module), output, f"{total:,}"))
    return rows
