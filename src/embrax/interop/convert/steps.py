"""The steps of `from_torch` that need PyTorch."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from embrax.core.errors import ConfigError, EmbraxError
from embrax.core.forward.apply import apply
from embrax.core.module.base import Module
from embrax.core.paths import is_under
from embrax.interop.convert import reference
from embrax.interop.convert.check import Trial, first_difference, tolerance_for
from embrax.interop.convert.export import (
    DataDependent,
    duplicate,
    export,
    filled,
    symbolic_len,
    users_of_len,
    with_slots,
)
from embrax.interop.convert.graph import translate
from embrax.interop.convert.hidden import require_no_hidden_state
from embrax.interop.convert.layers import Tree
from embrax.interop.convert.schema import numpy_dtype
from embrax.interop.runtime.modules import Forward, Interface, Variant, kind_of
from embrax.interop.runtime.program import Program, describe
from embrax.interop.runtime.trees import as_nest, from_nest, named_leaves


def convert(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Module:
    _require_convertible(module)
    with reference.undisturbed():
        module = duplicate(module, shares_weights=False).cpu()
        for part in module.modules():
            if getattr(getattr(part, "config", None), "use_cache", False):
                part.config.use_cache = False  # transformers would return an object with state.
            if getattr(part, "gradient_checkpointing", False) is True:
                part.gradient_checkpointing = False
        args, kwargs = from_nest(as_nest((args, kwargs), as_tensor, True), lambda x: x)
        return _Conversion(module, args, kwargs).model()


def as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        name = jax.dtypes.canonicalize_dtype(value.dtype).name.replace("int32", "int64")
        wide = np.array(value, np.float32 if name == "bfloat16" else name)
        return torch.from_numpy(wide).to(getattr(torch, name))
    return value.detach().cpu().clone() if torch.is_tensor(value) else value


def _require_convertible(module: Any) -> None:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ConfigError(
            "ex.from_torch takes a torch.nn.Module that is not scripted, and then example inputs, "
            f"but got {type(module).__name__} first."
        )
    for path, tensor in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ConfigError(f"{path} has no values yet. Call the module once, or load it, first.")
    hooked = [k for k, x in module.named_parameters() if getattr(x, "_backward_hooks", None)]
    hooks = "_backward_hooks", "_backward_pre_hooks"
    hooked += [k for k, x in module.named_modules() if any(vars(x)[name] for name in hooks)]
    if hooked:
        raise ConfigError(
            f"{hooked[0] or 'The module'} has a backward hook, which a graph cannot hold. Remove "
            "it, and change the gradients in the optimiser instead."
        )


def _interface(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Interface:
    formal = inspect.signature(module.forward).parameters.values()
    names = tuple(x.name for x in formal if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))
    defaults = {
        x.name: x.default for x in formal if isinstance(x.default, bool | int | float | str)
    }
    given = Interface(names, (), (), ()).flattened(args, kwargs)
    if hasattr(getattr(module, "config", None), "use_cache"):
        defaults["use_cache"] = False
    tensors = {name: x for name, x in given.items() if torch.is_tensor(x)}
    arrays = tuple((name, x.ndim, kind_of(numpy_dtype(x.dtype))) for name, x in tensors.items())
    settings = tuple((name, x) for name, x in given.items() if name not in tensors)
    return Interface(names, arrays, settings, tuple(defaults.items()))


class _Conversion:
    def __init__(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.module, self.interface = module, _interface(module, args, kwargs)
        self.arguments, self.tensors, strange = with_slots((args, kwargs), keeps_classes=True)
        if strange or not self.tensors:
            raise ConfigError(
                "The example must be the module's arguments: one tensor or more, and numbers, "
                "strings or None, in any tuples, lists and dicts, but got "
                f"{type(strange[0]).__name__ if strange else 'no tensor'}."
            )
        self.free_axes = [None, 1, 0]
        """Some code takes a symbol for each size, some for the batch's only, and some for none."""
        self.tree = Tree(module)
        self.bare = self.tree.model(None if "" in self.tree.layers else Forward(self.interface))

    def model(self) -> Module:
        self._require_plain_output()
        if "" in self.tree.layers:
            return self._checked_layer()
        own, everything = self.tree.modes, tuple(self.tree.modes)
        modules = {(): duplicate(self.module, True), everything: duplicate(self.module, True)}
        for training, module in modules.items():
            module.train(bool(training))
        inside = tuple(f"{path}." for path in self.tree.layers)
        outer = [x for x in own if x not in self.tree.layers and not x.startswith(inside)]
        current = everything if own[""] else ()
        if any(own[path] != own[""] for path in outer):
            modules[current := tuple(path for path in outer if own[path])] = self.module
        programs: dict[Any, Program | str] = {}
        for training in sorted(modules, key=lambda x: x != current):
            try:
                checked = [x for x in programs.values() if isinstance(x, Program)]
                programs[training] = self._program(modules[training], training, checked)
            except Exception as error:  # The example may not suit the other mode.
                if training == current:
                    raise
                is_ours = isinstance(error, EmbraxError)
                programs[training] = str(error) if is_ours else f"PyTorch raises {error!r} in it."
        variants = tuple(Variant(*item) for item in programs.items())
        copies = tuple((k, x) for k, x in self.tree.shared.items() if not self.tree.is_weight(k))
        steps = (x.block.instructions for x in programs.values() if isinstance(x, Program))
        scopes = {step.scope for step in itertools.chain(*steps)}
        inlined = tuple(path for path in outer if any(is_under(x, path) for x in scopes))
        aliases = tuple(self.tree.aliases.items())
        return self.tree.model(Forward(self.interface, variants, copies, aliases, inlined))

    def _run(self, module: Any, tensors: Sequence[Any]) -> Any:
        return reference.call(duplicate(module, True), self.arguments, tensors)

    def _require_plain_output(self) -> None:
        try:
            output = self._run(self.module, self._example(self.module))
        except Exception as error:
            raise ConfigError(
                f"The module fails on the example in PyTorch: {type(error).__name__}: {error}"
            ) from error
        if strange := with_slots(output)[2]:
            raise ConfigError(
                f"The module returns a {type(strange[0]).__name__}, but only tensors and plain "
                "values can come back. For a model of transformers, leave out use_cache=True."
            )

    def _checked_layer(self) -> Module:
        """A module that is one of embrax's layers becomes just that layer."""
        theirs = reference.arrays_of(self._run(duplicate(self.module, True).eval(), self.tensors))
        arrays = [jax.numpy.asarray(reference.arrays_of(x)["output"]) for x in self.tensors]
        args, kwargs = filled(self.arguments, arrays)
        with jax.default_matmul_precision("highest"):
            output = apply(self.bare.eval(), *args, rng=jax.random.key(0), **kwargs)[0]
        tolerance = tolerance_for(self.module)
        if text := first_difference(named_leaves({"output": output}), theirs, tolerance):
            raise ConfigError(
                f"The conversion of this {type(self.module).__name__} goes wrong: {text}."
            )
        return self.bare

    def _example(self, module: Any) -> list[Any]:
        try:
            self._run(module, self.tensors)
        except ValueError:  # BatchNorm does not train on one value.
            return self._widened(module)
        return self.tensors

    def _widened(self, module: Any) -> list[Any]:
        """The example with batches and lengths of 1 enlarged, since PyTorch would fix those."""
        tensors = self.tensors
        for axis in (0, 1):
            shapes: Any = [[*x.shape] for x in tensors]
            for shape in (x for x in shapes if x[axis : axis + 1] == [1]):
                shape[axis] = 2 + axis  # Code often takes one off a length.
            try:
                if shapes != [[*x.shape] for x in tensors]:
                    self._run(module, wider := reference.resized(tensors, shapes))
                    tensors = wider
            except Exception:  # That 1 is part of the model, such as a count of channels.
                continue
        return tensors

    def _trial(self, module: Any, tensors: Sequence[Any]) -> Trial:
        given = self.tree.callable, self.arguments, tensors
        while True:
            try:
                exported = export(duplicate(module, True), *given, self.free_axes[0])
                break
            except ConfigError as error:
                if isinstance(error, DataDependent) or len(self.free_axes) == 1:
                    raise
                self.free_axes.pop(0)
        program = translate(*exported, self.tree, [x.shape for x in tensors])
        trial = Trial(module, self.arguments, *exported, program, self.bare)
        trial.program = dataclasses.replace(program, guards=trial.with_sizes_of_one(tensors))
        return trial

    def _program(self, module: Any, training: Any, checked: Sequence[Program]) -> Program:
        example, wide = self._example(module), self._widened(module)
        require_no_hidden_state(module, self.arguments, example)
        with symbolic_len(users_of_len(lambda: self._run(module, example))):
            trial = self._trial(module, wide)
            if trial.program.guards.broken([x.shape for x in example]) is not None:
                trial = self._trial(module, wide := example)
        parts = module.named_modules(remove_duplicate=False)
        modes = {k: x.training for k, x in parts if any(is_under(k, y) for y in self.tree.layers)}
        forced = (
            () if module is self.module else [x for x in modes.items() if x[1] != bool(training)]
        )
        program = dataclasses.replace(trial.program, modes=tuple(forced))
        for other in (x for x in checked if describe(x) == describe(program)):
            return other
        trial.require_same_outputs(example)
        if not checked and (other_example := trial.other_example(wide)):
            trial.require_same_outputs(other_example)
        trial.require_same_gradients(wide)
        return program
