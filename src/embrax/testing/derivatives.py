"""Checks of derivatives, in float64.

Each compiles one program at most, so that a further direction costs only a few calls.
"""

import functools
import glob
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from embrax.core.arrays import is_floating
from embrax.core.edit.edit import freeze, unfreeze
from embrax.core.node import leaves
from embrax.testing.compare import NotApplicable, assert_close, is_close, require, to_host
from embrax.testing.compile import quick_jit
from embrax.testing.differences import check_slope, flat, random_direction
from embrax.testing.subject import Arrays, Subject


def _require_variables(subject: Subject) -> None:
    if not subject.variables or not subject.cotangent:
        raise NotApplicable("there is nothing to differentiate")


def _output(subject: Subject, point: Arrays) -> Any:
    """The floating outputs as a vector, with 0 for an infinity such as a masked logit."""
    output = jax.tree.leaves(subject.forward({**subject.values, **point})["output"])
    vector = flat([x for x in output if is_floating(x)])
    return np.where(np.isinf(vector), 0, vector)


def _check_reverse(
    subject: Subject,
    fn: Callable[[Arrays], Any],
    weights: Any,
    gradient: Callable[[Arrays], Arrays],
    what: str,
) -> None:
    """Checks the gradient of `weights @ fn` along each variable alone, and along all together."""
    start = subject.variables
    found = gradient(start)
    for name, value in found.items():
        require(np.isfinite(np.asarray(value)).all(), f"{what} for {name} is not finite.")

    def slope(point: Arrays, direction: Arrays) -> float:
        return float(flat(found if point is start else gradient(point)) @ flat(direction))

    for name in start:
        check_slope(fn, weights, slope, start, [name], f"{what} for {name}")
    if len(start) > 1:
        check_slope(fn, weights, slope, start, start, f"{what} for all inputs and parameters")


def _gradient(subject: Subject, point: Arrays) -> Any:
    return subject.backward(point, subject.values, subject.cotangent)[1]


def check_gradients(subject: Subject) -> None:
    _require_variables(subject)
    output, gradient = (functools.partial(fn, subject) for fn in (_output, _gradient))
    _check_reverse(subject, output, flat(subject.cotangent), gradient, "the gradient")


def check_second_derivatives(subject: Subject) -> None:
    _require_variables(subject)
    weights = random_direction(subject.variables, subject.variables, np.random.default_rng(3))

    def curvature(point: Arrays, weights: Arrays, values: Arrays, cotangent: Any) -> Any:
        return jax.vjp(lambda x: subject.pull_back(x, values, cotangent)[1], point)[1](weights)[0]

    compiled = quick_jit(curvature)
    _check_reverse(
        subject,
        lambda point: flat(_gradient(subject, point)),
        flat(weights),
        lambda point: compiled(point, weights, subject.values, subject.cotangent),
        "the second derivative",
    )


def check_forward_mode(subject: Subject) -> None:
    _require_variables(subject)
    push = quick_jit(
        lambda point, tangent, values: jax.jvp(
            lambda x: subject.floats(x, values), (point,), (tangent,)
        )[1]
    )
    weights, start = flat(subject.cotangent), subject.variables

    def slope(point: Arrays, direction: Arrays) -> float:
        tangent = flat(push(point, direction, subject.values))
        return float(weights @ np.where(weights == 0, 0, tangent))

    check_slope(functools.partial(_output, subject), weights, slope, start, start, "jax.jvp")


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
