"""Tracing a module of transformers in one mode, into the programs of a converted model."""

import contextlib
import dataclasses
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import embrax as ex
from embrax.interop.convert.export import (
    Call,
    Refusal,
    duplicate,
    export,
    symbolic_len,
    with_slots,
)
from embrax.interop.convert.graph import inputs_of, translate
from embrax.interop.convert.layers import Tree
from embrax.interop.convert.symbols import Symbols
from embrax.interop.runtime.modules import Interface
from embrax.interop.runtime.program import Program
from embrax.interop.runtime.sizes import Size
from embrax.models.from_transformers import cutting, locality
from embrax.models.from_transformers.examples import Example
from embrax.models.from_transformers.idioms import with_stand_ins
from embrax.models.from_transformers.marking import Marks
from embrax.models.from_transformers.operators import as_operators, files_of


class Trace(NamedTuple):
    """With a `head`, `program` gives the features. `blocks` are by path."""

    program: Program
    blocks: dict[str, tuple[Interface, Program]]
    head: Program | None
    verdict: locality.Verdict | None


def trace(tree: Tree, example: Example, lists: Sequence[str], training: bool) -> Trace:
    """Some code takes a symbol for each size, and some for the batch's only, or for none."""
    *ambitious, last = (None, 1, 0)
    for free_axes in ambitious:
        try:
            exported = _exported(tree, example, lists, training, free_axes)
            break
        except Refusal:
            raise
        except ex.ConfigError:
            continue
    else:
        exported = _exported(tree, example, lists, training, last)
    return _cut(tree, example, lists, *exported)


def _tie_sizes(example: Example, module: Any, args: Any, kwargs: Any) -> None:
    """Comparing two symbols makes them one."""
    pairs = [
        (kwargs[name].shape[own], kwargs[like].shape[axis])
        for name, (like, axes, _) in example.defaults.items()
        for own, axis in enumerate(axes)
    ]
    for name in example.tokens[1:]:
        pairs += zip(kwargs[name].shape, kwargs[example.tokens[0]].shape, strict=True)
    if example.tokens:
        pairs.append((kwargs[example.tokens[0]].shape[0], next(iter(kwargs.values())).shape[0]))
    assert all(first == second for first, second in pairs)


@contextlib.contextmanager
def _refusing_other_randomness() -> Iterator[None]:
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    yield
    if pickle.dumps((random.getstate(), np.random.get_state())) != before:
        raise Refusal(
            "The model draws random numbers from NumPy or Python, which a graph would freeze. "
            "Turn that part off by its setting, as with mask_time_prob=0.0."
        )


def _exported(
    tree: Tree, example: Example, lists: Sequence[str], training: bool, free_axes: int | None
) -> Any:
    module, calls = duplicate(tree.module, True).train(training), dict[int, Call]()
    marks = Marks(module, lists, calls)
    module.register_forward_pre_hook(lambda *x: _tie_sizes(example, *x), with_kwargs=True)
    if example.tokens:
        module.register_forward_hook(lambda _, args, output: output.logits)
    arguments, tensors, _ = with_slots(((), example.tensors))
    spaces = [vars(file) for file in files_of(module)]
    with (
        as_operators(module),
        with_stand_ins(module),
        symbolic_len(spaces),
        _refusing_other_randomness(),
    ):
        return marks, *export(module, tree.callable, arguments, tensors, free_axes, calls)


def _cut(
    tree: Tree,
    example: Example,
    lists: Sequence[str],
    marks: Marks,
    exported: Any,
    calls: Any,
    result: Any,
) -> Trace:
    names, shapes = list(example.tensors), [x.shape for x in example.tensors.values()]
    origins, inputs = dict[str, Any](), inputs_of(exported)
    whole = translate(exported, calls, result, tree, shapes, origins)
    block, verdict = locality.with_callers_masks(whole.block, names), None
    if example.tokens:
        place = Size(names.index(example.tokens[0]), 1)
        experts = [k for k, x in tree.module.named_modules() if hasattr(x, "_is_expert_parallel")]
        verdict = locality.for_caches(block, origins, inputs[place.input].shape[1], place, experts)
        block = verdict.block
    symbols = Symbols(inputs, shapes)

    def shapes_of(name: str) -> Any:
        return [tuple(map(symbols.formula, x.shape)) for x in origins[name].meta["val"]]

    # A graph that was traced for two or more computes the same for one, since it has no branches.
    guards = whole.guards._replace(may_be_one=frozenset(whole.guards.free))
    whole = dataclasses.replace(whole, block=block, guards=guards)
    block, blocks = cutting.cut_out_blocks(whole, marks, shapes_of)
    depths = {path: len(tree.module.get_submodule(path)) for path in lists}
    block = cutting.with_blocks_in_stacks(block, depths)
    program = dataclasses.replace(whole, block=block)
    if not example.tokens:
        return Trace(program, blocks, None, None)

    def is_pointwise(name: str) -> bool:
        node = origins.get(name)
        return node is not None and torch.Tag.pointwise in node.target.tags

    layer = tree.module.get_output_embeddings()
    paths = (k for k, x in tree.module.named_modules() if x is layer)
    program, head = cutting.cut_off_head(program, next(paths, None), is_pointwise)
    return Trace(program, blocks, head, verdict)
