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
