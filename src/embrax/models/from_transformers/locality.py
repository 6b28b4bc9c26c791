"""Proving that a graph can read its tokens a few at a time, and rewriting it so that it does.

It can if tokens meet only in attention and in the recurrences, which keep a cache. Each other
operator must be one that is known to treat every token alone, by the symbolic shapes of its
operands. The proof needs no weights, so it holds whatever they become.
"""

import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from embrax.core.paths import is_under
from embrax.interop.convert.graph import every_step
from embrax.interop.convert.schema import schema_of
from embrax.interop.runtime.program import Block, Instruction, Slot, needed, sizes_within, slots_in
from embrax.interop.runtime.sizes import Size
from embrax.interop.runtime.trees import Nest

_RECURRENCES = {"selective_scan", "delta_rule", "causal_convolution"}
_SHAPING = {
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "expand", "expand_as"),
    *("broadcast_to", "flatten", "unflatten", "transpose", "swapaxes", "permute", "movedim", "t"),
    *("mT", "numpy_T", "squeeze", "unsqueeze", "stack", "zeros", "ones", "full", "empty"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
_ALONE = {
    *("to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach", "copy", "fill"),
    *("zero", "multiply", "divide", "subtract", "true_divide"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "where", "masked_fill", "dropout"),
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "embedding", "one_hot"),
    *("view_as_complex", "view_as_real", "polar", "complex", "real", "imag", "outer", "rsub"),
    *("gelu", "silu", "relu", "relu6", "leaky_relu", "elu", "softplus", "mish", "hardtanh"),
    *("log_sigmoid", "hardswish", "hardsigmoid", "square", "floor_divide", "expm1", "softshrink"),
    *("__and__", "__or__", "__iand__", "__ior__", "lift_fresh_copy", "clip", "negative"),
}
_CUTTING = {"slice", "narrow", "cat", "concat", "tensor_split", "split_with_sizes"}


class Verdict(NamedTuple):
    """`block` is rewritten unless it is `uncached`. The texts are reasons, and empty for none."""

    block: Block
    uncached: str = ""
    unpacked: str = ""


def _name(node: Any) -> str:
    name = [*str(node.target).split("."), ""][1]
    return name if name.endswith("__") else name.removesuffix("_")


def _entered(node: Any) -> Any:
    """The node whose result a block was handed, if this is one of its arguments."""
    if node.target is operator.getitem and _name(node.args[0]) == "boundary":
        return _entered(node.args[0].args[0][node.args[1]])
    return node


def _values(item: Any) -> Iterator[Any]:
    """The tensors and symbolic numbers that an argument or a result stands for."""
    item = item.meta.get("val") if isinstance(item, torch.fx.Node) else item
    if isinstance(item, list | tuple):
        for part in item:
            yield from _values(part)
    elif isinstance(item, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        yield item


class _Proof:
    def __init__(self, tokens: Any) -> None:
        self.symbol = tokens.node.expr

    def counts(self, size: Any) -> bool:
        return hasattr(size, "node") and self.symbol in size.node.expr.free_symbols

    def axes(self, item: Any) -> list[int]:
        """Those of a tensor that grow with the tokens."""
        shape = getattr(next(_values(item), None), "shape", ())
        return [axis for axis, size in enumerate(shape) if self.counts(size)]

    def has_one_axis(self, tensor: Any) -> bool:
        if len(axes := self.axes(tensor)) != 1:
            return False
        return self.symbol not in (tensor.shape[axes[0]].node.expr / self.symbol).free_symbols

    def is_count(self, size: Any) -> bool:
        return self.counts(size) and bool(size.node.expr == self.symbol)

    def role(self, node: Any) -> str | None:
        """What an operator needs for a cache: nothing, if that is empty. `None` if it mixes."""
        name, given = _name(node), list(_values([node.args, list(node.kwargs.values())]))
        operands = [x for x in given if torch.is_tensor(x) and self.axes(x)]
        results = [x for x in _values(node) if torch.is_tensor(x)]
        has_count = any(not torch.is_tensor(x) and self.counts(x) for x in given)
        if not operands and not has_count and not any(map(self.axes, results)):
            return ""
        if str(node.target).startswith("embrax."):
            return self._role_of_ours(name, node, operands)
        results = [x for x in results if "0" not in map(str, x.shape)]
        if not all(map(self.has_one_axis, operands + results)):
            return None
        formal = [x.name for x in schema_of(node.target).arguments]
        named = dict(zip(formal, node.args, strict=False)) | node.kwargs
        if not operands and name in ("arange", "slice") and named.get("step", 1) == 1:
            is_plain = self.is_count(results[0].shape[self.axes(results[0])[0]])
            is_plain &= isinstance(start := named.get("start") or 0, int) and start >= 0
            return name if is_plain else None
        if name in _SHAPING or (name == "repeat" and not self._repeats_tokens(node, operands)):
            return "" if not any(self.counts(x) for x in _values(named.get("fill_value"))) else None
        if name in _CUTTING and self._keeps_all(operands, results):
            return ""
        return "" if not has_count and self._is_alone(name, node, named, operands) else None

    def _repeats_tokens(self, node: Any, operands: list[Any]) -> bool:
        places = [self.axes(x)[0] - x.ndim for x in operands]
        return any(node.args[1][place] != 1 for place in places)

    def _keeps_all(self, operands: list[Any], results: list[Any]) -> bool:
        """Whether a cut or a join has one operand and one result, and these are the same."""
        is_one = len(operands) == len(results) == 1
        return is_one and str(operands[0].shape) == str(results[0].shape)

    def _is_alone(self, name: str, node: Any, named: dict[str, Any], operands: list[Any]) -> bool:
        if torch.Tag.pointwise in node.target.tags or name in _ALONE:
            return True
        first = next(_values(node.args[:1]))
        behind = [first.ndim - axis for axis in self.axes(first)]
        if name in ("layer_norm", "rms_norm", "pad", "constant_pad_nd", "tril", "triu"):
            reach = len(named.get("normalized_shape") or named.get("pad", [0] * 4)[::2])
            return all(x > reach for x in behind)
        if name in ("index", "index_put"):
            indices = dict(enumerate(node.args[1]))
            return all(indices.get(axis) is None for axis in self.axes(first)) and name == "index"
        defaults = {x.name: x.default_value for x in schema_of(node.target).arguments}
        dims = (defaults | named).get("dim", (defaults | named).get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        along = {axis % max(first.ndim, 1) for axis in dims or ()}
        return bool(dims) and not along & set(self.axes(first))

    def _role_of_ours(self, name: str, node: Any, operands: list[Any]) -> str | None:
        if name in _RECURRENCES:
            return "recurrence" if all(self.axes(x) == [1] for x in operands) else None
        if name == "mask":
            return "" if any(map(self.is_count, _values(node.args[1][2]))) else None
        if name == "attention":
            query, key, value, mask, bias, sinks, *_, is_causal = node.args
            is_own = self.axes(key) == self.axes(value) == [2]
            if self.axes(query) != [2] or self.axes(sinks) or (not is_own and self.axes(key)):
                return None
            if mask is not None and _name(mask := _entered(mask)) == "mask":
                is_causal = mask.args[2]
            elif mask is not None:
                is_causal = None if is_own else False
            return "" if is_causal == is_own and len(self.axes(bias)) in (0, 1 + is_own) else None
        if name == "layer" and len(operands) == 1:  # A layer acts on the last axis.
            is_last = self.axes(operands[0])[-1] == operands[0].ndim - 1
            return None if is_last and operands[0].is_floating_point() else ""
        return ""


def _source(slot: Any, steps: Mapping[str, Instruction]) -> Any:
    """A value from before the boundaries of the blocks that it has entered."""
    while isinstance(slot, Slot) and (step := steps[slot.name]).args[:1] == ("getitem",):
        if (outer := steps[step.args[1].name]).operator != "embrax.boundary.default":
            break
        slot = outer.args[0][step.args[2]]
    return slot


def _with_pairwise(block: Block, origins: Mapping[str, Any], proof: _Proof, tokens: Size) -> Block:
    """A bias for each query and key that comes of their places alone becomes one instruction."""
    steps = {step.name: step for step in block.instructions}
    for step in (x for x in block.instructions if x.operator == "embrax.attention.default"):
        bias = _source(step.args[4], steps)
        if isinstance(bias, Slot) and len(proof.axes(origins.get(bias.name))) == 2:
            alone = needed(block.instructions, bias, has_effects=False)
            if not any(x.operator in ("input", "embrax.boundary.default") for x in alone[0]):
                steps[bias.name] = Instruction(
                    bias.name, "pairwise", (alone, tokens), (), step.scope
                )
    return block._replace(instructions=tuple(steps.values()))


def _shifted(step: Instruction, role: str) -> list[Instruction]:
    """The instruction, with its result going on from the tokens that a cache has."""
    first = step._replace(name=f"{step.name}:first")
    args = (
        (Slot(first.name), *step.args[:2], step.args[2] or 0)
        if role == "slice"
        else (Slot(first.name),)
    )
    name = "rows_for_tokens" if role == "slice" else "counted_on"
    return [first, Instruction(step.name, f"embrax.{name}.default", args, (), step.scope)]


def for_caches(
    block: Block, origins: Mapping[str, Any], tokens: Any, place: Size, experts: Collection[str]
) -> Verdict:
    """`tokens` is the graph's symbol for their number, which is the size at `place`.

    `experts` are the modules that transformers declares to send each token to its experts.
    """
    if not isinstance(tokens, torch.SymInt) or not tokens.node.expr.is_Symbol:
        return Verdict(block, "Its graph holds for a fixed number of tokens.")
    proof, roles = _Proof(tokens), dict[str, str]()
    whole = _with_pairwise(block, origins, proof, place)
    steps = needed(whole.instructions, block.result, has_effects=False).instructions
    for outer in (x for x in steps if x.operator != "pairwise"):
        for step in every_step(Block((outer,), None)):
            if any(is_under(outer.scope, path) for path in experts):
                continue
            node = origins.get(step.name)
            is_opaque = step.operator in ("cond", "item", "known")
            role = None if is_opaque else "" if node is None else proof.role(node)
            if role is None or (role in ("arange", "slice") and step is not outer):
                place_name = step.scope or "the model"
                return Verdict(block, f"{step.operator} in {place_name} may mix tokens.")
            roles[step.name] = role
    shifts = {name: role for name, role in roles.items() if role in ("arange", "slice")}
    live = {step.name for step in steps}
    kept = (x for x in whole.instructions if x.name in live or x.operator == "output")
    result = [y for x in kept for y in (_shifted(x, shifts[x.name]) if x.name in shifts else [x])]
    unpacked = "It counts positions by itself." if shifts else ""
    if "recurrence" in roles.values():
        unpacked = "Its recurrent layers do not start afresh within a row."
    return Verdict(Block(tuple(result), block.result), "", unpacked)


def with_callers_masks(block: Block, names: list[str]) -> Block:
    """Tells each mask whose padding is the call's own, which costs nothing if that is left out."""
    steps = {step.name: step for step in block.instructions}

    def is_callers(slot: Any) -> bool:
        while isinstance(slot, Slot) and steps[slot.name].operator.startswith("aten.to."):
            slot = steps[slot.name].args[0]
        step = steps[slot.name] if isinstance(slot, Slot) else None
        return bool(step and step.operator == "input" and "attention_mask" in names[step.args[0]])

    def told(step: Instruction) -> Instruction:
        is_told = step.operator == "embrax.mask.default" and is_callers(step.args[0])
        return step._replace(named=(("is_callers", True),)) if is_told else step

    return block._replace(instructions=tuple(map(told, block.instructions)))


def split_at_tokens(block: Block, inputs: Collection[int]) -> tuple[Block, Block]:
    """What depends on the other inputs alone, and the rest. The first gives what the rest reads."""
    of_tokens, of_others = set[str](), set[str]()
    for step in (x for x in block.instructions if x.operator != "output"):
        read = set(slots_in((step.args, step.named)))
        is_own = step.operator == "input" and step.args[0] in inputs
        sizes = (x for x in sizes_within((step.args, step.named)) if x.input in inputs and x.axis)
        if is_own or read & of_tokens or any(sizes):
            of_tokens.add(step.name)
        elif step.operator == "input" or read & of_others:
            of_others.add(step.name)
    once = {x.name for x in block.instructions if x.name in of_others and x.operator != "input"}
    rest = needed([x for x in block.instructions if x.name not in once], block.result, False)
    handed = sorted(once.intersection(slots_in(rest)))
    result = Nest("dict", tuple(handed), tuple(map(Slot, handed)))
    return needed(block.instructions, result, has_effects=False), rest
