import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.kernels.rewrite.replay import run_rewritten
from tests.support import KEY, assert_close, examples, new_state, regress

rng = np.random.default_rng(0)
A, B, C, D = rng.normal(size=(4, 3, 3)).astype(np.float32)
D[1, 2] = np.nan


def first_axes(a, b):
    return jax.lax.dot_general(a, b, (((0,), (0,)), ((), ())))


@pytest.mark.parametrize(
    "parts",
    [
        lambda a, b, c, d: [first_axes(a, b), first_axes(c, d), first_axes(a, b)],
        lambda a, b, c, d: [first_axes(a[0], b)[None], first_axes(c[0], d)[None]],
        lambda a, b, c, d: [(a @ b).T[None], (c @ d).T[None]],
        lambda a, b, c, d: [a @ b, first_axes(c, d)],
        lambda a, b, c, d: [a[:1] @ b, c @ d],
        lambda a, b, c, d: [a.sum(0), d.sum(0)],
        lambda a, b, c, d: [a.sum(0), d.sum(1)],
        lambda a, b, c, d: [a.sum(0)[None], d[:2].sum(0)[None]],
        lambda a, b, c, d: [(a @ b).T, c.T, d],
    ],
)
def test_joined_results_are_those_of_the_single_operations(parts):
    def joined(*arrays):
        return jnp.concatenate(parts(*arrays))

    assert_close(run_rewritten(joined, A, B, C, D), joined(A, B, C, D))


def test_small_layers_share_one_product_for_their_weight_gradients_and_large_batches_do_not():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(6))).init(KEY)
    step, state = ex.make_train_step(regress), new_state(model)
    counts = [step.lower(state, examples(n)).as_text().count("dot_general") for n in (8, 2000)]
    assert counts == [6 + 5 + 1, 6 + 5 + 6]
    grads = jax.grad(regress)(model, examples(8))
    expected = jax.tree.map(lambda w, g: w - 0.1 * g, model, grads)
    assert_close(step(state, examples(8))[0].model, expected)
