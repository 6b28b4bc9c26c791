"""Beams and the settings that ban or force tokens give transformers' tokens."""

import functools
import tempfile

import jax
import numpy as np
import pytest
import torch

import embrax as ex
from benchmarks.census.tiny import tiny_module

MASK = torch.arange(5) >= torch.tensor([[0], [2], [0]])
IDS = torch.tensor([[7, 9, 4, 9, 7], [0, 0, 5, 6, 3], [8, 8, 8, 3, 11]])
STOPS = {"eos_token_id": [2, 5, 9], "pad_token_id": 1}


@functools.cache
def pair():
    theirs = tiny_module("llama", "causal_lm", depth=1, vocab_size=12)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return ex.models.from_pretrained(folder, progress=False), theirs


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"num_beams": 3, "length_penalty": 2.0, "num_return_sequences": 2},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 3, "length_penalty": 1.5, "early_stopping": "never"},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "min_length": 11, "repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 9, "forced_eos_token_id": 2},
        {"encoder_no_repeat_ngram_size": 1, "min_new_tokens": 4, "suppress_tokens": [0]},
        {"suppress_tokens": [5, 9, 4], "begin_suppress_tokens": [2, 3, 6, 7, 8]},
        {"bad_words_ids": [[3], [7, 6], [11, 10], [4, 4], [6, 6], [10, 10]], "min_new_tokens": 7},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_tokens_are_transformers(settings):
    (ours, theirs), settings = pair(), STOPS | settings | {"max_new_tokens": 12}
    expected = theirs.generate(IDS, attention_mask=MASK.long(), **settings).numpy()
    found = ours.generate(IDS.numpy(), attention_mask=MASK.numpy(), **settings)
    widths = (0, 0), (0, 17 - expected.shape[1])
    np.testing.assert_array_equal(found, np.pad(expected, widths, constant_values=1))


def test_a_search_under_jit_has_the_same_tokens_and_their_log_probabilities():
    def search(model, ids, mask):
        return model.generate(ids, 8, attention_mask=mask, num_beams=3, details=True, **STOPS)[:3]

    given = pair()[0], IDS.numpy(), MASK.numpy()
    tokens, mask, log_probs = jax.jit(search)(*given)
    np.testing.assert_array_equal(tokens, search(*given)[0])
    expected = given[0].log_probs(tokens, mask)[:, 4:]
    np.testing.assert_allclose(log_probs[:, 5:], expected, atol=1e-4)
