"""Turning an exported graph into a program, in which nothing is changed in place."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from embrax.core.arrays import require_fits
from embrax.core.errors import ConfigError
from embrax.interop.convert.export import Call
from embrax.interop.convert.layers import Tree
from embrax.interop.convert.masks import with_masks_factored
from embrax.interop.convert.schema import numpy_dtype, rule_arguments, schema_of
from embrax.interop.convert.symbols import Symbols, Unknown
from embrax.interop.runtime.modules import to_numpy
from embrax.interop.runtime.program import Block, Instruction, Program, Slot, needed, slots_in
from embrax.interop.runtime.sizes import ON_VALUES
from embrax.interop.runtime.table import find_rule
from embrax.interop.runtime.trees import Nest

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_SAME_PLACES = "to", "type_as", "contiguous", "alias", "detach", "detach_", "lift_fresh"
_WITH_STATISTICS = "aten.batch_norm.default", "aten.instance_norm.default"


@dataclasses.dataclass
class _Memory:
    """The latest content of a tensor's storage. `path` is that of a parameter or buffer."""

    slot: Any
    path: str | None = None


@dataclasses.dataclass
class _Value:
    """A result. It is `views` of `memory`, and `slot` has it as of `memory.slot == read_from`."""

    slot: Any
    memory: _Memory
    read_from: Any
    views: tuple[Instruction, ...] = ()


def _own(slot: Any, path: str | None = None) -> _Value:
    return _Value(slot, _Memory(slot, path), slot)


def _storages(value: Any) -> set[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return {StorageWeakRef(x.untyped_storage()) for x in items if torch.is_tensor(x)}


def _with(nest: Any, slots: Sequence[Any]) -> Any:
    if isinstance(nest, Nest):
        return nest._replace(items=tuple(_with(item, slots) for item in nest.items))
    return slots[int(nest.name)] if isinstance(nest, Slot) else nest


def _without_out(target: Any) -> Any:
    """For an operator that writes its result to `out=`, the form that returns it."""

    def formal(form: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in schema_of(form).arguments]

    if ("out", "Tensor") not in formal(target):
        return target
    forms = (getattr(target.overloadpacket, name) for name in target.overloadpacket.overloads())
    return next((x for x in forms if formal(x) == formal(target)[:-1]), target)


def inner_path(path: str) -> str:
    """A path without the wrapper that is exported."""
    return path.removeprefix("inner").removeprefix(".")


class _Translation:
    def __init__(
        self, symbols: Symbols, calls: Mapping[int, Call], origins: dict[str, Any]
    ) -> None:
        self.symbols, self.calls, self.origins = symbols, calls, origins
        self.instructions: list[Instruction] = []
        self.faults: dict[str, tuple[str, str]] = {}
        """What is unsupported, and where, by the name of its instruction."""
        self.boolean: set[str] = set()
        self.scope, self.has_gradient = "", True
        self.autocast: str | None = None
        self.names: set[str] = set()

    def emit(
        self, name: str, kind: str, *args: Any, named: Any = (), is_int32: bool = False
    ) -> Slot:
        while name in self.names:
            name = f"{name}'{len(self.names)}"
        self.names.add(name)
        self.instructions.append(
            Instruction(name, kind, args, named, self.scope, self.autocast, is_int32)
        )
        return Slot(name)

    def fault(self, name: str, what: str, *operands: Any) -> _Value:
        slot = self.emit(name, "fault", *operands)
        self.faults[slot.name] = what, self.scope
        return _own(slot)

    def read(self, value: _Value) -> Any:
        if value.read_from != value.memory.slot:
            value.slot = value.read_from = value.memory.slot
            for view in value.views:
                first = 1 if view.operator == "python" else 0
                args = *view.args[:first], value.slot, *view.args[first + 1 :]
                value.slot = self.emit(view.name, view.operator, *args, named=view.named)
                self.origins[value.slot.name] = self.origins.get(view.name)
        return value.slot

    def write(self, value: _Value, new: Slot) -> None:
        kinds = [x.operator.split(".")[1] if "." in x.operator else "" for x in value.views]
        is_unseen = not self.has_gradient or any(x.operator == "stop" for x in value.views)
        is_unseen |= any(kind.startswith("detach") for kind in kinds)
        pairs = zip(value.views, kinds, strict=True)
        moves = (x for x, kind in pairs if kind not in _SAME_PLACES and "dropout" not in kind)
        views = Block(tuple(x for x in moves if x.operator != "stop"), None)
        memory = value.memory
        memory.slot = self.emit(f"{new.name}:write", "write", memory.slot, views, new, is_unseen)

    def graph(self, module: Any, inputs: Sequence[Any]) -> list[Any]:
        """The values of a graph's results."""
        held: dict[Any, Any] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                held[node] = next(remaining)
            elif node.op == "get_attr":
                held[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                results = node.args[0] if isinstance(node.args[0], list | tuple) else node.args
                return [held[x] if isinstance(x, torch.fx.Node) else _own(x) for x in results]
            else:
                if stack := node.meta.get("nn_module_stack"):
                    self.scope = inner_path(list(stack.values())[-1][0])
                held[node] = self.call(node, held)
                if getattr(node.meta.get("val"), "dtype", None) == torch.bool:
                    self.boolean.update(
                        held[node].slot[:1] if isinstance(held[node].slot, Slot) else ()
                    )
        raise AssertionError

    def call(self, node: Any, held: Mapping[Any, Any]) -> Any:
        def operand(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(operand, value))
            return self.read(held[value]) if isinstance(value, torch.fx.Node) else value

        target, like = node.target, node.meta.get("val")
        name = getattr(target, "__name__", str(target))
        if isinstance(like, _SYMBOLS):
            try:
                return _own(self.symbols.formula(like))
            except Unknown:
                if name.startswith(("item", "_local_scalar_dense")):
                    return _own(self.emit(node.name, "item", operand(node.args[0])))
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            return self.region(node, held)
        if name == "cond":
            given = [held[x] if isinstance(x, torch.fx.Node) else _own(x) for x in node.args[3]]
            branches = [self.branch(held[x], given) for x in node.args[1:3]]
            return _own(self.emit(node.name, "cond", operand(node.args[0]), *branches))
        if target is operator.getitem and isinstance(held[node.args[0]], list):
            return held[node.args[0]][node.args[1]]
        if str(target) == "embrax.layer.default":
            path, _, arguments = self.calls[node.args[1]]
            given = _with(arguments, operand(node.args[0])).items
            slot = self.emit(node.name, "layer", path, *given)
            self.origins[slot.name] = node
            return _own(slot if self.has_gradient else self.emit(node.name, "stop", slot))
        if str(target) == "embrax.output.default":
            path, _, output = self.calls[node.args[1]]
            return _own(self.emit(node.name, "output", path, _with(output, operand(node.args[0]))))
        if hasattr(target, "overloadpacket"):
            return self.operation(node, held, operand)
        inputs = operand([x for x in node.all_input_nodes if x.op != "get_attr"])
        if name not in ON_VALUES:
            return self.fault(node.name, name, inputs)
        slot = self.emit(node.name, "python", name, *operand(node.args))
        is_view = target is operator.getitem and held[node.args[0]].views
        return self.view(held[node.args[0]], slot) if is_view else _own(slot)

    def view(self, of: _Value, slot: Slot) -> _Value:
        return _Value(slot, of.memory, of.memory.slot, (*of.views, self.instructions[-1]))

    def operation(self, node: Any, held: Mapping[Any, Any], operand: Any) -> _Value:
        target, like = _without_out(node.target), node.meta.get("val")
        name = str(target)
        args, named = rule_arguments(target, node.args, node.kwargs, operand)
        try:
            for tensor in like if isinstance(like, list | tuple) else [like]:
                [self.symbols.formula(size) for size in getattr(tensor, "shape", ())]
        except Unknown:
            what = f"{name}, whose result's shape depends on values (use torch.where or a mask)"
            return self.fault(node.name, what, args)
        formal = schema_of(target).arguments
        written = [i for i, x in enumerate(formal) if x.alias_info and x.alias_info.is_write]
        written = [] if torch.Tag.inplace_view in node.target.tags or "detach" in name else written
        if find_rule(name) is None or written not in ([], [0]):
            value = self.fault(node.name, name, args)
            for index in written:
                changed = (
                    node.args[index]
                    if index < len(node.args)
                    else node.kwargs.get(formal[index].name)
                )
                if isinstance(changed, torch.fx.Node):
                    self.write(held[changed], value.slot)
            return value
        is_int32 = getattr(like, "dtype", None) == torch.int32
        slot = self.emit(node.name, name, *args, named=tuple(named.items()), is_int32=is_int32)
        self.origins[slot.name] = node
        first = node.args[0] if node.args and isinstance(node.args[0], torch.fx.Node) else None
        if written or target is not node.target:
            first = first if written else node.kwargs["out"]
            self.write(held[first], slot)
            return held[first]  # type: ignore[no-any-return]
        if first is not None and _storages(like) & _storages(first.meta.get("val")):
            value = self.view(held[first], slot)
            if not self.has_gradient:
                value = self.view(value, self.emit(node.name, "stop", slot))
            return value
        if name in _WITH_STATISTICS:
            for index in (x for x in (3, 4) if node.args[x] is not None and node.args[5]):
                new = self.emit(node.name, "changed", slot, index, args[index])
                self.write(held[node.args[index]], new)
            slot = self.emit(node.name, "result", slot)
        return _own(slot if self.has_gradient else self.emit(node.name, "stop", slot))

    def region(self, node: Any, held: Mapping[Any, Any]) -> list[Any]:
        """The body of a `with torch.no_grad()` or `with torch.autocast(...)`."""
        before = self.has_gradient, self.autocast
        if node.target.__name__ == "wrap_with_autocast":
            _, dtype, is_on, _, body, *given = node.args
            self.autocast = str(numpy_dtype(dtype or torch.bfloat16)) if is_on else ""
        else:
            self.has_gradient, body, *given = node.args
        results = self.graph(held[body], [held[x] for x in given])
        self.has_gradient, self.autocast = before
        return results

    def branch(self, module: Any, given: Sequence[_Value]) -> Block:
        inputs = [_own(self.read(value)) for value in given]
        outer, self.instructions = self.instructions, []
        results = tuple(map(self.read, self.graph(module, inputs)))
        block, self.instructions = needed(self.instructions, results), outer
        return block


def every_step(block: Block) -> list[Instruction]:
    inner = (x for step in block.instructions for x in step.args if isinstance(x, Block))
    return [*block.instructions, *(step for x in inner for step in every_step(x))]


def inputs_of(exported: Any) -> list[Any]:
    """The graph's stand-ins for the example's tensors, whose sizes may be symbols."""
    nodes = (node for node in exported.graph.nodes if node.op == "placeholder")
    specs = zip(exported.graph_signature.input_specs, nodes, strict=True)
    return [node.meta["val"] for spec, node in specs if spec.kind.name == "USER_INPUT"]


def _is_scratch(first: Slot, instructions: Sequence[Instruction]) -> bool:
    """Whether each call overwrites this buffer before reading it, so that it carries no state."""
    users = [x for x in instructions if first.name in slots_in((x.args, x.named))]
    return all(x.operator.startswith("aten.copy_") or _overwrites(x) for x in users)


def _overwrites(step: Instruction) -> bool:
    return step.operator == "write" and not step.args[1].instructions


def translate(
    exported: Any,
    calls: Mapping[int, Call],
    result: Any,
    tree: Tree,
    shapes: Sequence[Any],
    origins: dict[str, Any] | None = None,
) -> Program:
    """Raises one error that lists all that has no rule. `origins` gets each operator's node."""
    nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
    specs = list(zip(exported.graph_signature.input_specs, nodes, strict=True))
    symbols, constants = Symbols(inputs_of(exported), shapes), list[Any]()
    work = _Translation(symbols, calls, {} if origins is None else origins)
    inputs: list[_Value] = []
    for spec, node in specs:
        path = None if spec.target is None else inner_path(spec.target)
        if path is None:
            slot = work.emit(node.name, "input", sum(x.memory.path is None for x in inputs))
        elif path in tree.tensors:
            path, tensor = tree.shared.get(path, path), tree.tensors[path]
            is_whole = not (tensor.is_floating_point() or tensor.is_complex())
            slot = work.emit(
                node.name, "read", path, numpy_dtype(tensor.dtype) if is_whole else None
            )
        else:
            tensor = {**exported.state_dict, **exported.constants}[spec.target]
            require_fits(array := to_numpy(tensor).copy(), path)
            slot = work.emit(node.name, "constant", len(constants))
            constants.append(array)
            if getattr(tensor, "had_gradient", False):
                what = f"{path}, an attribute computed from a parameter (compute it in forward)"
                work.faults[slot.name] = what, path.rpartition(".")[0]
        if getattr(node.meta["val"], "dtype", None) == torch.bool:
            work.boolean.add(slot.name)
        inputs.append(_own(slot, path))
    first = [value.slot for value in inputs]
    outputs = work.graph(exported.graph_module, inputs)
    result, work.scope = _with(result, list(map(work.read, outputs))), ""
    for value, before in zip(inputs, first, strict=True):
        if (path := value.memory.path) is not None and value.memory.slot != before:
            if path not in tree.tensors and _is_scratch(before, work.instructions):
                continue
            slot = work.emit(f"{before.name}:store", "store", path, value.memory.slot)
            if path not in tree.tensors or tree.is_weight(path):
                kind = "a parameter" if path in tree.tensors else "not in the state dict"
                what = f"a change in place of {path}, which is {kind} (make it a saved buffer)"
                work.faults[slot.name] = what, path.rpartition(".")[0]
    block = needed(work.instructions, result)
    _require_supported([work.faults[x.name] for x in every_step(block) if x.name in work.faults])
    return Program(
        with_masks_factored(block, work.boolean), work.symbols.guards(), tuple(constants)
    )


def _require_supported(faults: Sequence[tuple[str, str]]) -> None:
    places: dict[str, dict[str, None]] = {}
    for what, scope in faults:
        places.setdefault(what, {})[scope or "the model itself"] = None
    if places:
        lines = "".join(f"\n  {what}, in {', '.join(found)}" for what, found in places.items())
        raise ConfigError(
            f"The module uses what embrax has no rule for:{lines}\nWrite those parts in another "
            "way, or give an operator a rule with @ex.torch_rule(name)."
        )
