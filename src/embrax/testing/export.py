"""Checks that `jax.export` takes a module with symbolic sizes."""

import collections
import itertools
from typing import Any, TypeAlias

import jax

from embrax.testing.compare import assert_close
from embrax.testing.compile import quick_jit
from embrax.testing.subject import Subject

Axis: TypeAlias = tuple[str, int]
"""The name of one of the call's arrays, and an axis of it."""

_MOST_TRIES = 64


def _types(subject: Subject, sizes: dict[Axis, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(
            [sizes.get((name, i), n) for i, n in enumerate(x.shape)], x.dtype
        )
        for name, x in subject.values.items()
    }


def _takes(subject: Subject, sizes: dict[Axis, int]) -> bool:
    try:
        jax.eval_shape(subject.run, _types(subject, sizes))
    except Exception:  # A module may refuse a size in any way, as by `assert`.
        return False
    return True


def free_axes(subject: Subject) -> dict[Axis, str]:
    """A name for each axis that the module takes at any size. Those that go together share one."""
    by_size = collections.defaultdict(list)
    for name in subject.arguments:
        for axis, size in enumerate(subject.values[name].shape):
            by_size[size].append((name, axis))
    by_size.pop(0, None)
    names: dict[Axis, str] = {}
    for size, axes in by_size.items():
        groups = (x for n in range(len(axes)) for x in itertools.combinations(axes, n + 1))
        for group in [*itertools.islice(groups, _MOST_TRIES), tuple(axes)]:
            # Two neighbouring sizes, since a module may take the multiples of some number only.
            if names.keys().isdisjoint(group) and all(
                _takes(subject, dict.fromkeys(group, size + more)) for more in (1, 2)
            ):
                names |= dict.fromkeys(group, f"n{len(names)}")
    return names


def check_export(subject: Subject) -> None:
    scope = jax.export.SymbolicScope()
    sizes = {
        axis: jax.export.symbolic_shape(name, scope=scope)[0]
        for axis, name in free_axes(subject).items()
    }
    flat = jax.jit(lambda values: jax.tree.leaves(subject.run(values)))
    exported = jax.export.export(flat)(_types(subject, sizes))
    result = quick_jit(exported.call)(subject.values)
    assert_close(result, subject.result, "jax.export with symbolic sizes differs from jax.jit")
