import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from embrax.nn.functional.recurrence import Weights, plain_sweep, sweep

STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 7, 2


def operands(seed):
    draw = np.random.default_rng(seed).standard_normal
    rows = 4 * HIDDEN
    weights = Weights(draw((rows, FEATURES)), draw((rows, HIDDEN)), draw(rows), draw(rows))
    return weights, draw((STEPS, BATCH, FEATURES)), (draw((BATCH, HIDDEN)), draw((BATCH, HIDDEN)))


def tuned(reverse, valid, args):
    return sweep("LSTM", *args, valid, reverse)


def plain(reverse, valid, args):
    output, state = plain_sweep("LSTM", reverse, args[1].dtype, *args, valid)
    return output if valid is None else jnp.where(valid[..., None], output, 0), state


def loss(form, args):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(form(args)))


def derivatives(form, args, direction):
    grad = jax.grad(functools.partial(loss, form))
    forward_over_reverse = jax.jvp(grad, (args,), (direction,))
    return (
        jax.jvp(form, (args,), (direction,)),
        forward_over_reverse,
        jax.vjp(grad, args)[1](direction),
    )


@pytest.mark.sampled
@pytest.mark.parametrize("reverse", [False, True])
def test_tuned_loop_equals_the_plain_one_in_values_and_derivatives(x64, reverse):
    valid = np.arange(STEPS)[:, None] < np.array([5, 2, 0]) if reverse else None
    forms = [
        jax.jit(functools.partial(derivatives, functools.partial(form, reverse, valid)))
        for form in (tuned, plain)
    ]
    weights, x, state = operands(0)
    broken = x.copy()
    broken[1, 1, 0] = np.nan
    for input in (x, np.zeros_like(x), x + 1e4, broken):
        actual, expected = (form((weights, input, state), operands(1)) for form in forms)
        chex.assert_trees_all_close(actual, expected, rtol=1e-8, atol=1e-8)
    assert np.isnan(actual[0][0][0]).any((0, 2)).tolist() == [False, True, False]


def loops(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "scan":
            yield str(eqn.params["jaxpr"])
        elif "branches" in eqn.params:
            yield from loops(eqn.params["branches"][0].jaxpr)
        elif "jaxpr" in eqn.params:
            yield from loops(getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"]))


def test_gradient_is_two_loops_of_one_product_each():
    grad = jax.grad(functools.partial(loss, functools.partial(tuned, False, None)))
    bodies = list(loops(jax.make_jaxpr(grad)(operands(0)).jaxpr))
    assert [body.count("dot_general") for body in bodies] == [1, 1]


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_tuned_loop_is_lowered_for_the_cpu_only(platform):
    traced = jax.jit(functools.partial(tuned, False, None)).trace(operands(0))
    joined_weight = f"tensor<{4 * HIDDEN}x{FEATURES + HIDDEN}xf32>"
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert (joined_weight in text) == (platform == "cpu")
