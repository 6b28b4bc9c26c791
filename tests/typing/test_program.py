"""What `program.py` tells a type checker is also what happens."""

import inspect
import types
import typing

import jax
import jax.numpy as jnp
import pytest

from tests.typing import program

CORRECT = [name for name in vars(program) if name.startswith("a_")]


def is_of(value, kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return any(is_of(value, part) for part in parts)
    if origin is tuple:
        is_alike = isinstance(value, tuple) and len(value) == len(parts)
        return is_alike and all(map(is_of, value, parts))
    return isinstance(value, origin or kind)


@pytest.mark.parametrize("name", CORRECT)
def test_each_asserted_type_is_the_type_at_run_time(name, monkeypatch, tmp_path):
    seen = []

    def note(value, kind):
        seen.append((value, kind))
        return value

    monkeypatch.setattr(program, "assert_type", note)
    function = getattr(program, name)
    given = {
        "key": jax.random.key(0),
        "x": jnp.ones((3, 4)),
        "folder": tmp_path,
        "reduction": "sum",
    }
    function(*(given[name] for name in inspect.signature(function).parameters))
    assert seen
    assert [(type(value), kind) for value, kind in seen if not is_of(value, kind)] == []
