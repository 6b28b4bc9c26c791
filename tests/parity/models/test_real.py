"""Real checkpoints of each family from the Hugging Face Hub, against transformers."""

import pydoc_data.topics
import runpy
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers as T

from embrax import nn
from embrax.models import Llama, from_pretrained
from tests.parity.models.tiny import assert_close, output, run

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = "input_ids", "attention_mask"
TEXTS = ["The capital of France is a large city on the river", "Gravity is"]


@pytest.fixture(scope="module")
def smol(smollm2):
    return from_pretrained(SMOL), T.AutoTokenizer.from_pretrained(SMOL, padding_side="left")


def test_smollm2_gives_the_same_logits_and_greedy_tokens(smol):
    (ours, tokenizer), theirs = smol, T.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    ids, mask = (tokenizer(TEXTS, padding=True, return_tensors="np")[x] for x in KEYS)
    assert_close(run(ours, ids, mask), output(theirs, ids, mask), mask)
    expected = theirs.generate(
        torch.tensor(ids), attention_mask=torch.tensor(mask), max_new_tokens=24
    )
    assert ours.generate(ids, 24, attention_mask=mask).tolist() == expected.tolist()


def test_eight_bits_raise_smollm2s_perplexity_by_under_a_hundredth(smol):
    model, tokenizer = smol
    text = " ".join(pydoc_data.topics.topics["execmodel"].split())  # Prose that Python ships.
    ids = np.reshape(tokenizer(text)["input_ids"][:1024], (2, 512))
    plain, small = (jax.jit(Llama.loss)(x, ids) for x in (model, nn.quantize(model, "*_proj")))
    assert 2 < np.exp(plain) < 40
    assert 0 < abs(np.exp(small - plain) - 1) < 0.01


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", T.AutoModel),
        ("google-bert/bert-base-uncased", T.AutoModelForMaskedLM),
    ],
)
def test_berts_give_the_same_outputs(name, kind):
    batch = T.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="np")
    ids, mask = (batch[x] for x in KEYS)
    assert_close(
        run(from_pretrained(name), ids, mask), output(kind.from_pretrained(name), ids, mask)
    )


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
)
def test_a_saved_folder_has_the_tokenizer_of_its_source(name, tmp_path):
    from_pretrained(name).save_pretrained(tmp_path)
    ours, theirs = (T.AutoTokenizer.from_pretrained(x)("Hello world") for x in (tmp_path, name))
    assert ours == theirs
    assert (tmp_path / "1_Pooling" / "config.json").exists() == ("sentence" in name)


def test_vit_gives_the_same_logits_and_names_its_classes():
    name = "google/vit-base-patch16-224"
    images = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    ours, theirs = from_pretrained(name), T.AutoModelForImageClassification.from_pretrained(name)
    assert_close(run(ours, images), output(theirs, images))
    assert ours.config.id2label == theirs.config.id2label


@pytest.mark.slow
@pytest.mark.usefixtures("smollm2")
def test_the_example_lowers_the_held_out_loss_and_exports_what_it_tuned(tmp_path, monkeypatch):
    example = Path(__file__).parents[3] / "examples" / "finetune.py"
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(example))
    assert names["after"] < names["before"] - 0.1
    theirs = peft.PeftModel.from_pretrained(
        T.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), "adapter"
    )
    tokens = np.asarray(names["tokens"])[None]
    assert output(theirs, tokens)[0, -25:-1].argmax(-1).tolist() == tokens[0, -24:].tolist()

    tokenizer, prompt = T.AutoTokenizer.from_pretrained("tuned"), "A class can implement"
    merged = T.AutoModelForCausalLM.from_pretrained("tuned")
    text = merged.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24)[0]
    assert tokenizer.decode(text) == names["tokenizer"].decode(tokens[0].tolist())
    assert tokenizer.chat_template == T.AutoTokenizer.from_pretrained(SMOL).chat_template
