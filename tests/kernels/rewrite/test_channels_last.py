import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import embrax as ex
from embrax import nn
from embrax.kernels.rewrite.replay import run_rewritten
from embrax.nn import functional as F
from tests.support import KEY, assert_close, classify, new_state


def some_axis(x, rng):
    return int(rng.integers(x.ndim))


def sliced(x, rng):
    starts = [rng.integers(size) // 2 for size in x.shape]
    return lax.slice(x, starts, x.shape, rng.integers(1, 3, x.ndim).tolist())


def reshaped(x, rng):
    factors = [p for size in x.shape for p in ([2, size // 2] if size % 2 == 0 else [size])]
    parts = np.split(factors, np.flatnonzero(rng.random(len(factors) - 1) < 0.6) + 1)
    return x.reshape([int(part.prod()) for part in parts])


def broadcast(x, rng):
    axis = some_axis(x, rng)
    return jnp.repeat(x, 2, axis) if x.ndim > 4 else jnp.expand_dims(x, axis) + jnp.zeros(1)


def reduced(x, rng):
    reduce = [jnp.sum, jnp.max, jnp.min][rng.integers(3)]
    return reduce(x, some_axis(x, rng), keepdims=x.ndim < 3)


OPERATIONS = [
    sliced,
    reshaped,
    broadcast,
    reduced,
    lambda x, rng: x.transpose(rng.permutation(x.ndim)),
    lambda x, rng: x * rng.normal(size=[size if rng.random() < 0.5 else 1 for size in x.shape]),
    lambda x, rng: jnp.where(x > 0, jnp.tanh(x), x - x.mean(some_axis(x, rng), keepdims=True)),
    lambda x, rng: lax.pad(x, 0.5, [(*row,) for row in rng.integers(0, 2, (x.ndim, 3))]),
    lambda x, rng: jnp.concatenate([x, jnp.sin(x)], some_axis(x, rng)),
    lambda x, rng: jnp.array_split(jnp.tile(x, 2), 2, some_axis(x, rng))[0],
    lambda x, rng: jnp.stack([x, x**2], rng.integers(x.ndim + 1)),
    lambda x, rng: jnp.unstack(x[None] if x.ndim < 2 else x, axis=some_axis(x, rng))[-1],
    lambda x, rng: jnp.cumsum(jnp.flip(x, some_axis(x, rng)), some_axis(x, rng)),
    lambda x, rng: jax.checkpoint(jax.nn.softplus)(x),
    lambda x, rng: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    lambda x, rng: lax.platform_dependent(x, cuda=jnp.sin, cpu=jnp.cos, default=jnp.tanh),
]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_any_program_gives_its_own_values_and_gradients(seed):
    def loss(x, w):
        rng = np.random.default_rng(seed)
        x = lax.conv(x, w, (1, 1), "SAME")
        for index in rng.integers(len(OPERATIONS), size=4):
            x = OPERATIONS[index](x, rng)
        return (x * rng.normal(size=x.shape)).sum(), x

    # Equal sizes, so that a mistaken axis gives wrong values and not an error.
    rng, both = np.random.default_rng(seed), jax.grad(loss, (0, 1), has_aux=True)
    args = rng.normal(size=(4, 4, 4, 4)), rng.normal(size=(4, 4, 3, 3)) / 6
    with jax.enable_x64():
        found, expected = jax.jit(lambda *x: (run_rewritten(both, *x), both(*x)))(*args)
    assert_close(found, expected, 1e-10)


def image_net():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 8, 3, stride=2, padding=2, groups=4),
        nn.Dropout2d(0.25),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(8, 4, 2, stride=2, groups=2),
        nn.GroupNorm(2, 4),
        nn.Stack(nn.Conv2d(4, 4, 1) for _ in range(2)),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    ).init(KEY)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": ex.Synchronous(), "accumulate": 2},
        {"strategy": ex.Synchronous(engine="jit")},
    ],
    ids=["alone", "pmap", "jit"],
)
def test_a_step_equals_the_same_step_under_a_transform_which_is_not_rewritten(options):
    rng, step = np.random.default_rng(0), ex.make_train_step(classify, **options)
    batch = {"x": rng.normal(size=(8, 2, 6, 6)).astype(np.float32), "y": rng.integers(0, 3, 8)}
    state = new_state(image_net())
    (tuned, metrics), (plain, expected) = step(state, batch), jax.jit(step)(state, batch)
    assert_close((tuned.model, metrics), (plain.model, expected))


def test_the_compiled_step_holds_no_channels_first_activation():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 2, 3),
    )
    step = ex.make_train_step(lambda model, x: model(x).mean())
    args = new_state(model.init(KEY)), np.ones((5, 3, 8, 8), np.float32)
    assert "f32[5,4,8,8]" in jax.jit(step).lower(*args).compile().as_text()
    assert "f32[5,4,8,8]" not in step.lower(*args).compile().as_text()


def test_nan_reaches_the_same_places():
    def run(x, w):
        return jax.vjp(lambda *a: F.max_pool2d(F.relu(F.conv2d(*a)), 2), x, w)[1](x[..., :2, :2])

    x = np.random.default_rng(0).normal(size=(2, 2, 6, 6)).astype(np.float32)
    x[0, 0, 0, 0], w = np.nan, x[..., 1:4, 1:4].copy()
    expected = run(x, w)
    assert 0 < np.isnan(expected[0]).sum() < x.size
    assert_close(run_rewritten(run, x, w), expected)
