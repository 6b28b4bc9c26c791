"""The values that a function reads from outside itself, which a trace would freeze."""

import dis
import functools
import inspect
import numbers
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from embrax.core.node import Node, modules

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(file).parents[up]) for file, up in ((__file__, 2), (jax.__file__, 0))),
)
_PLAIN = numbers.Number, np.generic, str, bytes, type(None)
_MOST_ITEMS, _MOST_VALUES, _MOST_BYTES = 32, 500, 1 << 16

_Reader = Callable[[], Any]


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes_in(inner)


def _is_the_users(function: Any) -> bool:
    return inspect.isfunction(function) and not function.__code__.co_filename.startswith(_INSTALLED)


def _is_installed_module(value: Any) -> bool:
    return inspect.ismodule(value) and (vars(value).get("__file__") or _INSTALLED[0]).startswith(
        _INSTALLED
    )


def _mark(value: Any) -> Any:
    """What a value is compared by, beside its identity."""
    if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES and not value.dtype.hasobject:
        return value.shape, value.tobytes()
    return (type(value), value) if isinstance(value, _PLAIN) else None


def _attribute(own: Any, inherited: Any, name: str) -> Any:
    return own[name] if name in own else inherited.get(name)


def _read(reader: _Reader) -> Any:
    try:
        return reader()
    except (LookupError, ValueError):  # It was deleted, or is not assigned yet.
        return None


def code_of(model: Node) -> list[Any]:
    """The `__call__` of each class in a model."""
    return [
        vars(x).get("__call__")
        for x in {y for _, node in modules(model) for y in type(node).__mro__}
    ]


class ClosedOver:
    """The variables that some functions of the user's can read, with their values as of now.

    Of an object or a large dict, only those attributes and keys count that the code names.
    """

    def __init__(self, functions: Iterable[Any]) -> None:
        self._names: set[str] = {"__call__"}
        self._watched: dict[tuple[int, Any], tuple[str, _Reader, Any, Any]] = {}
        reached = {id(x): x for x in functions}
        # A name that one function uses may open an object that was reached before it.
        for _ in range(8):
            for holder in list(reached.values()):
                for name, reader in self._variables_of(holder):
                    if (id(holder), name) not in self._watched and len(reached) < _MOST_VALUES:
                        value = _read(reader)
                        self._watched[id(holder), name] = str(name), reader, value, _mark(value)
                        reached[id(value)] = value

    def _variables_of(self, holder: Any) -> Iterator[tuple[Any, _Reader]]:
        if isinstance(holder, (*_PLAIN, Node, np.ndarray, jax.Array)):
            return
        if _is_the_users(holder):
            for code in _codes_in(holder.__code__):
                self._names |= {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
                for name in (x.argval for x in _operations(code) if x.opname == "LOAD_GLOBAL"):
                    yield name, functools.partial(holder.__globals__.get, name)
            for name, cell in zip(
                holder.__code__.co_freevars, holder.__closure__ or (), strict=True
            ):
                yield name, functools.partial(getattr, cell, "cell_contents")
            yield "__defaults__", lambda: holder.__defaults__
        elif isinstance(holder, functools.partial | types.MethodType | types.FunctionType):
            for name in ("func", "args", "keywords", "__self__", "__func__", "__wrapped__"):
                if hasattr(holder, name):
                    yield name, functools.partial(getattr, holder, name)
        elif isinstance(holder, dict | list | tuple):
            keys = holder if isinstance(holder, dict) else range(len(holder))
            for key in keys if len(holder) <= _MOST_ITEMS else self._names & set(keys):
                yield key, functools.partial(holder.__getitem__, key)
        elif not _is_installed_module(holder):
            own = getattr(holder, "__dict__", {})
            for table in (own, *map(vars, type(holder).__mro__[:-1])):
                for name in (self._names | {"__wrapped__"}) & table.keys():
                    if not inspect.isroutine(table[name]) or _is_the_users(table[name]):
                        yield name, functools.partial(_attribute, own, table, name)

    def changed(self) -> str | None:
        """The name of a variable that has another value now."""
        for name, reader, old, mark in self._watched.values():
            if (now := _read(reader)) is old and (mark is None or type(now) is mark[0]):
                continue  # Only an array can change in place.
            if mark is None or _mark(now) != mark:
                return name
        return None


@functools.cache
def _operations(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
