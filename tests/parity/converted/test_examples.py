"""The examples that download a model. Those that tune one also run on a tiny one."""

import runpy

import jax
import numpy as np
import pytest
import torch
import transformers

import embrax as ex
from benchmarks.census.tiny import tiny_module
from tests.test_docs import ROOT


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def chat_model(request, smollm2, tmp_path, monkeypatch):
    if request.param == "tiny":
        tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
        tokenizer.save_pretrained(tmp_path)
        module = tiny_module("llama", "causal_lm", depth=1, vocab_size=len(tokenizer))
        module.save_pretrained(tmp_path)
        monkeypatch.setenv("MODEL", str(tmp_path))


@pytest.mark.usefixtures("chat_model")
@pytest.mark.parametrize("name", ["chat_tuning", "dpo"])
def test_tuning_reaches_its_result(name):
    assert "\nassert " in (ROOT / "examples" / f"{name}.py").read_text()
    run(name)


@pytest.mark.usefixtures("chat_model")
def test_a_second_round_of_grpo_compiles_nothing(caplog):
    names = run("grpo")
    with jax.log_compiles():
        names["one_round"](names["state"], names["keys"][1])
    assert "Compiling" not in caplog.text


def test_sentence_embeddings_improve():
    losses = run("sentence_embeddings")["losses"]
    assert losses[-1] < 0.8 * losses[0]


def assert_same_tokens(ours, theirs, filler):
    widths = (0, 0), (0, ours.shape[1] - theirs.shape[1])
    np.testing.assert_array_equal(ours, np.pad(theirs, widths, constant_values=filler))


def test_whisper_transcribes_as_in_transformers():
    names = run("transcribe")
    assert "nice today" in names["text"]
    theirs = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(names["NAME"])
    features, end = torch.tensor(names["features"]), theirs.config.eos_token_id
    assert_same_tokens(names["tokens"], theirs.generate(features), end)
    settings = {"num_beams": 3, "language": "de", "task": "translate", "max_new_tokens": 20}
    found = names["model"].generate(names["features"], **settings)
    assert_same_tokens(found, theirs.generate(features, **settings), end)


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 4])
def test_t5_translates_as_in_transformers(beams):
    name, texts = "google-t5/t5-small", ["The house is small.", "We walked to the old town today."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer([f"translate English to German: {x}" for x in texts], padding=True)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    settings = {"max_new_tokens": 20, "num_beams": beams}
    expected = theirs.generate(**{k: torch.tensor(x) for k, x in batch.items()}, **settings)
    found = ex.models.from_pretrained(name).generate(**batch, **settings)
    for ours, row in zip(found.tolist(), expected.tolist(), strict=True):
        assert ours[: ours.index(1)] == row[: row.index(1)]
