"""Finding where a NaN or an infinity comes from, by running a program one operation at a time.

Each value that is not finite carries its origin, which a result inherits from its operands. So
only what reaches the loss or a gradient is blamed, and not a mask of `-inf` that a softmax absorbs.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import is_array
from embrax.core.forward.naming import following_layers, layer_of
from embrax.core.node import Node, class_name, modules
from embrax.core.tracing import Equation, as_program, equations_in, inner_programs, scan_operands

_CALLS = "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call"


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where a NaN or an infinity began.

    Attributes:
        path: The layer's. It is `""` for the model's own code, and `None` for the loss function's.
        layer: The same in words, such as `blocks.3.fc (Linear)`.
        is_backward: Whether the loss is finite, and only its gradient is not.
        source: The weight or the field of the batch that held the value from the start, if any.
            Then `path` is the first layer to meet it.
    """

    path: str | None
    layer: str
    is_backward: bool
    source: str | None

    def __str__(self) -> str:
        if self.source:
            return f"{self.source} is not finite, and is first met by {self.layer}."
        way = "backward" if self.is_backward else "forward"
        return f"The first value that is not finite is made by {self.layer}, in the {way} pass."


class _Origin(NamedTuple):
    time: int
    path: str | None = None
    source: str | None = None
    is_data: bool = False

    def met_by(self, path: str | None) -> "_Origin":
        """Data counts as met by a layer, and not by the model's own reshaping on the way there."""
        is_unmet = self.source and (self.path is None or (self.is_data and not self.path))
        return self._replace(path=path) if is_unmet and path is not None else self


class _Value(NamedTuple):
    array: Any
    origin: _Origin | None = None
    may_be_mask: bool = False
    """Whether all that is not finite in it is `-inf`."""


def _checked(array: Any, origin: _Origin | None) -> _Value:
    """`array`, with `origin` if it is not finite."""
    if origin is None or not jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact):
        return _Value(array)
    # NumPy need not compile for each shape, but would have to fetch an accelerator's array.
    is_far = isinstance(array, jax.Array) and not (
        array.is_fully_addressable and jax.default_backend() == "cpu"
    )
    xp: Any = jnp if is_far else np
    values = xp.asarray(array)
    if (finite := xp.isfinite(values)).all():
        return _Value(array)
    return _Value(array, origin, bool((finite | (values == -np.inf)).all()))


def _likeliest(values: Iterable[_Value]) -> _Origin | None:
    """The earliest origin. What may be a mask is suspected only when nothing else is."""
    suspects = [(x.may_be_mask, x.origin.time, x.origin) for x in values if x.origin]
    return min(suspects, key=lambda x: x[:2])[2] if suspects else None


def _has_only_masks(values: Iterable[_Value]) -> bool:
    return all(x.may_be_mask for x in values if x.origin)


def _has_layers(traced: Any) -> bool:
    return any(layer_of(eqn.source_info.name_stack) is not None for eqn in equations_in(traced))


class _Interpreter:
    def __init__(self) -> None:
        self.clock = itertools.count()

    def run(self, traced: Any, inputs: Sequence[_Value], outer: str | None) -> list[_Value]:
        program = as_program(traced, inlines=_has_layers)
        values = dict(enumerate(inputs)) | {i: _Value(x) for i, x in program.constants.items()}
        last_use = {i: x for x in program.equations for i in (*x.outputs, *x.inputs)}
        for equation in program.equations:
            operands = [values[index] for index in equation.inputs]
            results = self._results(equation, operands, layer_of(equation.name_stack, outer))
            values.update(zip(equation.outputs, results, strict=True))
            for index in {*equation.inputs, *equation.outputs}.difference(program.outputs):
                if last_use[index] is equation:
                    del values[index]
        return [values[index] for index in program.outputs]

    def _results(self, equation: Equation, operands: list[_Value], path: str | None) -> Any:
        name, params = equation.name, equation.params
        if any(map(_has_layers, inside := list(inner_programs(equation)))):
            if name in _CALLS:
                return self.run(params.get("call_jaxpr", inside[0]), operands, path)
            if name == "cond":
                return self.run(params["branches"][int(operands[0].array)], operands[1:], path)
            if name == "while":
                return self._while(params, operands, path)
            if name == "scan" and params["length"]:
                return self._scan(equation, operands, path)
        inherited, own = _likeliest(operands), _Origin(next(self.clock), path)
        origin = inherited.met_by(path) if inherited else own
        results = [_checked(x, origin) for x in equation.run(*(x.array for x in operands))]
        if inherited and _has_only_masks(operands) and not _has_only_masks(results):
            # An attention kernel may overflow by itself. Then it does so without the mask too.
            unmasked = (
                jnp.nan_to_num(x.array, neginf=1) if x.origin else x.array for x in operands
            )
            if any(_checked(x, own).origin for x in equation.run(*unmasked)):
                return [x._replace(origin=x.origin and own) for x in results]
        return results

    def _while(self, params: Mapping[str, Any], operands: list[_Value], path: str | None) -> Any:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        state = operands[second:]
        while self.run(params["cond_jaxpr"], operands[:first] + state, path)[0].array.any():
            state = self.run(params["body_jaxpr"], operands[first:second] + state, path)
        return state

    def _scan(self, equation: Equation, operands: list[_Value], path: str | None) -> Any:
        params = equation.params
        start, carried, _ = map(len, scan_operands(equation, [x.array for x in operands]))
        carry, xs, ys = operands[start : start + carried], operands[start + carried :], {}
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            slices = [_checked(x.array[turn], x.origin) for x in xs]
            results = self.run(params["jaxpr"], operands[:start] + carry + slices, path)
            carry, ys[turn] = results[:carried], results[carried:]
        columns = zip(*(ys[turn] for turn in sorted(ys)), strict=True)
        return carry + [_checked(jnp.stack([y.array for y in x]), _likeliest(x)) for x in columns]


def first_nonfinite(
    fn: Callable[[Any, Any], Any], model: Node, arrays: Mapping[str, Any], data: Mapping[str, Any]
) -> NonFinite | None:
    """Runs `fn(arrays, data)`, which gives a loss, its gradients, and the new buffers.

    `arrays` are those of `model`, and `data` the rest. Both are dicts of a name to a pytree.
    """
    pairs, structure = jax.tree.flatten_with_path((arrays, data))
    inputs = {}
    for index, ((side, name, *keys), x) in enumerate(pairs):
        if isinstance(x, jax.Array) or (is_array(x) and x.dtype.kind not in "OSUMm"):
            source = name.key + jax.tree_util.keystr(tuple(keys))
            origin = _Origin(index - len(pairs), None, source, is_data=side.idx == 1)
            inputs[index] = _checked(jnp.asarray(x), origin)

    def of_arrays(given: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(structure, [given.get(i, x[1]) for i, x in enumerate(pairs)]))

    with following_layers():
        trace = jax.make_jaxpr(of_arrays, return_shape=True)
        traced, shapes = trace({index: x.array for index, x in inputs.items()})
    results = _Interpreter().run(traced, list(inputs.values()), None)
    loss, grads, buffers = (
        [x.origin for x in jax.tree.leaves(part, lambda x: isinstance(x, _Value)) if x.origin]
        for part in jax.tree.unflatten(jax.tree.structure(shapes), results)
    )
    # A buffer may fairly start at infinity, as a running minimum does.
    if not (origins := loss or grads or [x for x in buffers if not x.source]):
        return None
    _, path, source, _ = min(origins, key=lambda x: x.time)
    return NonFinite(path, _in_words(model, path), bool(grads and not loss), source)


def _in_words(model: Node, path: str | None) -> str:
    if not path:
        return "the loss function" if path is None else f"the code of {class_name(model)} itself"
    module = dict(modules(model)).get(path)
    return path if module is None else f"{path} ({class_name(module)})"
