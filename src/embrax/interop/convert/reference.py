"""What PyTorch computes for a call, from the module itself and from its exported graph."""

import contextlib
import functools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from embrax.interop.convert.export import Call, duplicate, filled, with_slots
from embrax.interop.runtime.modules import to_numpy
from embrax.interop.runtime.trees import named_leaves


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Leaves every global generator as it was. Attention takes the path that training takes."""
    states, was_fast = (
        (random.getstate(), np.random.get_state()),
        torch.backends.mha.get_fastpath_enabled(),
    )
    was_checking = vars(Distribution)["_validate_args"]
    torch.backends.mha.set_fastpath_enabled(False)
    Distribution.set_default_validate_args(False)  # Those checks branch on values.
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
        Distribution.set_default_validate_args(was_checking)
        random.setstate(states[0])
        np.random.set_state(states[1])


def call(module: Any, arguments: Any, tensors: Sequence[Any], has_gradient: bool = False) -> Any:
    """The module's output, from a fixed seed. This may change the module's buffers."""
    torch.default_generator.manual_seed(0)
    with torch.set_grad_enabled(has_gradient), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args, kwargs = filled(arguments, [x.clone() for x in tensors])
        return module(*args, **kwargs)


@contextlib.contextmanager
def watch(module: Any, note: Callable[[str, Any], None]) -> Iterator[None]:
    """Calls `note(place, values)` wherever a submodule's own code has just made those values."""
    running = ["the caller"]

    def enter(place: str, part: Any, inputs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            note(running[-1], inputs)
            running.append(place)

    def leave(part: Any, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            note(running.pop(), output)

    with contextlib.ExitStack() as stack:
        for path, part in module.named_modules():
            first = functools.partial(
                enter, f"{path or 'the model itself'} ({type(part).__name__})"
            )
            stack.enter_context(part.register_forward_pre_hook(first, prepend=True))
            stack.enter_context(part.register_forward_hook(leave))
        yield


class _Hooks(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            self.count += 1
        return func(*args, **(kwargs or {}))


def call_with_gradients(
    module: Any, arguments: Any, tensors: Sequence[Any]
) -> tuple[Any, list[str]]:
    """The output, and the custom backward passes and gradient hooks that it depends on."""
    found: dict[str, None] = {}
    seen, hooks = set(), _Hooks()

    def search(place: str, values: Any) -> None:
        if hooks.count:
            found[f"the gradient hook in {place}"], hooks.count = None, 0
        pending = [getattr(x, "grad_fn", None) for x in named_leaves([values]).values()]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [inner for inner, _ in node.next_functions]
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    name = type(node).__name__.removesuffix("Backward")
                    found[f"the backward pass of {name} in {place}"] = None

    with watch(module, search), hooks:
        return call(module, arguments, tensors, has_gradient=True), list(found)


def arrays_of(output: Any) -> dict[str, Any]:
    found = named_leaves({"output": output}).items()
    return {name: to_numpy(x) if torch.is_tensor(x) else x for name, x in found}


def resized(tensors: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """The tensors, cut or repeated to these shapes."""
    result = []
    for tensor, shape in zip(tensors, shapes, strict=True):
        for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
            tensor = tensor if old == new else tensor.index_select(axis, torch.arange(new) % old)
        result.append(tensor)
    return result


class Replay(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs an exported graph in PyTorch, and keeps the result of each node that draws numbers."""

    def __init__(self, graph: Any, calls: Mapping[int, Call], module: Any, draws: Any) -> None:
        super().__init__(graph)
        self.calls, self.layers, self.draws = calls, module, draws

    def run_node(self, node: Any) -> Any:
        before = torch.get_rng_state()
        result = super().run_node(node)
        is_region = str(node.target).startswith("wrap_with")
        if not is_region and not torch.equal(before, torch.get_rng_state()):
            items = result if isinstance(result, list | tuple) else [result]
            self.draws[node.name] = [to_numpy(x).copy() for x in items]
        return result

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        inner = super().get_attr(target, args, kwargs)
        if not isinstance(inner, torch.fx.GraphModule):
            return inner
        return lambda *given: Replay(inner, self.calls, self.layers, self.draws).run(*given)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = str(target)
        if name == "embrax.layer.default":
            path, _, arguments = self.calls[args[1]]
            given, named = filled(arguments, [x.clone() for x in args[0]])
            return with_slots(self.layers.get_submodule(path).forward(*given, **named))[1]
        if name == "cond":
            return args[1 if args[0] else 2](*args[3])
        if name == "wrap_with_set_grad_enabled":
            return args[1](*args[2:])
        if name == "wrap_with_autocast":
            with torch.autocast(*args[:4]):
                return args[4](*args[5:])
        is_check = name.startswith(("aten._assert", "aten.sym_constrain", "embrax.output"))
        return None if is_check else target(*args, **kwargs)


def replay(
    exported: Any, calls: Mapping[int, Call], module: Any, tensors: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The graph's results from the seed of `call`, and its random results by node."""
    held, given = {**exported.state_dict, **exported.constants}, iter(tensors)
    inputs = []
    for spec in exported.graph_signature.input_specs:
        tensor = next(given) if spec.target is None else held[spec.target]
        inputs.append(tensor if spec.kind.name == "PARAMETER" else tensor.clone())
    draws: dict[str, Any] = {}
    interpreter = Replay(exported.graph_module, calls, duplicate(module, True), draws)
    torch.default_generator.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return interpreter.run(*inputs), draws
