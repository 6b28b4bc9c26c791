"""Finding in a dense attention mask what the kernels know by name: causality and padding."""

from collections.abc import Iterator
from typing import Any

from embrax.interop.runtime.program import Block, Instruction, Slot, needed, slots_in
from embrax.interop.runtime.table import find_rule

_BOTH = "aten.__and__.Tensor", "aten.bitwise_and.Tensor", "aten.logical_and.default"


def with_masks_factored(block: Block, boolean: set[str]) -> Block:
    """transformers builds `(causal & padding).expand(...)`. `boolean` names such results."""
    by_name = {step.name: step for step in block.instructions}
    known: set[str] = set()
    for step in block.instructions:
        rule = find_rule(step.operator) if "." in step.operator else None
        is_pure = not rule.is_random if rule else step.operator in ("constant", "python")
        if is_pure and known.issuperset(slots_in((step.args, step.named))):
            known.add(step.name)

    def factors(mask: Any) -> Iterator[Slot]:
        step = by_name[mask.name]
        is_within = all(isinstance(x, Slot) and x.name in boolean for x in step.args[:2])
        if step.operator in _BOTH and is_within:
            yield from (*factors(step.args[0]), *factors(step.args[1]))
        elif (
            step.operator.startswith(("aten.expand.", "aten.to.")) and step.args[0].name in boolean
        ):
            yield from factors(step.args[0])
        else:
            yield mask

    result, made = [], {}
    for step in block.instructions:
        is_attention = step.operator == "aten.scaled_dot_product_attention.default"
        if is_attention and isinstance(mask := step.args[3], Slot) and mask.name in boolean:
            parts = list(factors(mask))
            for part in (x for x in parts if x.name in known and x not in made):
                made[part] = Slot(f"{part.name}:known")
                alone = needed(block.instructions, part, has_effects=False)
                result.append(Instruction(made[part].name, "known", (alone,)))
            pairs = tuple((made[x], x) for x in parts if x in made)
            both, others = Slot(f"{step.name}:mask"), tuple(x for x in parts if x not in made)
            result.append(Instruction(both.name, "mask", (*step.args[:2], pairs, others)))
            result += [
                Instruction(f"{both.name}{i}", "python", ("getitem", both, i)) for i in (0, 1)
            ]
            mask, is_causal = Slot(f"{both.name}0"), step.args[5] or Slot(f"{both.name}1")
            step = step._replace(args=(*step.args[:3], mask, step.args[4], is_causal))
        result.append(step)
    return needed(result, block.result)
