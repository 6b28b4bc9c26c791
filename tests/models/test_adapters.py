"""Adapters come back from their folder as they were saved."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.models import from_pretrained, load_adapter, save_adapter
from tests.support import KEY, assert_close


def filled(model, seed=0):
    """With random values in whatever is lazy, or trains."""
    rng, free = np.random.default_rng(seed), ex.trainable(model)
    lazy = {k: x for k, x in ex.params(model).items() if not isinstance(x, jax.Array)}
    new = {path: rng.normal(size=x.shape) for path, x in (free | lazy).items()}
    return ex.replace(model, new).init(KEY)


def nested():
    block = nn.Sequential({"fc": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3)})
    return filled(nn.Sequential({"fc": nn.Linear(3, 3), "block": block, "out": nn.Linear(3, 3)}))


def llama(seed=0, **settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return filled(ex.models.Llama(vocab_size=11, num_hidden_layers=1, **sizes, **settings), seed)


def assert_comes_back(model, base, folder):
    """The structure holds every setting, tie and frozen flag."""
    save_adapter(model, folder)
    again = load_adapter(base, folder)
    assert jax.tree.structure(again) == jax.tree.structure(model)
    assert_close(again, model, 0)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("odd", ["fc", "block.fc"])
@pytest.mark.parametrize("setting", [{"alpha": 32}, {"rank": 3}, {"dropout": 0.5}], ids=str)
def test_each_layer_keeps_its_own_settings(setting, odd, tmp_path):
    usual = {"rank": 1, "alpha": 2, "dropout": 0.1}
    model = nn.add_lora(nn.add_lora(nested(), odd, **usual | setting), **usual)
    assert_comes_back(filled(model), nested(), tmp_path)


def test_names_may_hold_the_signs_of_patterns(tmp_path):
    base = filled(nn.Sequential({x: nn.Linear(2, 2) for x in ("a+(", "b[0]", "c")}))
    assert_comes_back(filled(nn.add_lora(nn.add_lora(base, "a*", alpha=3))), base, tmp_path)


@pytest.mark.parametrize("free", ["block.norm", "*.running_*", "fc.base_layer", "*.bias", "out"])
def test_whatever_is_not_frozen_comes_back_and_trains_on(free, tmp_path):
    model = filled(ex.unfreeze(nn.add_lora(nested(), "fc"), free), 1).train()
    _, model = ex.apply(model, np.arange(12.0).reshape(4, 3))
    assert_comes_back(model, nested(), tmp_path)


def test_a_trained_bias_of_a_quantised_layer_loads_on_either_base(tmp_path):
    small = nn.quantize(nested())
    model = filled(ex.unfreeze(nn.add_lora(small, "fc"), "out.bias"), 1)
    assert_comes_back(model, small, tmp_path)
    np.testing.assert_array_equal(load_adapter(nested(), tmp_path).out.bias, model.out.bias)


@pytest.mark.parametrize("target", ["*.q_proj", "lm_head"])
@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_added_tokens_come_back(is_tied, is_trained, target, tmp_path):
    base = llama(tie_word_embeddings=is_tied)
    tables = {k: x for k, x in ex.params(base).items() if len(x) == 11}
    grown = ex.replace(base, {k: np.r_[x, x[:2] + 1] for k, x in tables.items()})
    model = nn.add_lora(grown, target)
    model = filled(ex.unfreeze(model, "*.embed_tokens") if is_trained else model)
    assert_comes_back(model, base, tmp_path)
    other = ex.replace(base, {k: np.r_[x, x[:2]] for k, x in tables.items()})
    assert_close(load_adapter(other, tmp_path), jax.tree.leaves(model), 0)


def test_a_new_head_on_a_tied_model_leaves_the_embedding_alone(tmp_path):
    base = llama(tie_word_embeddings=True)
    model = nn.add_lora(ex.replace(base, {"lm_head": nn.Linear(8, 11, False)}), "*.q_proj")
    assert_comes_back(filled(model), base, tmp_path)


def test_loading_over_adapters_replaces_them_and_keeps_the_ties(tmp_path):
    base = llama(tie_word_embeddings=True)
    old = filled(nn.add_lora(base, "lm_head", rank=3))
    assert_comes_back(filled(nn.add_lora(base, "lm_head", rank=2)), old, tmp_path)


@pytest.mark.parametrize("other", [{"alpha": 5}, {"rank": 4, "alpha": 8}], ids=str)
def test_a_config_beside_the_weights_of_another_save_is_refused(other, tmp_path):
    save_adapter(filled(nn.add_lora(nested())), tmp_path / "a")
    save_adapter(filled(nn.add_lora(nested(), **other)), tmp_path / "b")
    shutil.copy(tmp_path / "b" / "adapter_config.json", tmp_path / "a")
    with pytest.raises(ex.RecordError, match=r"mix of two saves.*\(8, 8\.0\).*If you meant"):
        load_adapter(nested(), tmp_path / "a", check_base=False)


def test_an_edited_dropout_holds_for_every_layer(tmp_path):
    save_adapter(filled(nn.add_lora(nn.add_lora(nested(), "fc", dropout=0.5))), tmp_path)
    edit_config(tmp_path, lora_dropout=0.25)
    again = load_adapter(nested(), tmp_path)
    assert (again.fc.dropout.p, again.out.dropout.p) == (0.25, 0.25)


def test_the_patterns_that_0_1_wrote_name_one_layer_each(tmp_path):
    model = filled(nn.add_lora(nn.add_lora(nested(), "fc", alpha=32), alpha=2))
    save_adapter(model, tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    record = ex.to_record(model)
    lora = {k: x for k, x in record.items() if "lora_" in k}
    rename = {"^": "base_model.model.", "$": ".weight"}
    ex.save(ex.Record(lora, settings=record.settings), file, rename=rename)
    edit_config(tmp_path, alpha_pattern={"fc": 32.0})
    again = load_adapter(nested(), tmp_path)
    assert (again.fc.alpha, again.block.fc.alpha) == (32, 2)


def test_a_quantised_layer_that_0_1_saved_as_its_codes_loads(tmp_path):
    model = filled(nn.add_lora(nn.quantize(nested(), bits=4), "fc"))
    save_adapter(model, tmp_path)
    arrays = {f"{k}.weight": x for k, x in ex.trainable(model).items()}
    arrays["out"] = ex.to_record(model.out)
    ex.save(arrays, tmp_path / "adapter_model.safetensors", prefix="base_model.model.")
    assert_close(load_adapter(nested(), tmp_path).out.weight, model.out.weight, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"target_modules": "*.q_proj"},
        {"exclude_modules": "("},
        {"rank_pattern": {"*.q_proj": 8}},
        {"alpha_pattern": {"fc": 8, "[": 8}},
        {"alpha_pattern": {"(?i)fc": 8}},
        {"layers_pattern": ["("]},
        {"modules_to_save": ["*head"]},
        {"alpha_pattern": {"fc": "8"}},
        {"target_modules": 3},
        {"r": 0},
    ],
    ids=str,
)
def test_a_bad_pattern_or_value_is_refused_by_name(change, tmp_path):
    save_adapter(filled(nn.add_lora(nested())), tmp_path)
    edit_config(tmp_path, **change)
    with pytest.raises(ex.ConfigError, match=f"adapter_config.json gives '{min(change)}'"):
        load_adapter(nested(), tmp_path)


@pytest.mark.parametrize("has_fingerprint", [True, False], ids=["ours", "peft's"])
def test_a_folder_is_known_by_its_weights_and_not_by_its_name(has_fingerprint, tmp_path):
    for name, seed in (("a/final", 0), ("b/final", 1), ("copy", 0)):
        llama(seed).save_pretrained(tmp_path / name)
    model = filled(nn.add_lora(from_pretrained(tmp_path / "a/final"), "*.q_proj"))
    save_adapter(model, folder := tmp_path / "adapter")
    if not has_fingerprint:
        lora = {f"base_model.model.{k}.weight": x for k, x in ex.trainable(model).items()}
        ex.save(lora, folder / "adapter_model.safetensors")
    assert_close(load_adapter(from_pretrained(tmp_path / "copy"), folder), model, 0)
    with pytest.raises(ex.ConfigError, match=r"a/final.*check_base=False"):
        load_adapter(from_pretrained(tmp_path / "b/final"), folder)


@pytest.mark.parametrize(
    ("theirs", "ours", "fits"),
    [
        ("bert-base-uncased", "google-bert/bert-base-cased", False),
        ("roberta-base", "roberta-large", False),
        ("openai-community/gpt2", "distilgpt2", False),
        ("gpt2", "openai-community/gpt2", True),
        ("moved", "some/model", True),
        ("cached/first", "cached/mirror", True),
        ("cached/first", "cached/other", False),
        ("cached/first", "first", True),
        ("cached/first", "other", False),
        ("other", "cached/first", False),
    ],
)
def test_pefts_base_is_told_by_the_weights_at_hand_or_else_by_its_name(
    theirs, ours, fits, tmp_path, monkeypatch
):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name, seed in (("first", 0), ("mirror", 0), ("other", 1)):
        llama(seed).save_pretrained(name)
        shutil.copytree(name, f"models--cached--{name}/snapshots/main")
    model = filled(nn.add_lora(base := llama(name_or_path=ours), "*.q_proj"))
    save_adapter(model, "adapter", base_model=theirs)
    lora = {f"base_model.model.{k}.weight": x for k, x in ex.trainable(model).items()}
    ex.save(lora, "adapter/adapter_model.safetensors")
    if fits:
        assert_close(load_adapter(base, "adapter"), model, 0)
    else:
        with pytest.raises(ex.ConfigError, match=f"base model {theirs}, but this model is {ours}"):
            load_adapter(base, "adapter")


def test_a_lone_layer_is_refused(tmp_path):
    with pytest.raises(ex.ConfigError, match="lone LoRA"):
        save_adapter(filled(nn.LoRA(nn.Linear(2, 2))), tmp_path)


def test_loading_takes_work_in_proportion_to_the_depth(tmp_path):
    def calls(depth):
        model = filled(nn.Sequential(*(nn.LoRA(nn.Linear(2, 2), 1, i + 1) for i in range(depth))))
        save_adapter(model, tmp_path)
        base = nn.without_lora(model)
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            load_adapter(base, tmp_path)
        finally:
            sys.setprofile(None)
        return count

    calls(2)
    assert calls(100) < 10.5 * calls(10)
