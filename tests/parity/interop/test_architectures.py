"""Whole models convert, match PyTorch at other sizes, and train."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers as T

import embrax as ex
from tests.parity.interop.architectures import ARCHITECTURES

KEY = jax.random.key(0)


def floating(output):
    values = output.values() if hasattr(output, "values") and hasattr(output, "keys") else [output]
    return [x for x in values if "float" in str(getattr(x, "dtype", ""))]


def total(output, sin):
    return sum(sin(x).mean() for x in floating(output))


def assert_close(ours, theirs, scale=None):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * (scale or np.abs(theirs).max()))


QUICK = "llama", "mixtral", "bloom", "mamba", "bart", "wav2vec2", "vit", "mobilenet-v2", "timm-vit"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in ARCHITECTURES]
)
def test_an_architecture_matches_at_other_sizes_and_trains(name):
    build, inputs = ARCHITECTURES[name]
    theirs = build().eval()
    with torch.no_grad():  # Away from the zeros and ones at which layers start, and ties lie.
        for weight in theirs.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    ours = ex.from_torch(theirs, **inputs(1, 6))
    assert set(ex.to_record(ours)) == set(theirs.state_dict())

    batch = inputs(3, 9)
    arrays = {key: x.numpy() for key, x in batch.items()}
    total(expected := theirs(**batch), torch.sin).backward()

    def loss(model, arrays):
        return total(output := model(**arrays), jnp.sin), floating(output)

    grads, outputs = jax.jit(ex.grad(loss, has_aux=True))(ours, arrays)
    for output, reference in zip(outputs, floating(expected), strict=True):
        assert_close(output, reference)
    weights = {k: x for k, x in theirs.named_parameters() if x.requires_grad}
    assert grads.keys() == weights.keys()
    scale = max(float(np.abs(x).max()) for x in grads.values())
    for path, x in weights.items():
        assert_close(grads[path], torch.zeros_like(x) if x.grad is None else x.grad, scale)

    state = ex.TrainState.create(ours.train(), optax.sgd(0.1), KEY)
    state, metrics = ex.make_train_step(lambda m, b: loss(m, b)[0])(state, arrays)
    assert np.isfinite(metrics["loss"])
    before, after = ex.params(ours), ex.params(state.model)
    assert np.mean([not np.array_equal(before[k], after[k]) for k in grads]) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("openai/whisper-tiny", {"input_features": (80, 3000), "decoder_input_ids": None}),
        ("google-t5/t5-small", {"input_ids": None, "decoder_input_ids": None}),
        ("facebook/dinov2-small", {"pixel_values": (3, 112, 112)}),
    ],
)
def test_a_real_model_matches(name, inputs):
    def batch(rows, length):
        return {
            key: torch.randn(rows, *x) if x else torch.randint(5, 3000, (rows, length))
            for key, x in inputs.items()
        }

    theirs = T.AutoModel.from_pretrained(name)
    ours, other = ex.from_torch(theirs, **batch(1, 4)), batch(2, 7)
    output = jax.jit(lambda m, b: m(**b))(ours, {key: x.numpy() for key, x in other.items()})
    with torch.no_grad():
        assert_close(output.last_hidden_state, theirs(**other).last_hidden_state)
