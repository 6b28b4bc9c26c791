"""Beams, streams and chats, with each kind of cache and without one."""

import jax
import numpy as np
import optax
import pytest
import torch

import embrax as ex
from tests.parity.converted.test_first_class import IDS, assert_greedy, call, close, load
from tests.support import KEY

KINDS = ["bamba", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma3_text", "bloom"))]


@pytest.fixture(scope="module", params=KINDS)
def pair(request, saved):
    module, folder = saved(request.param, depth=2)
    return load(folder), module


def test_a_chat_outgrows_its_cache_and_goes_on_as_the_whole_text_would(pair):
    model, second = pair[0], np.tile(IDS[:2], 6)
    first = model.generate(IDS[:2], 3, stop_at_eos=False, details=True)
    steps = list(model.stream(second, 4, first.cache, stop_at_eos=False))
    assert_greedy(model, np.hstack([first.tokens, second, *(x.tokens[:, None] for x in steps)]), 4)


def test_beams_are_transformers_also_under_jit(pair):
    model, module = pair
    settings = {"num_beams": 3, "max_new_tokens": 5, "min_new_tokens": 5}
    found = jax.jit(lambda model, ids: model.generate(ids, **settings))(model, IDS[:2])
    np.testing.assert_array_equal(found, module.generate(torch.tensor(IDS[:2]), **settings))


@pytest.mark.slow
def test_an_encoder_decoder_streams_and_resumes_its_training(saved, tmp_path):
    model = load(saved("t5", "seq2seq", depth=2)[1], remat=True)
    streamed = np.stack([x.tokens for x in model.stream(IDS, 4, stop_at_eos=False)], 1)
    np.testing.assert_array_equal(streamed, model.generate(IDS, 4, stop_at_eos=False)[:, 1:])

    def trained(epochs, folder):
        state = ex.TrainState.create(model.train(), optax.adam(0.01), KEY)
        options = {"checkpoint_dir": tmp_path / folder, "autocast": "bfloat16", "progress": False}
        result = ex.fit(state, lambda m, x: m.loss(x, labels=x[:, :5]), [IDS], epochs, **options)
        return call(result.state.model.eval(), IDS, None, IDS)

    trained(1, "broken")
    close(trained(3, "broken"), trained(3, "whole"), 0)
