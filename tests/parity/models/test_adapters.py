"""Adapters in both directions between peft and embrax."""

import json

import jax
import numpy as np
import peft
import pytest
import torch

import embrax as ex
from embrax import nn
from embrax.models import from_pretrained, load_adapter, save_adapter
from tests.parity.models.tiny import MASK, assert_close, inputs, output, run, saved

LM = "ForCausalLM"


def adapted(folder, family, head, **options):
    base = saved(folder / "base", family, head, tie_word_embeddings=True)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 5} | options))
    with torch.no_grad():
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight.add_(0.2 * torch.randn_like(weight))
    model.eval().save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Llama", LM, {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("Qwen2", LM, {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"1.self_attn.q_proj": 9}}),
        ("Qwen2", LM, {"target_modules": ["k_proj", "lm_head"], "bias": "lora_only"}),
        ("Mistral", LM, {"layers_to_transform": [1], "modules_to_save": ["lm_head", "norm"]}),
        ("Llama", "Model", {}),
        ("GPT2", "LMHeadModel", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("Bert", "ForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("Roberta", "ForSequenceClassification", {"task_type": "SEQ_CLS", "bias": "all"}),
        ("ViT", "ForImageClassification", {"target_modules": r".*\.(q_proj|o_proj|fc2)"}),
    ],
    ids=str,
)
def test_adapters_give_the_same_outputs_both_ways(family, head, options, tmp_path):
    theirs, arrays = adapted(tmp_path, family, head, **options), inputs(family)
    expected = output(theirs, *arrays)
    base = from_pretrained(tmp_path / "base")
    ours = load_adapter(base, tmp_path / "adapter")
    assert_close(run(ours, *arrays), expected, MASK)

    save_adapter(ours, tmp_path / "ours")
    fresh = type(theirs.get_base_model()).from_pretrained(tmp_path / "base")
    assert np.abs(output(fresh, *arrays) - expected).max() > 0.01
    again = peft.PeftModel.from_pretrained(fresh, tmp_path / "ours")
    assert_close(output(again, *arrays), expected)
    back = load_adapter(base, tmp_path / "ours")
    np.testing.assert_equal(*(jax.device_get(dict(ex.to_record(x))) for x in (back, ours)))


def test_a_new_classifier_goes_with_the_adapter(tmp_path):
    saved(tmp_path / "base", "Bert", "ForMaskedLM")
    model = from_pretrained(tmp_path / "base", num_labels=3).init(jax.random.key(0))
    model = ex.map_params(nn.add_lora(model, "*.query"), lambda k, x: x + 0.1 * ("lora_B" in k))
    model = model.init(jax.random.key(1))
    save_adapter(model, tmp_path / "ours")
    again = load_adapter(from_pretrained(tmp_path / "base", num_labels=3), tmp_path / "ours")
    auto = peft.AutoPeftModelForSequenceClassification
    theirs = auto.from_pretrained(tmp_path / "ours", num_labels=3)
    for ours in (model, again):
        assert_close(run(ours, *inputs("Bert")), output(theirs, *inputs("Bert")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
    ids=str,
)
def test_an_option_that_we_lack_is_refused_by_name(options, message, tmp_path):
    adapted(tmp_path, "Llama", LM, **options)
    with pytest.raises(ex.ConfigError, match=message):
        load_adapter(from_pretrained(tmp_path / "base"), tmp_path / "adapter")


@pytest.mark.parametrize(
    "change", [{"hidden_size": 16}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}], ids=str
)
def test_an_adapter_for_a_base_of_another_size_is_refused(change, tmp_path):
    adapted(tmp_path, "Llama", LM)
    saved(tmp_path / "other", "Llama", LM, **change)
    with pytest.raises(ex.RecordError, match="another base model"):
        load_adapter(from_pretrained(tmp_path / "other"), tmp_path / "adapter")


def test_an_adapter_that_names_another_base_is_refused(tmp_path):
    adapted(tmp_path, "Llama", LM)
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "a/chat"})
    )
    base = from_pretrained(tmp_path / "base", name_or_path="a/plain")
    with pytest.raises(
        ex.ConfigError, match="for the base model a/chat, but this model is a/plain"
    ):
        load_adapter(base, tmp_path / "adapter")
    assert len(ex.trainable(load_adapter(base, tmp_path / "adapter", check_base=False))) == 8
