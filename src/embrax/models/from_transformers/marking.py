"""Marking each block's call in a trace, and not tracing a block that must repeat an earlier one.

Two blocks do the same if they have the same parts, get arguments of the same shapes, and agree in
every attribute that the first one read. So tracing takes a time that hardly grows with the depth.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from embrax.core.paths import is_under
from embrax.interop.convert.export import Call, Refusal, as_one_node, filled, with_slots
from embrax.interop.runtime.table import torch_rule
from embrax.interop.runtime.trees import named_leaves
from embrax.models.from_transformers.operators import define

_boundary = define(
    "boundary(Tensor[] tensors, int call, bool is_start) -> Tensor[]",
    lambda tensors, *_: [x.new_empty(x.shape) for x in tensors],
)
torch_rule("embrax.boundary")(lambda tensors, call, is_start: tensors)
_TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training", "_buffers"}


class NoBlocks(Refusal):
    """The items of the list at `path` reach outside their calls, so they stay in the one graph."""

    def __init__(self, path: str) -> None:
        super().__init__(f"The blocks of {path} cannot be converted apart.")
        self.path = path


class Traced(NamedTuple):
    """A block's call. In its nests, a slot numbers one of the tensors at its start or its end.

    `passed_on` has, for each tensor that it gives back unchanged, its number among the arguments.
    """

    path: str
    arguments: Any
    output: Any
    passed_on: dict[int, int]


def lists_of_blocks(module: Any, layers: Collection[str]) -> list[str]:
    """The paths of the outermost lists whose items are all blocks."""

    def is_block(part: Any) -> bool:
        is_named = type(part).__name__.endswith(("Layer", "Block"))
        return is_named or isinstance(part, GradientCheckpointingLayer)

    found: list[str] = []
    for path, part in module.named_modules():
        is_list = type(part) is torch.nn.ModuleList and len(part) and all(map(is_block, part))
        if is_list and not any(is_under(path, x) for x in (*found, *layers)):
            found += [path] * all(f"{path}.{i}" not in layers for i in range(len(part)))
    return found


def _parts(block: Any) -> list[Any]:
    named = block.named_modules(remove_duplicate=False)
    weights = block.state_dict(keep_vars=True).items()
    return [
        [(path, type(x).__qualname__) for path, x in named],
        [(path, x.shape, x.dtype) for path, x in weights],
    ]


def _attributes(block: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    for path, part in block.named_modules():
        own = {name: x for name, x in vars(part).items() if name not in _TORCHS_OWN}
        unsaved = vars(part)["_non_persistent_buffers_set"]
        own["_buffers"] = [x for name, x in own["_buffers"].items() if name in unsaved]
        yield from (((path, name), x) for name, x in own.items())


def _are_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if torch.is_tensor(first):
        return first.dtype == second.dtype and bool(torch.equal(first, second))
    first, second = (getattr(x, "__func__", x) for x in (first, second))
    return first is second or (first == second) is True


def _watch(part: Any, names: Collection[str], path: str, read: set[tuple[str, str]]) -> None:
    """From now on, each of these attributes that is read is noted in `read`."""

    def noting(name: str) -> property:
        def get(self: Any) -> Any:
            read.add((path, name))
            return vars(self)[name]

        return property(get, lambda self, value: vars(self).__setitem__(name, value))

    cls = type(part)
    members = {name: noting(name) for name in names} | {"__module__": cls.__module__}
    part.__class__ = type(cls.__name__, (cls,), members)


class _Repeat:
    """Stands for a block in the trace, as a layer with the results of the one that it repeats."""

    def __init__(self, output: Any, tensors: list[Any]) -> None:
        self.output, self.types = output, [(x.shape, x.dtype) for x in tensors]

    def forward(self, first: Any, *args: Any, **kwargs: Any) -> Any:
        return filled(self.output, [first.new_empty(x, dtype=dtype) for x, dtype in self.types])


class Marks:
    """Changes the blocks of a module that is about to be exported.

    Afterwards `traced` has the calls between boundaries by their number, and `repeats` the number
    of the call that each other block repeats.
    """

    def __init__(self, module: Any, lists: Collection[str], calls: dict[int, Call]) -> None:
        self.traced: dict[int, Traced] = {}
        self.repeats: dict[str, int] = {}
        self._calls, self._numbers = calls, itertools.count()
        self._results: dict[int, tuple[Any, _Repeat]] = {}
        blocks = {f"{k}.{i}": x for k in lists for i, x in enumerate(module.get_submodule(k))}
        self._parts = {path: (path.rpartition(".")[0], _parts(x)) for path, x in blocks.items()}
        self._read: dict[str, set[tuple[str, str]]] = {path: set() for path in blocks}
        attributes = {path: dict(_attributes(x)) for path, x in blocks.items()}
        self._differing: dict[tuple[str, str], set[tuple[str, str]]] = {}
        for first, second in itertools.permutations(blocks, 2):
            if self._parts[first] == self._parts[second]:
                ours, theirs = attributes[first], attributes[second]
                if ours.keys() == theirs.keys():
                    found = {key for key in ours if not _are_equal(ours[key], theirs[key])}
                    self._differing[first, second] = found
        for path, block in blocks.items():
            keys = set().union(*(x for pair, x in self._differing.items() if pair[0] == path))
            for inner in {inner for inner, _ in keys}:
                names = [name for owner, name in keys if owner == inner]
                _watch(block.get_submodule(inner), names, inner, self._read[path])
            block.forward = self._marked(path, block.forward)

    def _repeated_call(self, path: str, signature: Any) -> int | None:
        for number, (theirs, _) in self._results.items():
            first = self.traced[number].path
            differing = self._differing.get((first, path))
            if theirs == signature and differing is not None and not differing & self._read[first]:
                return number
        return None

    def _marked(self, path: str, forward: Any) -> Any:
        refusal = NoBlocks(path.rpartition(".")[0])

        def marked(*args: Any, **kwargs: Any) -> Any:
            args = args or ([kwargs.pop("hidden_states")] if "hidden_states" in kwargs else ())  # type: ignore[assignment]
            arguments, tensors, strange = with_slots((tuple(args), kwargs))
            if strange or not args or not torch.is_tensor(args[0]):
                raise refusal
            kinds = [(str(x.shape), x.dtype, getattr(x, "is_causal_mask", None)) for x in tensors]
            signature = repr(arguments), kinds
            if (number := self._repeated_call(path, signature)) is not None:
                if self.repeats.setdefault(path, number) != number:
                    raise refusal
                stand_in = as_one_node(path, self._results[number][1], self._calls)
                results = with_slots(stand_in(*args, **kwargs))[1]
            else:
                number = next(self._numbers)
                inside = _boundary(tensors, number, True)
                given = filled(arguments, inside)
                output = forward(*given[0], **given[1])
                nest, results, _ = with_slots(output)
                is_plain = len(results) == len(named_leaves([output])) > 0
                if not is_plain or repr(with_slots(given)[0]) != repr(arguments):
                    raise refusal  # It gives objects, or writes into a dict that others read.
                places = {id(x): place for place, x in enumerate(inside)}
                kept = {i: places[id(x)] for i, x in enumerate(results) if i and id(x) in places}
                self.traced[number] = Traced(path, arguments, nest, kept)
                self._results[number] = signature, _Repeat(nest, results)
                results = _boundary(results, number, False)
            _, _, nest, kept = self.traced[number]
            return filled(
                nest, [tensors[kept[i]] if i in kept else x for i, x in enumerate(results)]
            )

        return marked
