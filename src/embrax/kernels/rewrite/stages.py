"""Runs a program on the CPU as several, so that like blocks are compiled once for them all.

A compiled loop over blocks would copy each block's weights in every turn, and writing the blocks
out takes time to compile in proportion to the depth. Here Python calls one compiled block with
each block's arrays in turn, between a program for what comes before and one for what follows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from embrax.core.tracing import Equation, Program, as_program
from embrax.kernels.portable.blocks import is_block
from embrax.kernels.rewrite.options import options_for_few_rows
from embrax.kernels.rewrite.replay import run_rewritten
from embrax.kernels.switch import for_cpu


class _Stage(NamedTuple):
    run: Any
    inputs: list[int]
    outputs: list[int]


class _Plan(NamedTuple):
    """The values are numbered as in a `Program`. `copied` holds places among the outputs."""

    constants: dict[int, Any]
    stages: list[_Stage]
    outputs: list[int]
    copied: set[int]


def in_stages(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit`, for `fn(fixed, changing, reused)` in a loop.

    Given the first turn's arguments, it gives a function of the last two for every turn. The
    results may take over the memory of `reused`, which then cannot be read again.
    """

    @jax.jit  # It computes nothing. JAX's cache knows for which calls the plan holds.
    def planned(*arguments: Any) -> Any:
        with for_cpu():
            traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
        plan = _plan(traced, len(jax.tree.leaves(arguments[:2])))
        return Partial(functools.partial(_run, plan, jax.tree.structure(shapes)))

    def for_turns(fixed: Any, changing: Any, reused: Any) -> Callable[..., Any]:
        held = [
            x if isinstance(x, jax.Array) else jax.device_put(x) for x in jax.tree.leaves(fixed)
        ]
        return functools.partial(planned(fixed, changing, reused), held)

    return for_turns


def _run(plan: _Plan, structure: Any, held: list[Any], *rest: Any) -> Any:
    values = plan.constants | dict(enumerate(held + jax.tree.leaves(rest)))
    for stage in plan.stages:
        results = stage.run(*[values[number] for number in stage.inputs])
        values.update(zip(stage.outputs, results, strict=True))
    outputs = enumerate(values[number] for number in plan.outputs)
    return structure.unflatten([jnp.array(x) if i in plan.copied else x for i, x in outputs])


def _is_block(equation: Equation) -> bool:
    return equation.name == "jit"


def _grouped(program: Program) -> list[list[Equation]]:
    """The operations in order: each block alone, and the rest in as few groups as may be."""
    before_a_block: set[int] = set()
    for equation in reversed(program.equations):
        is_early = _is_block(equation) or not equation.is_pure
        if is_early or before_a_block.intersection(equation.outputs):
            before_a_block.update(equation.inputs)
    groups: list[list[Equation]] = [[]]
    last, made_in = [], dict[int, int]()
    for equation in program.equations:
        if _is_block(equation):
            place = len(groups)
            groups += [[equation], []]
        elif not equation.is_pure:
            groups[place := len(groups) - 1].append(equation)
        elif before_a_block.intersection(equation.outputs):
            place = max((made_in.get(number, 0) for number in equation.inputs), default=0)
            groups[place := place + place % 2].append(equation)  # The odd places hold blocks.
        else:
            last.append(equation)
            continue
        made_in |= dict.fromkeys(equation.outputs, place)
    groups[-1] += last
    return [group for group in groups if group]


def _plan(jaxpr: Any, first_reused: int) -> _Plan:
    program = as_program(jaxpr, inlines=lambda inner: not is_block(inner)).pruned()
    reusable, read_later = set(range(first_reused, len(jaxpr.in_avals))), set(program.outputs)
    stages, compiled = list[_Stage](), dict[Any, Any]()
    for group in reversed(_grouped(program)):
        made = [number for equation in group for number in equation.outputs]
        if is_shared := _is_block(group[0]):
            inputs, outputs, body = group[0].inputs, made, group[0].params["jaxpr"]
        else:
            read = {number for equation in group for number in equation.inputs}
            inputs = sorted(read.difference(made, program.constants))
            outputs = [number for number in made if number in read_later]
            body = Program(program.constants, group, outputs)
        types = dict(zip(made, (x for equation in group for x in equation.types), strict=True))
        spent = {x: jaxpr.in_avals[x] for x in inputs if x in reusable and x not in read_later}
        donated = _donated(inputs, spent, [types[number] for number in outputs])
        if (key := (body if is_shared else len(stages), donated)) not in compiled:
            numbers = range(len(inputs)) if is_shared else inputs
            compiled[key] = _compiled(as_program(body) if is_shared else body, numbers, donated)
        stages.append(_Stage(compiled[key], inputs, outputs))
        read_later.update(inputs)
    constants = {k: x for k, x in program.constants.items() if k in read_later}
    # The next turn may use a result up, so it must not be a weight, nor stand twice.
    copied = {
        place
        for place, number in enumerate(program.outputs)
        if number < first_reused or number in constants or number in program.outputs[:place]
    }
    return _Plan(constants, stages[::-1], program.outputs, copied)


def _donated(inputs: list[int], spent: dict[int, Any], results: list[Any]) -> tuple[int, ...]:
    """The places of the inputs whose memory a result can take. `spent` has their types."""
    wanted, places = [(x.shape, x.dtype) for x in results], []
    for number, like in spent.items():
        if inputs.count(number) == 1 and (like.shape, like.dtype) in wanted:
            wanted.remove((like.shape, like.dtype))
            places.append(inputs.index(number))
    return tuple(places)


def _compiled(program: Program, inputs: Sequence[int], donated: tuple[int, ...]) -> Any:
    def stage(*arrays: Any) -> Any:
        given = dict(zip(inputs, arrays, strict=True))
        return run_rewritten(functools.partial(program.run, given))

    return jax.jit(stage, donate_argnums=donated, compiler_options=options_for_few_rows())
