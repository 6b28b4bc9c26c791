import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close, examples, new_state, regress, run_steps

X = examples(8)["x"]


def blocks(count=4):
    # A bias right before the norm has only rounding error for a gradient, which LARS scales up.
    return [nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.BatchNorm1d(3)) for _ in range(count)]


@pytest.mark.sampled
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("strategy", [None, ex.Synchronous(), ex.Synchronous(engine="pmap")])
def test_a_stack_trains_as_a_list_of_its_blocks_does(remat, strategy):
    def trained(model):
        state = new_state(ex.freeze(model, "0").init(KEY), optax.lars(1.0))
        step = ex.make_train_step(regress, strategy)
        return ex.to_record(run_steps(step, state, [examples(8)] * 2)[0].model)

    stacked, listed = trained(nn.Stack(blocks(), remat=remat)), trained(nn.Sequential(*blocks()))
    assert list(stacked) == list(listed)
    assert_close(stacked, listed)


def test_the_forward_program_does_not_grow_with_depth():
    def products(count):
        model = nn.Stack(blocks(count)).init(KEY).eval()
        return str(jax.make_jaxpr(model)(X)).count("dot_general")

    assert products(2) == products(20) == 1


def test_each_block_draws_its_own_mask():
    output, _ = ex.apply(nn.Stack(nn.Dropout() for _ in range(3)), jnp.ones(4000), rng=KEY)
    assert abs((output != 0).mean() - 1 / 8) < 0.03


def test_blocks_that_differ_or_change_the_type_still_run_in_order():
    def layers():
        return [nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)]

    x = X.astype(np.float16)
    assert_close(nn.Stack(layers()).init(KEY)(x), nn.Sequential(*layers()).init(KEY)(x))


def test_further_arguments_reach_every_block():
    class Add(ex.Module):
        def __call__(self, x, y, *, times):
            return x + times * y

    assert nn.Stack([Add(), Add(), Add()])(jnp.array(1.0), jnp.array(2.0), times=10) == 61


def test_errors_name_a_block():
    with pytest.raises(ex.ShapeError, match=r"0\.0 \(Linear\) takes 3"):
        ex.apply(nn.Stack(blocks()).init(KEY), jnp.ones((2, 5)))
    with pytest.raises(ex.ConfigError, match="no values yet"):
        nn.Stack(blocks()).eval()(X)


def test_the_backward_pass_keeps_products_but_nothing_elementwise():
    model = nn.Stack(nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Linear(5, 3)) for _ in range(4))
    _, pull_back = jax.vjp(lambda m: m(X), model.init(KEY))
    assert [x.shape for x in jax.tree.leaves(pull_back)].count((4, 8, 5)) == 1


def test_a_block_with_a_side_effect_has_a_gradient_and_runs_once():
    class Noisy(ex.Module):
        def __call__(self, x):
            return x * io_callback(draw, np.float32(0), jax.lax.stop_gradient(x), ordered=True)

    def draw(_):
        return np.float32(next(factors))

    factors = iter([3, 5, 7])
    assert jax.grad(nn.Stack([Noisy(), Noisy()]))(jnp.array(2.0)) == 15
    assert list(factors) == [7]


class Remembering(ex.Module):
    linear: nn.Linear

    def __call__(self, x, item, gain=1):
        return jnp.tanh(self.linear(x) + gain * item["bias"]), {"seen": x}


@pytest.mark.parametrize("width", [3, 160])
@pytest.mark.parametrize("remat", [False, True])
def test_scan_gives_each_block_its_slice_and_stacks_what_they_return(width, remat):
    model = nn.Stack((Remembering(nn.Linear(width, width)) for _ in range(5)), remat=remat)
    model, biases = ex.freeze(model, "0").init(KEY), jax.random.normal(KEY, (5, width))

    def in_turn(model, x, per_layer, gain):
        seen = []
        for block, bias in zip(model, per_layer["bias"], strict=True):
            x, out = block(x, {"bias": bias}, gain)
            seen.append(out["seen"])
        return x, {"seen": jnp.stack(seen)}

    def measure(run):
        def output(model, biases):
            return run(model, jnp.ones(width), {"bias": biases}, 2)

        result, pull = jax.vjp(output, model, biases)
        return output(model, biases), pull(result)

    assert_close(*jax.jit(lambda: (measure(nn.Stack.scan), measure(in_turn)))(), 1e-4)


def test_scan_refuses_a_wrong_leading_axis_and_a_block_without_an_output():
    model = nn.Stack(nn.Bilinear(3, 3, 3) for _ in range(2)).init(KEY)
    with pytest.raises(ex.ShapeError, match=r"leading axis of 2.*\(3, 3\)"):
        model.scan(jnp.ones(3), jnp.ones((3, 3)))
    with pytest.raises(ex.ConfigError, match=r"pair \(x, out\), but Bilinear"):
        model.scan(jnp.ones(3), jnp.ones((2, 3)))
