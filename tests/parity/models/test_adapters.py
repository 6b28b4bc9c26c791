"""Adapters in both directions between peft and embrax."""

import collections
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
    base.name_or_path = str(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 5} | options))
    with torch.no_grad():
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight.add_(0.2 * torch.randn_like(weight))
    model.eval().save_pretrained(folder / "adapter")
    return model


def settings_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Llama", LM, {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("Qwen2", LM, {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"1.self_attn.q_proj": 9}}),
        ("Qwen2", LM, {"target_modules": ["k_proj", "lm_head"], "bias": "lora_only"}),
        ("Mistral", LM, {"layers_to_transform": [1], "modules_to_save": ["lm_head", "norm"]}),
        ("Llama", "Model", {"modules_to_save": ["norm"]}),
        ("Llama", LM, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("Llama", LM, {"modules_to_save": ["embed_tokens"], "alpha_pattern": {r"0\..*_proj": 3}}),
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
    assert settings_in(tmp_path / "ours") == settings_in(tmp_path / "adapter")
    back = load_adapter(base, tmp_path / "ours")
    assert ex.trainable(back).keys() == ex.trainable(ours).keys()
    np.testing.assert_equal(*(jax.device_get(dict(ex.to_record(x))) for x in (back, ours)))


def test_a_loaded_adapter_that_gains_layers_keeps_its_other_settings(tmp_path):
    options = {"use_rslora": True, "init_lora_weights": "gaussian", "layers_to_transform": [1]}
    adapted(tmp_path, "Llama", LM, **options)
    model = load_adapter(from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    model = nn.add_lora(model, "*.0.*.q_proj", rank=3, alpha=4)
    model = ex.map_params(model, lambda k, x: x + 0.1 * ("lora_B" in k)).init(jax.random.key(0))
    save_adapter(model, tmp_path / "ours")
    written = settings_in(tmp_path / "ours")
    assert (written["use_rslora"], written["lora_alpha"]) == (True, 5)
    assert written["init_lora_weights"] == "gaussian"
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    for ours in (model, load_adapter(from_pretrained(tmp_path / "base"), tmp_path / "ours")):
        assert_close(run(ours, *inputs("Llama")), output(theirs, *inputs("Llama")), MASK)


@pytest.mark.parametrize("is_tied", [False, True])
def test_tokens_that_were_added_for_peft_come_back_and_are_saved_again(is_tied, tmp_path):
    base = saved(tmp_path / "base", "Llama", LM, tie_word_embeddings=is_tied)
    base = type(base).from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(39, mean_resizing=False)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ids, plain = np.array([[37, 5, 38]]), from_pretrained(tmp_path / "base")
    save_adapter(load_adapter(plain, tmp_path / "adapter"), tmp_path / "ours")
    ours = load_adapter(plain, tmp_path / "ours")
    assert_close(run(ours, ids), output(theirs, ids))
    assert all(".lora_" in path for path in ex.trainable(ours))
    assert ("lm_head.weight" not in ex.params(ours)) == is_tied


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("inner", [{"alpha": 2}, {"rank": 3}, None], ids=str)
def test_peft_tells_a_layer_from_another_whose_name_ends_alike(inner, tmp_path):
    def network(lib, wrap):
        def part():
            return {"fc": lib.Linear(3, 3), "norm": lib.LayerNorm(3)}

        rest = {"block": lib.Sequential(wrap(part())), "out": lib.Linear(3, 3)}
        return lib.Sequential(wrap(part() | rest))

    base = network(torch.nn, collections.OrderedDict)
    model = nn.add_lora(ex.load_record(network(nn, dict), base.state_dict()), "fc", alpha=32)
    model = nn.add_lora(model, "block.fc", "out", **inner) if inner else model
    model = ex.unfreeze(model, "norm").init(jax.random.key(0))
    rng = np.random.default_rng(0)
    model = ex.replace(model, {k: rng.normal(size=x.shape) for k, x in ex.trainable(model).items()})
    save_adapter(model, tmp_path)
    x = rng.standard_normal((4, 3), np.float32)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_close(model(x), theirs(torch.tensor(x)).detach())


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


@pytest.mark.parametrize("name", ["a/plain", "b/chat"])
def test_an_adapter_that_names_another_base_is_refused(name, tmp_path):
    adapted(tmp_path, "Llama", LM)
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "a/chat"})
    )
    base = from_pretrained(tmp_path / "base", name_or_path=name)
    with pytest.raises(
        ex.ConfigError, match=f"for the base model a/chat, but this model is {name}"
    ):
        load_adapter(base, tmp_path / "adapter")
    assert len(ex.trainable(load_adapter(base, tmp_path / "adapter", check_base=False))) == 8
