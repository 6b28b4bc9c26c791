"""Models other than decoders, as their real folders have them."""

import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import embrax as ex
from benchmarks.census.tiny import tiny_module
from tests.parity.converted.test_first_class import IDS, call, close, load


def test_bart_classifies_at_each_rows_last_eos(saved):
    module, folder = saved("bart", "sequence", depth=1)
    model, ids = load(folder), IDS.copy()
    ids[np.arange(4), [[0, 1, 2, 3], [9, 5, 7, 4]]] = module.config.eos_token_id
    close(call(model, ids), module(torch.tensor(ids)).logits)
    with pytest.raises(ex.IndexRangeError, match=r"Row \d has no eos_token_id"):
        ex.predict(model, [IDS])
    assert np.isnan(call(model, IDS)).all()


def test_a_table_of_positions_is_resized_for_other_images(saved):
    module, folder = saved("dinov2", "image", depth=1, patch_size=8)
    model = load(folder)
    for images in (torch.randn(1, 3, 64, 64), torch.randn(3, 3, 24, 40)):
        close(call(model, images.numpy()), module(images).logits)


def test_an_encoder_alone_under_a_masked_models_config_loads_without_the_head(saved, tmp_path):
    module, folder = saved("mpnet", "masked_lm", depth=1)
    encoder = transformers.MPNetModel(module.config).eval()
    encoder.save_pretrained(tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    found = jax.jit(lambda model: model.outputs(IDS))(load(tmp_path))
    close(found.pooler_output, encoder(torch.tensor(IDS)).pooler_output)


def test_images_become_text_though_the_file_lacks_a_layer_that_nothing_reads(tmp_path):
    encoder = tiny_module("vit", None, depth=1)
    encoder.pooler = None
    decoder = tiny_module("trocr", "causal_lm", depth=1)
    module = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    module.generation_config.decoder_start_token_id = 1
    module.save_pretrained(tmp_path)
    images, settings = torch.randn(3, 3, 64, 64), {"max_new_tokens": 4, "min_new_tokens": 4}
    found = load(tmp_path).generate(images.numpy(), **settings)
    np.testing.assert_array_equal(found, module.generate(images, **settings))


def test_a_backward_pass_that_is_no_derivative_is_refused_and_the_outputs_hold(saved):
    module, folder = saved("yoso", "masked_lm", depth=1)
    model = load(folder)
    close(call(model, IDS), module(torch.tensor(IDS)).logits)
    with pytest.raises(ex.ConfigError, match="YosoCumulation has a backward pass of its own"):
        jax.eval_shape(ex.grad(lambda m: m(IDS).sum()), model)
