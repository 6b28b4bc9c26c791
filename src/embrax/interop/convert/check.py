"""Holding a converted program to what the torch module does."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from embrax.core.edit.query import buffers
from embrax.core.errors import ConfigError
from embrax.core.forward.apply import apply
from embrax.core.module.base import Module
from embrax.core.node import modules, rebuild, with_layout
from embrax.core.numerics.grad import grad
from embrax.core.numerics.precision import autocast
from embrax.core.paths import is_under
from embrax.interop.convert import reference
from embrax.interop.convert.export import Call, duplicate, filled
from embrax.interop.runtime.modules import Submodule, to_numpy
from embrax.interop.runtime.program import Instruction, Program, Run
from embrax.interop.runtime.sizes import Guards, evaluate
from embrax.interop.runtime.trees import named_leaves

_QUICK: Any = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_LARGE_GRADIENT = 1e4
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


def tolerance_for(module: Any) -> float:
    is_half = any(x.element_size() < 4 for x in module.parameters() if x.is_floating_point())
    return _HALF_TOLERANCE if is_half else _TOLERANCE


def difference(ours: Any, theirs: Any, tolerance: float) -> str | None:
    """How two results differ, if by more than `tolerance` of the largest value."""
    if np.shape(ours) != np.shape(theirs):
        return f"has shape {np.shape(ours)}, and {np.shape(theirs)} in PyTorch"
    if isinstance(theirs, str):
        return None if ours == theirs else f"is {ours!r}, and {theirs!r} in PyTorch"
    is_whole = np.asarray(theirs).dtype.kind in "biu"
    ours, theirs = (np.asarray(x, complex if np.iscomplexobj(x) else float) for x in (ours, theirs))
    # Masks of -inf or of the lowest number would hide every other error.
    usual = np.abs(theirs) < 1e30
    scale = np.abs(theirs).max(initial=0, where=usual)
    close = np.isclose(ours, theirs, tolerance, tolerance * scale + 1e-6, equal_nan=True)
    if is_whole:  # A near tie of argmax or topk may fall either way.
        close = ours == theirs
    if (~close).sum() <= is_whole * (theirs.size // 100):
        return None
    error = np.abs(ours[~close] - theirs[~close]).max()
    return f"differs from PyTorch's by {error:.3g}, where values reach {scale:.3g}"


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any], tolerance: float) -> Any:
    if ours.keys() != theirs.keys():
        return f"the output has {list(ours)}, and {list(theirs)} in PyTorch"
    found = ((name, difference(ours[name], theirs[name], tolerance)) for name in theirs)
    return next((f"{name} {text}" for name, text in found if text), None)


@dataclasses.dataclass
class Trial:
    """One exported mode of a module, which `module` is in. `model` has the converted weights."""

    module: Any
    arguments: Any
    exported: Any
    calls: Mapping[int, Call]
    result: Any
    program: Program
    model: Module

    @functools.cached_property
    def tolerance(self) -> float:
        is_narrowed = any(step.autocast for step in self.program.block.instructions)
        return _HALF_TOLERANCE if is_narrowed else tolerance_for(self.module)

    def expected(self, tensors: Sequence[Any]) -> dict[str, Any]:
        output = reference.call(duplicate(self.module, True), self.arguments, tensors)
        return reference.arrays_of(output)

    def _accepts(self, tensors: Sequence[Any], shapes: Any) -> bool:
        try:
            self.expected(reference.resized(tensors, shapes))
        except Exception:
            return False
        return True

    def with_equal_sizes(self, tensors: Sequence[Any]) -> Guards:
        """The guards, with the sizes tied that the module needs equal but the export left free."""
        guards, shapes = self.program.guards, [x.shape for x in tensors]
        alike = collections.defaultdict(list)
        for size in guards.free:
            alike[size.axis, evaluate(size, shapes)].append(size)
        first: dict[Any, Any] = {}

        def can_grow(sizes: Any) -> bool:
            changes = {size: evaluate(size, shapes) + 1 for size in sizes}
            larger = guards.resized(shapes, changes)
            try:  # The module may pass over a mask of ones, which its graph reads.
                given = reference.resized(tensors, larger)
                reference.replay(self.exported, self.calls, self.module, given)
            except Exception:
                return False
            return self._accepts(tensors, larger)

        for sizes in (x for x in alike.values() if len(x) > 1 and can_grow(x)):
            bound = [x for x in sizes if not (can_grow([x]) and can_grow(set(sizes) - {x}))]
            first |= dict.fromkeys(bound, min(bound, default=None))
        return guards._replace(
            shapes=tuple(tuple(first.get(x, x) for x in y) for y in guards.shapes)
        )

    def with_sizes_of_one(self, tensors: Sequence[Any]) -> Guards:
        """The guards, widened to each size of 1 at which the graph gives the module's output."""
        guards, shapes, allowed = (
            self.with_equal_sizes(tensors),
            [x.shape for x in tensors],
            set[Any](),
        )
        for size in guards.free:
            small = guards.resized(shapes, {size: 1})
            if guards._replace(may_be_one=frozenset([size])).broken(small) is None:
                given = reference.resized(tensors, small)
                try:
                    results, _ = reference.replay(self.exported, self.calls, self.module, given)
                    theirs = self.expected(given)
                except Exception:
                    continue
                ours = reference.arrays_of(filled(self.result, results))
                allowed |= set() if first_difference(ours, theirs, self.tolerance) else {size}
        return guards._replace(may_be_one=frozenset(allowed))

    def other_example(self, tensors: Sequence[Any]) -> list[Any] | None:
        """The example at other sizes: all that the guards allow, or else another batch size."""
        guards, shapes = self.program.guards, [tuple(x.shape) for x in tensors]
        for sizes in (guards.free, [size for size in guards.free if not size.axis]):
            other = shapes
            for size in sizes:
                now = evaluate(size, shapes)
                options = (
                    guards.resized(other, {size: n}) for n in (now + 1, now + 2, 2 * now, now - 1)
                )
                other = next((x for x in options if guards.broken(x) is None), other)
            if other != shapes and self._accepts(tensors, other):
                return reference.resized(tensors, other)
        return None

    def _ours(self, model: Module, inputs: Any, draws: Any, seen: Any = None) -> Any:
        def watch(step: Instruction, result: Any) -> Any:
            if step.name in draws:
                result = jax.tree.unflatten(jax.tree.structure(result), draws[step.name])
            if seen is not None:
                seen.append((step, result))
            return result

        def call(bound: Module) -> Any:
            return Run(self.program, bound, inputs, watch).block(self.program.block)

        with autocast(None), jax.default_matmul_precision("highest"):
            output, model = apply(model, rng=jax.random.key(0), method=call)
        return {
            k: x for k, x in named_leaves({"output": output}).items() if not isinstance(x, str)
        }, model

    def _operands(self, tensors: Sequence[Any]) -> Any:
        modes = {path: x.training for path, x in self.module.named_modules(remove_duplicate=False)}
        model = rebuild(
            self.model,
            on_module=lambda path, x: with_layout(x, training=modes.get(path, modes[""])),
        )
        draws = reference.replay(self.exported, self.calls, self.module, tensors)[1]
        return model, *jax.tree.map(jnp.asarray, (list(map(to_numpy, tensors)), draws))

    def require_same_outputs(self, tensors: Sequence[Any]) -> None:
        """Random results are taken from PyTorch, so that all the rest can be compared."""
        operands, module = self._operands(tensors), duplicate(self.module, True)
        theirs = reference.arrays_of(reference.call(module, self.arguments, tensors))
        theirs = {name: x for name, x in theirs.items() if not isinstance(x, str)}
        # A layer's own buffers are left out, since dropout within it draws other masks here.
        owners = {path for path, x in modules(self.model) if isinstance(x, Submodule)}
        own = [path for path in buffers(self.model) if path.rpartition(".")[0] in owners]
        first = [path for path, _ in module.named_buffers() if path in own]
        theirs |= {f"the buffer {path}": to_numpy(module.get_buffer(path)) for path in first}

        def results(*given: Any) -> Any:
            output, model = self._ours(*given)
            return output | {f"the buffer {k}": x for k, x in buffers(model).items() if k in first}

        ours = run_once(results, *operands)
        if text := first_difference(ours, theirs, self.tolerance):
            raise ConfigError(
                f"The conversion goes wrong in {self._culprit(tensors, operands)}: for inputs of "
                f"shapes {[tuple(x.shape) for x in tensors]}, {text}. Look there for what a graph "
                "cannot hold, such as state in Python, NumPy, or code that tests for tracing."
            )

    def _culprit(self, tensors: Sequence[Any], operands: Any) -> str:
        """The first submodule to finish whose output the program does not compute."""
        module, outputs, seen = duplicate(self.module, True), [], list[Any]()
        for path, part in module.named_modules():

            def note(part: Any, args: Any, kwargs: Any, output: Any, path: str = path) -> None:
                if not torch.compiler.is_dynamo_compiling():
                    given = set(map(id, named_leaves((args, kwargs)).values()))
                    made = (x for x in named_leaves([output]).values() if id(x) not in given)
                    outputs.append(
                        (path, part, [to_numpy(x.clone()) for x in made if torch.is_tensor(x)])
                    )

            part.register_forward_hook(note, with_kwargs=True)
        reference.call(module, self.arguments, tensors)
        model, inputs, draws = operands
        self._ours(model, inputs, draws, seen)
        for path, part, arrays in outputs:
            values = jax.tree.leaves([x for step, x in seen if is_under(step.scope, path)])
            for array in arrays if values else ():
                if all(difference(value, array, self.tolerance) for value in values):
                    return f"{path or 'the model itself'} ({type(part).__name__})"
        return f"the model itself ({type(module).__name__})"

    def require_same_gradients(self, tensors: Sequence[Any]) -> None:
        """A graph has no backward passes or hooks, so where the module has some, they are tried."""
        for of_inputs in (True, False):  # Some modules take no input that has a gradient.
            module = duplicate(self.module, True)
            given = [x.clone().requires_grad_(of_inputs and x.is_floating_point()) for x in tensors]
            with contextlib.suppress(RuntimeError):
                output, own = reference.call_with_gradients(module, self.arguments, given)
                break
        else:
            return  # PyTorch has no gradient either.
        found = named_leaves({"output": output}).items()
        outputs = {name: x for name, x in found if getattr(x, "requires_grad", False)}
        if not own or not outputs:
            return
        weights = {k: x for k, x in module.named_parameters() if x.requires_grad}
        weights |= {f"input {i}": x for i, x in enumerate(given) if x.requires_grad}
        cotangents = {name: torch.randn_like(x) for name, x in outputs.items()}
        model, inputs, draws = self._operands(tensors)

        def total(model: Module, inputs: Any) -> Any:
            ours = self._ours(model, inputs, draws)[0]
            return sum((ours[name] * to_numpy(x)).real.sum() for name, x in cotangents.items())

        def gradients(model: Module, inputs: Any) -> Any:
            of_inputs = jax.grad(total, 1, allow_int=True)(model, inputs)
            named = {f"input {i}": x for i, x in enumerate(of_inputs) if f"input {i}" in weights}
            return named | (dict(grad(total)(model, inputs)) if len(weights) > len(named) else {})

        ours = run_once(gradients, model, inputs)
        for gain in (1, _LARGE_GRADIENT):  # A backward pass may clip.
            scaled = [gain * x for x in cotangents.values()]
            for weight in weights.values():
                weight.grad = torch.zeros_like(weight)
            torch.autograd.backward(list(outputs.values()), scaled, retain_graph=True)
            theirs = [weight.grad for weight in weights.values()]
            largest = max(float(x.abs().max()) for x in theirs if x.numel()) / gain
            for name, expected in zip(weights, theirs, strict=True):
                # The rounding errors of a small gradient are those of the large ones.
                mine = np.append(ours[name], 1e-2 * largest)
                expected = np.append(to_numpy(expected / gain), 1e-2 * largest)
                if text := difference(mine, expected, self.tolerance):
                    raise ConfigError(
                        f"A graph cannot hold {' or '.join(own)}, and without that the "
                        f"gradient of {name} {text}. Write it with detach, as in "
                        "x + (f(x) - x).detach(), or as a custom operator with an ex.torch_rule. "
                        "Give torch's checkpoint use_reentrant=False."
                    )


def run_once(function: Callable[..., Any], *operands: Any) -> Any:
    """Compiled in haste, since the time that it runs for counts less."""
    return jax.jit(function).lower(*operands).compile(_QUICK)(*operands)
