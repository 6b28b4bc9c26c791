import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close

WIDE = 32


def wide_block():
    return nn.Sequential(nn.Linear(2, WIDE), nn.GELU(), nn.Linear(WIDE, 2))


class Recomputed(ex.Module):
    block: ex.Module

    def __call__(self, x):
        return ex.remat(self.block)(x)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: nn.Stack(wide_block() for _ in range(3)), 1),
        (lambda: nn.Stack((wide_block() for _ in range(3)), remat=True), 0),
        (lambda: nn.Stack(Recomputed(wide_block()) for _ in range(3)), 0),
    ],
    ids=["plain", "remat", "remat inside"],
)
def test_the_wide_activations_that_a_stack_stores(build, expected):
    _, backward = jax.vjp(lambda model: model(jnp.ones((5, 2))), build().init(KEY))
    assert [x.shape for x in jax.tree.leaves(backward)].count((3, 5, WIDE)) == expected


def test_a_custom_gradient_in_a_stack_may_have_effects():
    @jax.custom_vjp
    def watched(x):
        return x

    def forward(x):
        io_callback(lambda x: None, None, x)
        return x, None

    watched.defvjp(forward, lambda _, g: (g,))

    def gradient(container):
        model = container([nn.Sequential(nn.Linear(2, 2), watched) for _ in range(3)]).init(KEY)
        return ex.grad(lambda model: model(jnp.ones(2)).sum())(model)

    assert_close(gradient(nn.Stack), gradient(lambda blocks: nn.Sequential(*blocks)))


class Block(ex.Module):
    linear: nn.Linear
    forward: object

    def __call__(self, x, *args):
        return self.forward(self.linear, x, *args)


def stack_of(forward):
    return nn.Stack(Block(nn.Linear(2, 2), forward) for _ in range(3)).init(KEY)


def in_turn(model, x, *args):
    for block in model:
        x = block(x, *args)
    return x


@pytest.mark.parametrize(
    ("forward", "argument"),
    [
        (lambda linear, x, skips: linear(x) + skips.pop(), [1.0, 2.0, 3.0]),
        (lambda linear, x, cache: cache.update(last=linear(x)) or x, {"last": jnp.ones(2)}),
    ],
)
def test_a_stack_refuses_a_block_that_changes_an_argument(forward, argument):
    with pytest.raises(ex.ConfigError, match="Block changes one of its arguments in place"):
        stack_of(forward)(jnp.ones(2), argument.copy())


def test_each_block_of_a_stack_takes_its_own_item_from_an_iterator():
    model, x = stack_of(lambda linear, x, skips: linear(x) + next(skips)), jnp.ones(2)
    assert_close(model(x, iter([1, 2, 3])), in_turn(model, x, iter([1, 2, 3])))


def test_settings_and_functions_as_arguments_keep_the_scan():
    model = stack_of(lambda linear, x, *_: linear(x))
    settings = True, 0.5, "same", None, jnp.float16, jax.nn.relu, jax.nn.gelu, jnp.tanh, jnp.add
    assert "scan" in str(jax.make_jaxpr(lambda x: model(x, *settings))(jnp.ones(2)))


def test_python_values_pass_through_a_stack():
    model = stack_of(lambda linear, x: (linear(x[0]) * len(x[1]), x[1] + "a"))
    (found, name), (expected, _) = model((jnp.ones(2), "a")), in_turn(model, (jnp.ones(2), "a"))
    assert name == "aaaa"
    assert_close(found, expected)


def test_a_weakly_typed_input_is_promoted_as_in_a_list():
    model = stack_of(lambda linear, x: (x * linear.bias.astype("float16")).astype("float32"))
    x = jnp.full(2, 1.111)
    assert jnp.allclose(model(x), in_turn(model, x), rtol=1e-6, atol=0)


def test_a_stack_of_named_blocks_can_be_sliced():
    model = nn.Stack({name: nn.Linear(2, 2) for name in "ab"})
    assert list(ex.params(model[1:].init(KEY))) == ["b.weight", "b.bias"]
