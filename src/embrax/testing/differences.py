"""Holding a derivative to finite differences, without mistaking a kink for a wrong rule."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax import test_util

from embrax.testing.subject import Arrays

_RELATIVE, _ABSOLUTE = 1e-6, 1e-7
# A long step may cross a kink and a short one drowns in rounding, but no step fits a wrong rule.
_STEPS = (1e-6, 1e-5, 1e-7, 1e-8)
_POINTS = 5


def flat(tree: Any) -> Any:
    """All the values of a pytree, in one vector."""
    return np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(tree))])


def random_direction(point: Arrays, names: Collection[str], rng: np.random.Generator) -> Arrays:
    return {
        name: rng.standard_normal(x.shape) if name in names else np.zeros(x.shape)
        for name, x in point.items()
    }


def _moved(point: Arrays, direction: Arrays, distance: Any) -> Arrays:
    return {name: np.asarray(x + distance * direction[name]) for name, x in point.items()}


def _mismatch(
    line: Callable[[Any], Any], weights: Any, slope: float
) -> tuple[AssertionError | None, bool]:
    """How `slope` differs from that of `weights @ line(t)` at 0, and whether a kink may be why."""
    start = line(0.0)
    size = max(1.0, float(np.linalg.norm(start)))

    def height(t: Any) -> Any:
        return np.asarray(weights @ (line(t) - start) if t else 0.0)

    def rule(primals: Any, tangents: Any) -> Any:
        return height(*primals), np.asarray(slope * tangents[0])

    errors = []
    for step in _STEPS:
        try:
            test_util.check_jvp(height, rule, (np.zeros(()),), _ABSOLUTE * size, _RELATIVE, step)
        except AssertionError as error:
            errors.append(error)
        else:
            return None, False
    step = 4 * min(_STEPS)
    bend = np.linalg.norm(line(step) - 2 * start + line(-step)) / step
    return errors[0], bool(bend > _ABSOLUTE * size)


def check_slope(
    fn: Callable[[Arrays], Any],
    weights: Any,
    slope: Callable[[Arrays, Arrays], float],
    point: Arrays,
    names: Collection[str],
    what: str,
) -> None:
    """Checks that `slope(point, direction)` is the derivative of `weights @ fn(point)`.

    The direction is random in the variables `names`. Where `fn` has a kink, as ReLU has at 0,
    differences say nothing, and a point nearby is taken.
    """
    rng = np.random.default_rng(2)
    for _ in range(_POINTS):
        direction = random_direction(point, names, rng)
        line = functools.partial(_along, fn, point, direction)
        error, is_kink = _mismatch(line, weights, slope(point, direction))
        if error is None:
            return
        if not is_kink:
            break
        point = _moved(point, direction, 1e-2)
    raise AssertionError(f"{what} differs from finite differences.{error}")


def _along(fn: Callable[[Arrays], Any], point: Arrays, direction: Arrays, t: Any) -> Any:
    return fn(_moved(point, direction, t))
