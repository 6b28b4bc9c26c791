"""The model folders, adapters and pickles that a release wrote give what they gave there."""

import json
import pickle

import numpy as np
import pytest

import embrax as ex
from tests.released.folders import IDS, IMAGES, ROWS
from tests.support import assert_close


def opened(folders, name, kind):
    if kind == "pickle":
        return pickle.loads((folders / f"{name}.pickle").read_bytes())
    return ex.models.from_pretrained(folders / name, progress=False)


@pytest.mark.parametrize("kind", ["folder", "pickle"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit"])
def test_a_model_gives_the_same_outputs_also_once_saved_again(folders, name, kind):
    model, expected = opened(folders, name, kind), np.load(folders / "outputs.npz")
    model.save_pretrained(folders / name)
    for each in (model, opened(folders, name, "folder")):
        assert_close(each(IMAGES if name == "vit" else IDS), expected[name])
        if f"{name} tokens" in expected:
            assert_close(each.generate(IDS, 6), expected[f"{name} tokens"], 0)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_adapter_gives_the_same_outputs(folders, name):
    loaded = ex.models.load_adapter(opened(folders, name, "folder"), folders / f"{name}-adapter")
    for model in (loaded.eval(), opened(folders, f"{name}-adapted", "pickle")):
        assert_close(model(IDS), np.load(folders / "outputs.npz")[f"{name}-adapted"])


def test_a_converted_model_gives_the_same_outputs(folders):
    model = opened(folders, "converted", "pickle")
    assert_close(model(ROWS)["y"], np.load(folders / "outputs.npz")["converted"])


@pytest.mark.parametrize("name", ["gpt2", "gpt2-adapted"])
def test_a_pickled_gpt2_gains_the_config_of_its_layers(folders, name):
    config = opened(folders, name, "pickle").config
    assert config == ex.models.GPT2(11, 16, 8, 2, 2, attn_dropout=0.2, eos_token_id=4).config


@pytest.mark.parametrize("is_same_model", [True, False])
def test_a_pickle_takes_its_tokenizer_from_its_folder_if_it_is_still_that_models(
    folders, is_same_model, monkeypatch
):
    monkeypatch.chdir(folders)
    (folders / "llama/tokenizer.json").write_text("{}")
    if not is_same_model:
        config = json.loads((file := folders / "llama/config.json").read_text())
        file.write_text(json.dumps(config | {"vocab_size": 12}))
    opened(folders, "llama", "pickle").save_pretrained("again")
    assert (folders / "again/tokenizer.json").exists() == is_same_model
