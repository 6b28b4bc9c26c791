"""Whole steps and the tuned forms in them, against float32 and the plain forms on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

RNG = np.random.default_rng(0)
IDS = RNG.integers(0, 1100, (40, 128))
REAL = np.arange(128) < RNG.integers(20, 129, (40, 1))
ROWS = RNG.normal(size=(40, 128, 32)).astype(np.float32)
IMAGES = RNG.normal(size=(16, 8, 16, 16)).astype(np.float32)


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def gpt2(dropout):
    return ex.models.GPT2(1100, 128, 64, 3, 2, dropout=dropout)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def convolutions():
    stem = nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.AvgPool2d(3, 2, 1)
    return nn.Sequential(*stem, nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1, groups=2))


def distance(output):
    return F.mse_loss(output, jnp.cos(jnp.arange(output.shape[-1])) + jnp.ones(output.shape))


def recurrent(model, batch):
    return distance(model(batch[0], lengths=batch[1].sum(1))[0])


MODELS = {
    "gpt2": (lambda: gpt2(0.0), lambda m, b: m.loss(b), IDS),
    "padded gpt2": (lambda: gpt2(0.1), lambda m, b: m.loss(b[0], attention_mask=b[1]), (IDS, REAL)),
    "encoder": (encoder, lambda m, b: distance(m(b[0], src_key_padding_mask=~b[1])), (ROWS, REAL)),
    "convolutions": (convolutions, lambda m, b: distance(m(b)), IMAGES),
    "lstm": (lambda: nn.LSTM(32, 48, 2, batch_first=True, proj_size=16), recurrent, (ROWS, REAL)),
    "gru": (lambda: nn.GRU(32, 32, batch_first=True, bidirectional=True), recurrent, (ROWS, REAL)),
}
KEEPS_GRADIENTS = optax.chain(optax.trace(0.0), optax.set_to_zero())


def loss_and_gradients(model, loss_fn, batch, **options):
    state = ex.TrainState.create(model, KEEPS_GRADIENTS, jax.random.key(1))
    state, metrics = ex.make_train_step(loss_fn, **options)(state, batch)
    assert not metrics["skipped"]
    return jax.device_get({"loss": metrics["loss"], **state.opt_state[0].trace})


@pytest.mark.parametrize("half", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_has_the_cpu_s_gradients(name, half):
    make, loss_fn, batch = MODELS[name]
    with on_cpu(), ex.reference_kernels():
        model = jax.device_get(make().init(jax.random.key(0)))
        expected = loss_and_gradients(model, loss_fn, batch)
    with jax.default_matmul_precision(None if half else "highest"):
        actual = loss_and_gradients(model, loss_fn, batch, autocast=half)
    tolerance = {None: 1e-4, "bfloat16": 0.02, "float16": 0.004}[half]
    for path, wanted in expected.items():
        assert np.linalg.norm(actual[path] - wanted) <= tolerance * np.linalg.norm(wanted), path


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_max_pool_sends_a_tie_s_gradient_where_the_cpu_does(dtype):
    pull = jax.jit(jax.grad(lambda x: F.max_pool2d(x, 3, 2, 1).sum()))
    images = IMAGES.round().astype(jnp.dtype(dtype))
    with on_cpu(), ex.reference_kernels():
        expected = pull(images)
    np.testing.assert_array_equal(pull(images), expected)


def test_generation_gives_the_cpu_s_tokens():
    with on_cpu():
        model = jax.device_get(gpt2(0.0).init(jax.random.key(0)))
        expected = model.generate(IDS[:4, :70], 20, attention_mask=REAL[:4, :70])
    with jax.default_matmul_precision("highest"):
        actual = model.generate(IDS[:4, :70], 20, attention_mask=REAL[:4, :70])
    np.testing.assert_array_equal(actual, expected)


def test_a_half_precision_run_resumes_with_its_master_weights(tmp_path):
    model = ex.cast(nn.Linear(32, 4), jnp.bfloat16).init(jax.random.key(0))
    state = ex.TrainState.create(model, optax.adam(1e-4), jax.random.key(1))

    def run(steps, folder):
        options = {"autocast": jnp.bfloat16, "checkpoint_dir": tmp_path / folder, "progress": False}
        return ex.fit(state, lambda m, b: distance(m(b)), [ROWS], steps=steps, **options).state

    run(20, "broken")
    resumed, unbroken = run(40, "broken").model.weight, run(40, "whole").model.weight
    np.testing.assert_array_equal(resumed, unbroken)
    assert np.mean(resumed != model.weight) > 0.5


def test_an_estimate_knows_the_device_s_memory():
    found = ex.estimate(gpt2(0.1), optax.adamw(1e-3), lambda m, b: m.loss(b), IDS)
    assert found.device_bytes == jax.devices()[0].memory_stats()["bytes_limit"]
    assert found.fits
