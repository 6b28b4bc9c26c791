"""Cutting one traced graph into a graph for each kind of block, for the head, and for the rest."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from embrax.core.paths import is_under
from embrax.interop.convert.export import filled
from embrax.interop.runtime.modules import ANY_KIND, Interface
from embrax.interop.runtime.program import Block, Instruction, Program, Slot, needed, slots_in
from embrax.interop.runtime.sizes import Formula, Guards, Size
from embrax.interop.runtime.trees import Nest
from embrax.models.from_transformers.marking import Marks, NoBlocks

_BOUNDARY = "embrax.boundary.default"
_WITH_PATH = "layer", "read", "store", "output"
_NO_GUARDS = Guards((), ())


class _ReachesOutside(Exception):
    """A part of a graph needs a value, a size or a weight that it is not handed."""


def _mapped(value: Any, fn: Callable[[Any], Any]) -> Any:
    """`fn` of each slot, size, formula and instruction in an argument, from the outside in."""
    if isinstance(value, Slot | Size | Formula | Instruction):
        return fn(value)
    if not isinstance(value, tuple):
        return value
    items = [_mapped(x, fn) for x in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


class _Part:
    """Instructions as a program of their own, whose names and paths are alike in like blocks."""

    def __init__(
        self, whole: Program, path: str, inputs: Sequence[Any], shapes: Sequence[Any]
    ) -> None:
        self.whole, self.path = whole, path
        self.outside = {step.name: step for step in whole.block.instructions}
        self.names: dict[str, str] = {}
        self.sizes: dict[str, Size] = {}
        self.constants: list[Any] = []
        self.steps: list[Instruction] = []
        for index, (name, shape) in enumerate(zip(inputs, shapes, strict=True)):
            self.steps.append(Instruction(self._name(name or f":{index}"), "input", (index,)))
            for axis, size in enumerate(shape):
                self.sizes.setdefault(repr(size), Size(index, axis))

    def _name(self, old: str) -> str:
        return self.names.setdefault(old, f"v{len(self.names)}")

    def _within(self, path: str) -> str:
        if not is_under(path, self.path):
            raise _ReachesOutside
        return path.removeprefix(self.path).removeprefix(".")

    def _own(self, value: Any) -> Any:
        if isinstance(value, Instruction):
            return self._instruction(value)
        if isinstance(value, Slot):
            if value.name not in self.names:
                if self.outside[value.name].operator not in ("read", "constant"):
                    raise _ReachesOutside
                self.steps.append(self._instruction(self.outside[value.name]))
            return Slot(self.names[value.name])
        if repr(value) in self.sizes:
            return self.sizes[repr(value)]
        if isinstance(value, Size):
            raise _ReachesOutside
        return Formula(value.function, _mapped(value.operands, self._own))

    def _instruction(self, step: Instruction) -> Instruction:
        if step.operator == "constant":
            self.constants.append(self.whole.constants[step.args[0]])
            args = (len(self.constants) - 1,)
        elif step.operator == "output":  # It may name results that nothing needs.
            args = _mapped(step.args, lambda x: Slot(self.names.get(x.name, "")))
        else:
            args = _mapped(step.args, self._own)
        if step.operator in _WITH_PATH:
            args = self._within(step.args[0]), *args[1:]  # type: ignore[assignment]
        named = _mapped(step.named, self._own)
        scope = self._within(step.scope) if is_under(step.scope, self.path) else ""
        return step._replace(name=self._name(step.name), args=args, named=named, scope=scope)

    def program(self, steps: Sequence[Instruction], result: Any) -> Program:
        for step in steps:
            own = self._instruction(step)
            self.steps.append(own)
        result = _mapped(result, self._own)
        return Program(Block(tuple(self.steps), result), _NO_GUARDS, tuple(self.constants))


def _as_nest(nest: Any, slots: Sequence[Any]) -> Any:
    return _mapped(nest, lambda slot: slots[int(slot.name)])


def _interface(arguments: Nest, count: int) -> Interface:
    """A block's arguments by name, with its tensors in the order of their slots."""
    marks = [object() for _ in range(count)]
    given = Interface((), (), (), ()).flattened(*filled(arguments, marks))
    arrays = {name: x for name, x in given.items() if x in marks}
    settings = tuple((name, x) for name, x in given.items() if name not in arrays)
    return Interface((), tuple((name, 0, ANY_KIND) for name in arrays), settings, ())


def cut_out_blocks(
    whole: Program, marks: Marks, shapes_of: Callable[[str], Any]
) -> tuple[Block, dict[str, tuple[Interface, Program]]]:
    """The graph with each block as a layer, and each block's own. `shapes_of` takes a name."""
    steps, outer = whole.block.instructions, list[Instruction]()
    programs: dict[int, tuple[Interface, Program]] = {}
    owners: dict[str, str] = {}
    start = None
    for index, step in enumerate(steps):
        if step.operator != _BOUNDARY:
            outer += [step] * (start is None)
        elif step.args[2]:
            start = index
        else:
            path, arguments, output, _ = marks.traced[step.args[1]]
            if start is None or steps[start].args[1] != step.args[1]:
                raise NoBlocks(path.rpartition(".")[0])
            first, inside, start = steps[start], steps[start + 1 : index], None
            picks = {x.args[2]: x.name for x in inside if x.args[:2] == ("getitem", (first.name,))}
            inputs = [picks.get(i) for i in range(len(first.args[0]))]
            body = [x for x in inside if x.name not in inputs]
            try:
                part = _Part(whole, path, inputs, shapes_of(first.name))
                program = part.program(body, _as_nest(output, step.args[0]))
            except _ReachesOutside:
                raise NoBlocks(path.rpartition(".")[0]) from None
            programs[step.args[1]] = _interface(arguments, len(inputs)), program
            owners |= {x.name: path for x in (first, *inside)}
            call = path, *_as_nest(arguments, first.args[0]).items
            outer.append(Instruction(step.name, "layer", call, (), path, step.autocast))
    if start is not None:
        raise NoBlocks(marks.traced[steps[start].args[1]].path.rpartition(".")[0])
    found: dict[str, tuple[Interface, Program]] = {}
    calls = [*((x.path, number) for number, x in marks.traced.items()), *marks.repeats.items()]
    for path, number in calls:
        if number not in programs or repr(found.setdefault(path, programs[number])) != repr(
            programs[number]
        ):
            raise NoBlocks(path.rpartition(".")[0])
    outer = [x for x in outer if x.operator != "output" or x.args[0] not in found]
    operands = tuple((x.args, x.named) for x in outer if x.operator != "output")
    for name in (x for x in slots_in((operands, whole.block.result)) if x in owners):
        raise NoBlocks(owners[name].rpartition(".")[0])
    return needed(outer, whole.block.result), found


def with_blocks_in_stacks(block: Block, depths: Mapping[str, int]) -> Block:
    """Neighbours that only hand on their first result become one instruction, for one loop."""
    steps = [x for x in block.instructions if x.operator != "output"]
    readers = collections.defaultdict(list)
    for step in (*steps, Instruction("", "result", (block.result,))):
        for name in slots_in((step.args, step.named)):
            readers[name].append(step)

    def place(step: Instruction) -> tuple[str, int] | None:
        owner, _, index = step.args[0].rpartition(".") if step.operator == "layer" else ("", "", "")
        return (owner, int(index)) if owner in depths else None

    def first_result(step: Instruction) -> Instruction | None:
        picks = readers[step.name]
        return picks[0] if len(picks) == 1 and picks[0].args[2:] == (0,) else None

    def others(step: Instruction) -> str:
        return repr((step.args[1].items[1:], step.args[2], step.autocast))

    def successor(step: Instruction) -> Instruction | None:
        (owner, index), pick = place(step) or ("", 0), first_result(step)
        if pick is None or len(after := readers[pick.name]) != 1:
            return None
        is_next = place(after[0]) == (owner, index + 1) and first_result(after[0]) is not None
        is_fed = is_next and after[0].args[1].items[0] == Slot(pick.name)
        return after[0] if is_fed and others(after[0]) == others(step) else None

    merged: dict[str, Instruction | None] = {}
    for step in (x for x in steps if x.name not in merged and place(x)):
        (owner, index), last, count = place(step) or ("", 0), step, 1
        while following := successor(last):
            merged |= {last.name: None, readers[last.name][0].name: None}
            last, count = following, count + 1
        span = None if count == depths[owner] else (index, index + count)
        args = owner, span, count > 1, *step.args[1:]
        merged[last.name] = last._replace(operator="blocks", args=args, scope=owner)
    result = (merged.get(step.name, step) for step in block.instructions)
    return block._replace(instructions=tuple(filter(None, result)))


def cut_off_head(
    program: Program, path: str | None, is_pointwise: Callable[[str], bool]
) -> tuple[Program, Program]:
    """The graph up to the features, and the head, which may end in pointwise operators.

    Where the layer at `path` is followed by anything else, the features are the logits.
    """
    steps, logits = program.block
    calls = [x for x in steps if x.operator == "layer" and x.args[0] == path and x.args[1].items]
    for features in [*(x.args[1].items[0] for x in calls[-1:]), logits]:
        after = needed([x for x in steps if x.name != features.name], logits, False).instructions
        tail = [x for x in after if x.operator not in ("read", "constant")]
        others = (x for x in tail if x not in calls[-1:] and x.operator != "python")
        if all(
            is_pointwise(x.name) or re.match(r"aten\.(to|contiguous)\.", x.operator) for x in others
        ):
            try:
                head = _Part(program, "", [features.name], [()]).program(tail, logits)
            except _ReachesOutside:
                continue
            names = {x.name for x in tail}
            body = needed([x for x in steps if x.name not in names], features)
            return dataclasses.replace(program, block=body), head
    raise AssertionError
