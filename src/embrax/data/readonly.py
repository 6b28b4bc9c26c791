"""Which attributes of a dataset are its data, as opposed to caches, counters and buffers.

The answer comes from the class's code and never from an object's values, so it is the same before
and after the dataset is read. Bytecode is used because a notebook's classes have no source.
"""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

_WORKING_SPECIALS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__")
"""The other special methods build, print, compare or pickle a dataset."""
_READING_FUNCTIONS = ("len", "zip", "enumerate", "iter")
_READING_MEMBERS = frozenset(
    {"items", "keys", "values", "shape", "size", "dtype", "iloc", "loc", "copy", "clone"}
    | {"astype", "reshape", "tolist", "item", "numpy", "float", "long", "split", "encode"}
)


def _codes(member: Any) -> Iterator[types.CodeType]:
    if isinstance(member, types.CodeType):
        yield member
        inner = [x for x in member.co_consts if isinstance(x, types.CodeType)]
    elif isinstance(member, property):
        inner = [member.fget, member.fset]  # type: ignore[list-item]
    elif isinstance(member, functools.cached_property):
        inner = [member.func]  # type: ignore[list-item]
    else:
        code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
        inner = [code] if isinstance(code, types.CodeType) else []
    for part in inner:
        yield from _codes(part)


def _start(step: dis.Instruction) -> tuple[Any, Any]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _only_reads(steps: list[dis.Instruction], at: int) -> bool:
    """Whether the attribute that step `at` loads is just indexed, measured or iterated."""
    # In `self.x[i].append(y)`, the steps that build on `self.x` all start where it starts.
    chain = [step for step in steps[at + 1 :] if _start(step) == _start(steps[at])]
    for step in chain:
        is_member = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if step.opname.startswith(("STORE_", "DELETE_")) and "FAST" not in step.opname:
            return False
        if is_member and step.argval not in _READING_MEMBERS:
            return False
    if steps[at + 1].opname in ("GET_ITER", "GET_YIELD_FROM_ITER", "LOAD_ATTR", "LOAD_METHOD"):
        return True
    if any(x.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or x.argrepr == "[]" for x in chain):
        return True
    # In `zip(self.x, self.y)`, nothing but arguments is loaded after the function.
    arguments = "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "PUSH_NULL"
    called = next(x for x in reversed(steps[:at]) if not x.opname.startswith(arguments))
    return called.opname == "LOAD_GLOBAL" and called.argval in _READING_FUNCTIONS


def read_only_attributes(kind: type) -> set[str]:
    """The attributes that methods read, and that none but the constructor can change."""
    read, changed = set(), set()
    for name, member in (x for base in kind.__mro__ for x in vars(base).items()):
        if isinstance(member, functools.cached_property):
            changed.add(name)
        if name.endswith("__") and name not in _WORKING_SPECIALS:
            continue
        for code in _codes(member):
            steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
            for at, step in enumerate(steps):
                if step.opname == "LOAD_ATTR" and _only_reads(steps, at):
                    read.add(step.argval)
                elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
                    changed.add(step.argval)
    return read - changed
