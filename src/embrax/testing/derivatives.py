"""Checks of derivatives against finite differences, in float64.

`jax.test_util` picks the directions and takes the differences. The functions that it is given
only call compiled programs, so a further direction costs no compilation.
"""

import functools
import glob
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import test_util

from embrax.core.arrays import is_floating
from embrax.core.edit import freeze, unfreeze
from embrax.core.node import leaves
from embrax.testing.compare import NotApplicable, assert_close, is_close, require, to_host
from embrax.testing.compile import quick_jit
from embrax.testing.subject import Arrays, Subject

_TOLERANCE = 1e-6
# A long step may cross a kink and a short one drowns in rounding, but no step fits a wrong rule.
_STEPS = (1e-6, 1e-7, 1e-5, 1e-8)


def _require_variables(subject: Subject) -> None:
    if not subject.variables or not subject.cotangent:
        raise NotApplicable("there is nothing to differentiate")


def _floats(subject: Subject, point: Arrays) -> list[Any]:
    output = jax.tree.leaves(subject.forward({**subject.values, **point})["output"])
    return _finite([np.asarray(x) for x in output if is_floating(x)], subject)


def _finite(output: list[Any], subject: Subject) -> list[Any]:
    """Leaves out what has no derivative, such as the -inf of a masked logit."""
    given = [x for x in jax.tree.leaves(subject.result["output"]) if is_floating(x)]
    return [np.where(np.isinf(at), 0, x) for x, at in zip(output, given, strict=True)]


def _moved(point: Arrays, step: float) -> Arrays:
    rng = np.random.default_rng(2)
    return {name: np.asarray(x + step * rng.standard_normal(x.shape)) for name, x in point.items()}


def _smooth_point(fn: Callable[[Arrays], Any], point: Arrays) -> Arrays:
    """`point`, or a neighbour where the slopes on its two sides differ, as ReLU's do at 0."""
    step = 1e-8
    left, middle, right = (jax.tree.leaves(fn(_moved(point, s))) for s in (-step, 0, step))
    for a, b, c in zip(left, middle, right, strict=True):
        if np.any(np.abs(a - 2 * b + c) > 1e-3 * step * (1 + np.abs(b))):
            return _moved(point, 1e-2)
    return point


def _compare(check: Any, fn: Any, rule: Any, point: Arrays, what: str) -> None:
    # jax.test_util multiplies its tolerances by the size of what it compares.
    sizes = [x.size for x in jax.tree.leaves(fn(point))] if check is test_util.check_jvp else []
    tolerance = _TOLERANCE / max(1, *sizes, 1) ** 0.5
    errors = []
    for step in _STEPS:
        try:
            check(fn, rule, (point,), atol=tolerance, rtol=tolerance, eps=step)
        except AssertionError as error:
            errors.append(error)
        else:
            return
    raise AssertionError(f"{what} differs from finite differences.{errors[0]}")


def _check_reverse(fn: Callable[[Arrays], Any], pull: Any, point: Arrays, what: str) -> None:
    """Checks `pull(point, cotangent)` along each variable alone, and along all together."""
    point = _smooth_point(fn, point)

    def whole(part: Arrays) -> Any:
        return fn({**point, **part})

    def rule(part: Arrays) -> Any:
        def pull_part(cotangent: Any) -> tuple[Arrays]:
            gradients = pull({**point, **part}, cotangent)
            return ({name: np.asarray(gradients[name]) for name in part},)

        return whole(part), pull_part

    parts = {name: {name: x} for name, x in point.items()}
    if len(parts) > 1:
        parts["all inputs and parameters"] = point
    for name, part in parts.items():
        _compare(test_util.check_vjp, whole, rule, part, f"{what} with respect to {name}")


def _require_finite(gradients: Arrays, what: str) -> None:
    for name, value in gradients.items():
        require(np.isfinite(value).all(), f"{what} with respect to {name} is not finite.")


def check_gradients(subject: Subject) -> None:
    _require_variables(subject)

    def pull(point: Arrays, cotangent: Any) -> Any:
        return subject.backward(point, subject.values, _finite(cotangent, subject))[1]

    _require_finite(subject.gradients, "the gradient")
    _check_reverse(functools.partial(_floats, subject), pull, subject.variables, "the gradient")


def check_second_derivatives(subject: Subject) -> None:
    _require_variables(subject)
    cotangent = _finite(subject.cotangent, subject)

    def gradient(point: Arrays) -> Any:
        return to_host(subject.backward(point, subject.values, cotangent)[1])

    @quick_jit
    def curvature(point: Arrays, direction: Arrays, values: Arrays, cotangent: Any) -> Any:
        return jax.vjp(lambda x: subject.pull_back(x, values, cotangent)[1], point)[1](direction)[0]

    def pull(point: Arrays, direction: Arrays) -> Any:
        return curvature(point, direction, subject.values, cotangent)

    _require_finite(pull(subject.variables, subject.gradients), "the second derivative")
    _check_reverse(gradient, pull, subject.variables, "the second derivative")


def check_forward_mode(subject: Subject) -> None:
    _require_variables(subject)

    @quick_jit
    def push(point: Arrays, tangent: Arrays, values: Arrays) -> Any:
        return jax.jvp(lambda x: subject.floats(x, values), (point,), (tangent,))[1]

    def rule(points: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
        return fn(*points), _finite(to_host(push(*points, *tangents, subject.values)), subject)

    fn = functools.partial(_floats, subject)
    _compare(test_util.check_jvp, fn, rule, _smooth_point(fn, subject.variables), "jax.jvp")


def check_frozen_gradients(subject: Subject) -> None:
    held = [leaf for leaf in leaves(subject.model) if leaf.kind == "param"]
    weights = {leaf.path: subject.values[leaf.path] for leaf in held if is_floating(leaf.value)}
    if not weights or not subject.cotangent:
        raise NotApplicable("there are no parameters")
    frozen = subject.having(model=freeze(subject.model, *map(glob.escape, weights)))
    gradients = quick_jit(lambda *args: frozen.pull_back(*args)[1])
    for path, value in gradients(weights, subject.values, subject.cotangent).items():
        require(is_close(value, np.zeros(value.shape)), f"{path} has a gradient though frozen.")
    # A derivative rule meets symbolic zeros when only some of its arguments vary.
    for path in dict.fromkeys((next(iter(weights)), next(reversed(weights)))):
        alone = subject.having(model=unfreeze(frozen.model, glob.escape(path)))
        jax.eval_shape(alone.pull_back, {path: weights[path]}, subject.values, subject.cotangent)


def check_donation(subject: Subject) -> None:
    donating = quick_jit(functools.partial(subject.pull_back), donate_argnums=0)
    variables = jax.device_put(to_host(subject.variables))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        result = donating(variables, subject.values, subject.cotangent)
    expected = subject.backward(subject.variables, subject.values, subject.cotangent)
    assert_close(result, expected, "donation changes the output or the gradient")
