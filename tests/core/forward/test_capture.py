import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close, batchnorm_net

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def stacked(remat=False, dropout=0.0):
    blocks = (nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4))
    return nn.ModuleDict({"blocks": nn.Stack(blocks, remat=remat)}).init(KEY).blocks


def by_hand(model):
    outputs, x = {}, X
    for index, block in enumerate(model):
        outputs[f"{index}.0"] = block[0](x)
        x = outputs[str(index)] = jnp.tanh(outputs[f"{index}.0"])
    return x, outputs


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(
    ("patterns", "paths"),
    [(["*"], ["0", "1", "2", "3"]), (["1.0", "1"], ["1.0", "1"]), (["[03].0"], ["0.0", "3.0"])],
)
def test_outputs_in_a_stack_are_captured_under_jit_and_grad(remat, patterns, paths):
    def expected(model):
        output, inner = by_hand(model)
        return output, {path: inner[path] for path in paths}

    def with_gradient(fn):
        def loss(model):
            found = fn(model)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(found)), found

        return jax.jit(jax.grad(loss, has_aux=True))(stacked(remat))

    found = with_gradient(lambda model: ex.capture(model, *patterns)(X))
    assert set(found[1][1]) == set(paths)
    assert_close(found, with_gradient(expected))


def test_capturing_in_a_loss_keeps_masks_and_statistics():
    model = batchnorm_net(0.5)
    plain = ex.apply(model, X, rng=KEY)
    (output, inner), after = ex.apply(model, rng=KEY, method=lambda m: ex.capture(m, "2")(X))
    assert_close((output, after), plain)
    assert_close(model[3](inner["2"]), output)


class Twice(ex.Module):
    act: nn.Tanh
    unused: nn.ReLU

    def __call__(self, x, loop=False):
        if loop:
            return ex.scan(lambda x, _: (self.act(x), None), x, length=2)[0]
        return self.act(self.act(x))


def test_each_call_of_a_module_is_kept():
    _, inner = ex.capture(Twice(nn.Tanh(), nn.ReLU()), "act")(X)
    assert_close(inner, {"act": np.tanh(X), "act#2": np.tanh(np.tanh(X))})


@pytest.mark.parametrize(
    ("pattern", "loop", "message"),
    [
        ("akt", False, "nearest paths are: act"),
        ("unused", False, "never calls"),
        ("act", True, "inside a loop"),
    ],
)
def test_what_cannot_be_captured_is_refused(pattern, loop, message):
    with pytest.raises(ex.ConfigError, match=message):
        ex.capture(Twice(nn.Tanh(), nn.ReLU()), pattern)(X, loop)


def tied():
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), nn.Linear(3, 3)).init(KEY)
    return ex.tie(model, "1.weight", to="0.0.weight")


def test_modules_are_whole_on_their_own():
    found = ex.modules(tied())
    assert list(found) == ["", "0", "0.0", "0.1", "1"]
    assert_close(found["1"](X), X @ found["0.0"].weight.T + found["1"].bias)


def test_modules_are_mapped_children_first_and_ties_last_while_they_can():
    order, model = [], tied()

    def swap(path, module):
        order.append(path)
        return nn.Tanh() if isinstance(module, nn.ReLU) else module

    mapped = ex.map_modules(model, swap)
    assert order == ["0.0", "0.1", "0", "1", ""]
    assert_close(mapped(X), model[1](np.tanh(model[0][0](X))))
    assert list(ex.params(mapped)) == list(ex.params(ex.replace(model, {"1": model[1]})))
    assert "1.weight" not in ex.params(mapped)
    fresh = ex.map_modules(model, lambda path, x: nn.Linear(3, 2) if path == "1" else x).init(KEY)
    assert ex.params(fresh)["1.weight"].shape == (2, 3)
    with pytest.raises(ex.ConfigError, match=r"NoneType for 0\.0"):
        ex.map_modules(model, lambda *_: None)


def test_a_gradient_penalty_keeps_masks_and_statistics():
    def penalty(model, x):
        scores, pull_back = ex.vjp(model, x)
        return (pull_back(jnp.ones_like(scores) * jnp.arange(5)[:, None])[0] ** 2).sum()

    def by_apply(model):
        scores, pull_back, after = jax.vjp(lambda x: ex.apply(model, x, rng=KEY), X, has_aux=True)
        return (pull_back(jnp.ones_like(scores) * jnp.arange(5)[:, None])[0] ** 2).sum(), after

    def lifted(model):
        return ex.apply(model, X, rng=KEY, method=penalty)

    found, expected = (
        jax.jit(ex.value_and_grad(f, True))(batchnorm_net(0.5)) for f in (lifted, by_apply)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("remat", [False, True])
def test_the_gradient_of_an_addition_is_that_of_the_activation(remat):
    model, shift = stacked(remat), jnp.arange(3.0)

    def through_capture(addition):
        output, inner = ex.capture(model, add={"1.0": addition})(X)
        return output.sum(), inner["1.0"]

    def of_activation(activation):
        return model[3](model[2](jnp.tanh(activation))).sum()

    grads, activation = jax.jit(jax.grad(through_capture, has_aux=True))(shift + 0 * X)
    assert_close(activation, by_hand(model)[1]["1.0"] + shift)
    assert_close(grads, jax.jit(jax.grad(of_activation))(activation))


def test_an_addition_goes_to_one_call_or_to_one_part_of_an_output():
    output, _ = ex.capture(Twice(nn.Tanh(), nn.ReLU()), add={"act#2": 1.0})(X)
    assert_close(output, np.tanh(np.tanh(X)) + 1)
    pair = nn.Sequential(nn.Sequential(lambda x: (x, -x)))
    assert_close(ex.capture(pair, add={"0": (None, X)})(X)[0], (X, 0 * X))
    with pytest.raises(ex.ConfigError, match="structure of the output"):
        ex.capture(pair, add={"0": X})(X)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        ({"a*": 0.0}, "whole paths.*nearest paths are: act"),
        ({"act#3": 0.0}, r"calls of that module are \['act', 'act#2'\]"),
        ({"act": np.ones((2, 5, 3))}, r"\(2, 5, 3\), which does not broadcast to the output's"),
        ({"act": (X, X)}, "structure of the output"),
        (X, "dict of path to array"),
    ],
)
def test_an_addition_that_does_not_fit_is_refused(add, message):
    with pytest.raises(ex.EmbraxError, match=message):
        ex.capture(Twice(nn.Tanh(), nn.ReLU()), add=add)(X)


def score(output):
    return (jnp.sin(output) * jnp.arange(5)[:, None]).sum()


def inside_and_by_apply(model):
    """Each derivative as a loss takes it, and by JAX's transform around `apply`."""

    def applied(model, x):
        output, after = ex.apply(model, x, rng=KEY)
        return score(output), after

    def forward_mode():
        *results, after = jax.jvp(lambda x: applied(model, x), (X,), (X,), has_aux=True)
        return results, after

    def with_value():
        (value, after), grads = jax.value_and_grad(applied, has_aux=True)(model, X)
        return (value, ex.params(grads)), after

    return {
        "jvp": (lambda m: ex.jvp(lambda x: score(m(x)), (X,), (X,)), forward_mode),
        "weights": (ex.value_and_grad(lambda m: score(m(X))), with_value),
        "input": (
            lambda m: ex.grad(lambda x: score(m(x)))(X),
            lambda: jax.grad(applied, 1, has_aux=True)(model, X),
        ),
    }


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["weights", "input", "jvp"])
def test_a_derivative_inside_a_loss_keeps_masks_and_statistics(kind):
    def penalty(model, is_inside):
        inside, by_apply = inside_and_by_apply(model)[kind]
        found, after = ex.apply(model, rng=KEY, method=inside) if is_inside else by_apply()
        return sum((x**2).sum() for x in jax.tree.leaves(found)), (found, after)

    both = jax.jit(jax.grad(penalty, has_aux=True), static_argnums=1)
    found, expected = (both(batchnorm_net(0.5), is_inside) for is_inside in (True, False))
    assert found[1][1][1].num_batches_tracked == 1
    assert_close(found, expected, 1e-4)
