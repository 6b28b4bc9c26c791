"""Tiny language models, with weights large enough for every part to show."""

import functools

import jax
import numpy as np

from embrax.models import GPT2, Llama
from tests.support import KEY

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.5}
LLAMA = SIZES | {"vocab_size": 24, "num_key_value_heads": 2, "max_position_embeddings": 300}
IDS = np.random.default_rng(0).integers(0, 24, (4, 12))
run = jax.jit(lambda model, *inputs, **named: model(*inputs, **named))


@functools.cache
def built(name):
    if name == "gpt2":
        return GPT2(24, 300, 16, 2, 4, initializer_range=0.2).init(KEY).eval()
    return Llama(**LLAMA, model_type="mistral", sliding_window=5).init(KEY).eval()


def close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())
