"""Tracing a copy of a torch module, with each call of a layer that embrax has as one node."""

import contextlib
import copy
import functools
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import StringIO
from typing import Any, NamedTuple

import torch

from embrax.core.errors import ConfigError
from embrax.core.paths import is_under
from embrax.interop.runtime.program import Slot
from embrax.interop.runtime.trees import as_nest, from_nest

_PLAIN = type(None), bool, int, float, str
_MOST_TERMS = 40
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


class Call(NamedTuple):
    """A call of a layer. In `arguments`, a `Slot` holds the number of one of the node's tensors.

    For the end of any other submodule's call, `arguments` is its output.
    """

    path: str
    layer: Any
    arguments: Any


class Refusal(ConfigError):
    """An error from within the export that explains itself, and that other sizes do not mend."""


class DataDependent(Refusal):
    """The Python code of a forward pass looks at a tensor's values."""


def duplicate(module: Any, shares_weights: bool) -> Any:
    """A copy on which a forward pass may change buffers and attributes."""
    memo = {id(x): x for x in module.parameters()} if shares_weights else {}
    held = (x for part in module.modules() for x in vars(part).values() if torch.is_tensor(x))
    for tensor in (x for x in held if not x.is_leaf):
        memo[id(tensor)] = tensor.detach().clone()
        memo[id(tensor)].had_gradient = True
    return copy.deepcopy(module, memo)


def with_slots(value: Any, keeps_classes: bool = False) -> tuple[Any, list[Any], list[Any]]:
    """A nest with numbered slots, the tensors for them, and whatever is not a plain value."""
    tensors, strange = [], []

    def note(item: Any) -> Any:
        if torch.is_tensor(item):
            tensors.append(item)
            return Slot(str(len(tensors) - 1))
        if not isinstance(item, _PLAIN):
            strange.append(item)
        return item

    return as_nest(value, note, keeps_classes), tensors, strange


def filled(nest: Any, tensors: Sequence[Any]) -> Any:
    return from_nest(nest, lambda x: tensors[int(x.name)] if isinstance(x, Slot) else x)


def _shaped_result(layer: Any, args: Any, kwargs: Any) -> Any:
    """Results of the right shapes. Running these layers would fix a length, or look at values."""
    if isinstance(layer, torch.nn.RNNBase):
        x, ways = (*args, kwargs.get("input"))[0], 1 + layer.bidirectional
        batch = (x.shape[0 if layer.batch_first else 1],) if x.ndim == 3 else ()
        width = layer.proj_size or layer.hidden_size
        h, c = (x.new_empty(layer.num_layers * ways, *batch, n) for n in (width, layer.hidden_size))
        return x.new_empty(*x.shape[:-1], ways * width), (h, c) if layer.mode == "LSTM" else h
    if isinstance(layer, torch.nn.TransformerEncoder | torch.nn.TransformerDecoder):
        return (*args, kwargs.get("src", kwargs.get("tgt")))[0]
    if getattr(layer, "momentum", 0) is None:  # A BatchNorm that reads its count of batches.
        return args[0]
    if isinstance(layer, torch.nn.Transformer):
        return args[1] if len(args) > 1 else kwargs["tgt"]
    return type(layer).forward(layer, *args, **kwargs)


_calls: dict[int, Call] = {}
_results: dict[int, Any] = {}
_numbers = itertools.count()
_library = torch.library.Library("embrax", "DEF")
_library.define("layer(Tensor[] inputs, int call) -> Tensor[]")

_library.define("output(Tensor[] outputs, int call) -> ()")
torch.library.register_fake("embrax::output", lambda outputs, call: None, lib=_library)


@torch.library.register_fake("embrax::layer", lib=_library)  # type: ignore[untyped-decorator]
def _layer_shapes(inputs: Any, call: int) -> Any:
    _results[call], tensors, _ = with_slots(
        _shaped_result(_calls[call].layer, *filled(_calls[call].arguments, inputs))
    )
    return list(map(torch.empty_like, tensors))


def as_one_node(path: str, layer: Any, calls: dict[int, Call]) -> Callable[..., Any]:
    is_in_place = getattr(layer, "inplace", False)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # As in the branches of torch.cond.
            return type(layer).forward(layer, *args, **kwargs)
        if any(isinstance(x, torch.nn.utils.rnn.PackedSequence) for x in args):
            raise DataDependent(
                f"{path} gets a PackedSequence, whose shape depends on the lengths. Give it the "
                "padded batch, and mask its output."
            )
        arguments, tensors, strange = with_slots((args, kwargs))
        if strange or not tensors:
            return type(layer).forward(layer, *args, **kwargs)
        number = next(_numbers)
        _calls[number] = calls[number] = Call(path, layer, arguments)
        results = torch.ops.embrax.layer(tensors, number)
        return tensors[0].copy_(results[0]) if is_in_place else filled(_results[number], results)

    if is_in_place:
        layer.inplace = False
    return forward


def _marking_output(path: str, calls: dict[int, Call]) -> Callable[..., None]:
    """A hook that leaves a submodule's output in the graph, where `ex.capture` finds it."""

    def hook(module: Any, args: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            plain = from_nest(
                as_nest(output, lambda x: x), lambda x: x if torch.is_tensor(x) else None
            )
            nest, tensors, _ = with_slots(plain)
            if tensors:
                calls[number := next(_numbers)] = Call(path, module, nest)
                torch.ops.embrax.output(tensors, number)

    return hook


class _Intricate(Exception):
    """A size's formula is so long that PyTorch would take minutes to reason about the next ones."""


@functools.lru_cache(1024)
def _terms(expression: Any) -> int:
    return 1 + sum(map(_terms, expression.args))


class _Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    draw: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `if torch.rand([]) < layerdrop` looks at a value, but with a rate of 0 it is never true.
        is_comparison = func in (torch.Tensor.lt, torch.Tensor.__lt__) and args[0] is self.draw
        if is_comparison and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        # The export loses track of `.data`, which is `detach` under another name.
        if getattr(func, "__self__", None) is torch.Tensor.data:
            return args[0].detach() if len(args) == 1 else args[0].detach().copy_(args[1])
        result = func(*args, **(kwargs or {}))
        self.draw = result if func is torch.rand and not result.ndim else self.draw
        sizes = result.shape if torch.is_tensor(result) else ()
        if sum(_terms(x.node.expr) for x in sizes if isinstance(x, torch.SymInt)) > _MOST_TERMS:
            raise _Intricate
        return result


class _LenUsers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Finds the globals of the code outside torch that calls `len` on a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.spaces: dict[int, dict[str, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__len__:
            spaces = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
            outside = (x for x in spaces if not _is_ours_or_torchs(x))
            self.spaces.update((id(x), x) for x in itertools.islice(outside, 1))
        return func(*args, **(kwargs or {}))


def _is_ours_or_torchs(space: Mapping[str, Any]) -> bool:
    return space.get("__name__", "").partition(".")[0] in ("torch", "embrax")


def users_of_len(run: Callable[[], Any]) -> Iterable[dict[str, Any]]:
    with _LenUsers() as users:
        run()
    return list(users.spaces.values())


@contextlib.contextmanager
def symbolic_len(spaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Python's `len` gives a plain number, so `len(x)` in code with these globals fixes a size."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)

    changed = [x for x in spaces if x.setdefault("len", length) is length]
    try:
        yield
    finally:
        for space in changed:
            del space["len"]


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, inner: Any, arguments: Any) -> None:
        super().__init__()
        self.inner, self.arguments = inner, arguments
        self.found: Callable[[Any], None]

    def forward(self, tensors: Any) -> Any:
        args, kwargs = filled(self.arguments, tensors)
        saved = self.inner.state_dict().keys()
        before = [x for x in self.inner.named_buffers(remove_duplicate=False) if x[0] in saved]
        with _Watch():
            output = self.inner(*args, **kwargs)
        # The export sees a buffer that is changed in place, but not one that is assigned.
        assigned = []
        for path, old in before:
            if (new := self.inner.get_buffer(path)) is not old:
                owner, _, name = path.rpartition(".")
                setattr(self.inner.get_submodule(owner), name, old)
                assigned.append((old, new.detach().clone()))
        for old, new in assigned:
            old.copy_(new.view(old.shape))
        results: list[Any] = []

        def note(item: Any) -> Any:
            if isinstance(item, (torch.Tensor, *_SYMBOLS)):
                results.append(item)
                return Slot(str(len(results) - 1))
            return item

        self.found(as_nest(output, note))
        return results


def export(
    module: Any,
    layers: Sequence[str],
    arguments: Any,
    tensors: Sequence[Any],
    free_axes: int | None,
    calls: dict[int, Call] | None = None,
) -> tuple[Any, Mapping[int, Call], Any]:
    """The exported program, its calls of layers by number, and the nest of its output.

    The first `free_axes` of each tensor may vary, where the module allows. This changes `module`.
    `calls` is for a caller that has used `as_one_node` itself.
    """
    calls = {} if calls is None else calls
    found: list[Any] = []
    for path in layers:
        if "forward" not in vars(layer := module.get_submodule(path)):
            layer.forward = as_one_node(path, layer, calls)
    for path, part in module.named_modules():
        if path and not any(is_under(path, layer) for layer in layers):
            part.register_forward_hook(_marking_output(path, calls))
    flat = _Flat(module, arguments)
    flat.found = found.append
    axes = ([i for i, size in enumerate(x.shape[:free_axes]) if size > 1] for x in tensors)
    free = [dict.fromkeys(x, torch.export.Dim.AUTO) for x in axes]
    try:
        # Before it raises, PyTorch prints the graph so far.
        with warnings.catch_warnings(), torch.enable_grad(), contextlib.redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            given = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
            program = torch.export.export(flat, (given,), dynamic_shapes=(free,), strict=False)
    except Refusal:
        raise
    except Exception as error:
        raise _explained(error, module) from error
    finally:
        for number in calls:
            _calls.pop(number, None)
            _results.pop(number, None)
    return program, calls, found[-1]


def _explained(error: Exception, module: Any) -> ConfigError:
    paths = {id(part): path for path, part in module.named_modules()}
    place, line = type(module).__name__, ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if not _is_ours_or_torchs(frame.f_globals):
            owner = frame.f_locals.get("self")
            if id(owner) in paths:
                place = f"{paths[id(owner)] or 'the model'} ({type(owner).__name__})"
            code = traceback.FrameSummary(frame.f_code.co_filename, number, "")
            line = f" at {code.filename}:{number}" + (f", `{code.line}`" if code.line else "")
    if "DataDependent" in type(error).__name__:
        return DataDependent(
            f"In {place}, control flow or a shape depends on the values of a tensor{line}. One "
            "graph cannot follow that. Write it with torch.where or torch.cond, or turn it off."
        )
    first = str(error).strip().partition("\n")[0][:300]
    return ConfigError(
        f"torch.export cannot trace {place}{line}: {type(error).__name__}: {first} "
        "Write that part with torch's operators on tensors, and not with NumPy or Python values."
    )
