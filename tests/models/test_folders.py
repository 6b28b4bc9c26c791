"""What a folder held comes back after a load and a save, and a wrong folder is refused."""

import dataclasses
import importlib.util
import json
import pickle
import re
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.flax import load_file

import embrax as ex
from embrax import nn
from embrax.models import GPT2, Bert, Llama, ResNet, ViT, from_config, from_pretrained
from tests.models.tiny import IDS, LLAMA, SIZES, built, close, run
from tests.support import KEY, assert_close

FAMILIES = {
    "llama": lambda: built("llama"),
    "gpt2": lambda: built("gpt2"),
    "bert": lambda: Bert(**SIZES, vocab_size=24, head="sequence", num_labels=3).init(KEY),
    "vit": lambda: ViT(**SIZES, image_size=4, patch_size=2, head="image", num_labels=3).init(KEY),
}
CARRIED = {
    "tokenizer.json": '{"a": 1}',
    "vocab.txt": "words",
    "chat_template.jinja": "{{ chat }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "preprocessor_config.json": "{}",
}
SENTENCES = {
    "modules.json": json.dumps([{"path": x} for x in ("", "1_Pooling", "2_Dense", "../outside")]),
    "sentence_bert_config.json": "{}",
    "1_Pooling/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "a projection",
}
NEVER = {"modeling.py": "", "1_Pooling/own.py": "", "model.onnx": "", "../outside/config.json": ""}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def folder_with(folder, model, files={}, **settings):  # noqa: B006
    model.save_pretrained(folder)
    for name, text in {"config.json": json.dumps(config_of(folder) | settings), **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def others_in(folder):
    files = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
    own = "config.json", "generation_config.json", "model.safetensors"
    return {name: x.read_text() for name, x in files.items() if name not in own}


@pytest.mark.parametrize("name", FAMILIES)
def test_companions_and_unused_settings_outlive_their_source(name, tmp_path):
    remote = {"AutoModel": "some/repo--code.Model"}
    unused = {"note": {"a.b": [1, None]}, "use_cache": False, "bos_token_id": 3, "num_labels": 3}
    generation = {"eos_token_id": [3, 4], "top_k": None, "cache_implementation": "static"}
    files = CARRIED | SENTENCES | NEVER | {"generation_config.json": json.dumps(generation)}
    auto_map = remote | {"AutoConfig": "modeling.Config"}
    source = folder_with(tmp_path / "a", FAMILIES[name](), files, **unused, auto_map=auto_map)
    before, model = config_of(source), pickle.loads(pickle.dumps(from_pretrained(source)))
    shutil.rmtree(source)
    model.save_pretrained(saved := tmp_path / "b" / "c")
    assert others_in(saved) == CARRIED | SENTENCES
    assert not (tmp_path / "b" / "outside").exists()
    assert config_of(saved, "generation_config.json") == generation
    after = config_of(saved)
    assert after.pop("embrax_save") != before.pop("embrax_save")
    assert after == before | {"auto_map": remote}


def test_companions_pass_through_training_unseen(tmp_path):
    source = folder_with(tmp_path / "a", built("llama"), CARRIED)
    first, second = (from_config(source) for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert "companions" not in repr(first)
    assert "{{ chat }}" not in json.dumps(dataclasses.asdict(first.config))
    model = nn.add_lora(ex.cast(first, jnp.bfloat16).init(KEY), "*.q_proj").init(KEY)
    ex.TrainState.create(model, optax.sgd(1), KEY).model.save_pretrained(tmp_path / "b")
    assert others_in(tmp_path / "b") == CARRIED


def test_a_classifier_is_not_saved_as_a_sentence_encoder(tmp_path):
    source = folder_with(
        tmp_path / "a", Bert(**SIZES, vocab_size=24).init(KEY), CARRIED | SENTENCES
    )
    from_pretrained(source, num_labels=2).init(KEY).save_pretrained(tmp_path / "b")
    assert others_in(tmp_path / "b") == CARRIED


@pytest.mark.parametrize(
    ("model_type", "kept"),
    [
        ("qwen2", {"sliding_window": 99, "max_window_layers": 21, "use_sliding_window": False}),
        ("qwen2", {"mlp_bias": True, "attention_bias": True, "partial_rotary_factor": 1.0}),
        ("llama", {"sliding_window": 300, "original_max_position_embeddings": 64}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0, "attn_factor": 0.5, "a": 1}}),
        ("gpt2", {"n_ctx": 9, "pad_token_id": 1, "max_new_tokens": 3, "bos_token_id": 5}),
        ("gpt2", {"activation_function": "gelu_fast", "hidden_size": 16, "n_inner": 64}),
        ("bert", {"tie_word_embeddings": False, "problem_type": "multi_label_classification"}),
    ],
    ids=str,
)
def test_a_setting_that_is_read_or_ignored_is_written_as_it_was(model_type, kept, tmp_path):
    is_llama = model_type in ("llama", "qwen2")
    model = Llama(**LLAMA, model_type=model_type).init(KEY) if is_llama else FAMILIES[model_type]()
    from_pretrained(folder_with(tmp_path / "a", model, **kept)).save_pretrained(tmp_path / "b")
    assert {key: config_of(tmp_path / "b")[key] for key in kept} == kept


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_without_a_stop_token_comes_back_without(name, tmp_path):
    assert not from_pretrained(folder_with(tmp_path, built(name))).generation_config


def test_generation_settings_may_be_numpys_numbers(tmp_path):
    given = {"eos_token_id": np.int64(3), "temperature": np.float32(0.5)}
    ex.replace(built("llama"), {"generation_config": given}).save_pretrained(tmp_path)
    assert config_of(tmp_path, "generation_config.json") == {"eos_token_id": 3, "temperature": 0.5}
    with pytest.raises(ex.ConfigError, match="JSON cannot hold"):
        ex.replace(built("llama"), {"generation_config": {"a": print}}).save_pretrained(tmp_path)


def test_gpt2_generates_by_its_file(tmp_path):
    model = from_pretrained(folder_with(tmp_path, built("gpt2"), max_new_tokens=3), remat=True)
    assert model.generate(IDS).shape == (4, 15)
    first = int(model.generate(IDS)[0, 12])
    banning = from_pretrained(folder_with(tmp_path, built("gpt2"), suppress_tokens=[first]))
    assert first not in banning.generate(IDS, 3)[:, 12:].ravel()
    with pytest.raises(ex.ConfigError, match="penalty_alpha"):
        from_pretrained(folder_with(tmp_path, built("gpt2"), penalty_alpha=0.6)).generate(IDS)


@pytest.mark.parametrize("edited", ["", "attn$|self$|attention$", "^dropout$", r"\.dropout$"])
@pytest.mark.parametrize("name", FAMILIES)
def test_edited_dropout_rates_come_back(name, edited, tmp_path):
    def rates(model):
        found = {k: getattr(x, "p", getattr(x, "dropout", 0)) for k, x in ex.modules(model).items()}
        return {path: x for path, x in found.items() if isinstance(x, float)}

    model = FAMILIES[name]()
    layers, chosen = ex.modules(model), [x for x in rates(model) if re.search(edited, x)]
    fields = (f"{x}.{'p' if hasattr(layers[x], 'p') else 'dropout'}" for x in chosen)
    model = ex.replace(model, dict.fromkeys(fields, 0.3))
    assert edited or set(rates(model).values()) == {0.3}
    assert rates(from_pretrained(folder_with(tmp_path, model))) == rates(model)


def test_a_shortened_gpt2_is_saved_as_it_is(tmp_path):
    model = ex.replace(built("gpt2"), {"h": built("gpt2").h[:1]})
    assert_close(from_pretrained(folder_with(tmp_path, model)), model, 0)


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_num_labels_keeps_a_head_that_fits_and_nothing_of_one_that_does_not(name, tmp_path):
    about = {"id2label": dict(enumerate("abc")), "problem_type": "single_label_classification"}
    source = folder_with(tmp_path / "a", model := FAMILIES[name](), **about)
    assert_close(same := from_pretrained(source, num_labels=3), model, 0)
    assert same.config.id2label == about["id2label"]
    other = from_pretrained(source, num_labels=1)
    assert not ex.is_initialized(other.classifier)
    assert other.config.id2label == {}
    for each in (other, ex.replace(same, {"classifier": nn.Linear(16, 1)})):
        each.init(KEY).save_pretrained(tmp_path / "b")
        assert "problem_type" not in config_of(tmp_path / "b")
        assert config_of(tmp_path / "b")["id2label"] == {"0": "LABEL_0"}


def test_new_rotary_scaling_keeps_the_base(tmp_path):
    model = Llama(**LLAMA, rope_parameters={"rope_theta": 1e6}).init(KEY)
    yarn = {"rope_type": "yarn", "factor": 2.0}
    loaded = from_pretrained(folder_with(tmp_path, model), rope_parameters=yarn)
    for each in (loaded, Llama(model.config, rope_parameters=yarn)):
        assert each.config.rope_parameters == yarn | {"rope_theta": 1e6}
    own = from_config(tmp_path, rope_parameters={"rope_theta": 5.0})
    assert own.config.rope_parameters == {"rope_theta": 5.0}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_a_file_without_the_head_of_its_config_says_how_to_load_it(name, tmp_path):
    model = (Llama(**LLAMA, head=None) if "Llama" in name else Bert(**SIZES, vocab_size=9)).init(
        KEY
    )
    folder_with(tmp_path, model, architectures=[name])
    with pytest.raises(ex.RecordError, match="Pass head=None") as caught:
        from_pretrained(tmp_path)
    assert "tie_word_embeddings=False" not in str(getattr(caught.value, "__notes__", ""))
    assert_close(from_pretrained(tmp_path, head=None), model, 0)


def adapted(model, size):
    model = nn.add_lora(model, "*.q_proj", rank=1).init(KEY)
    return ex.replace(model, {k: x + size for k, x in ex.trainable(model).items() if "_B" in k})


def test_a_folder_with_weights_and_an_adapter_asks_which(tmp_path):
    tuned = adapted(from_pretrained(folder_with(tmp_path, built("llama"))), 1.0)
    with pytest.raises(ex.ConfigError, match="holds no adapter"):
        from_pretrained(tmp_path, adapter=True)
    ex.models.save_adapter(tuned, tmp_path)
    with pytest.raises(ex.ConfigError, match=r"adapter=True.*adapter=False"):
        from_pretrained(tmp_path)
    close(run(from_pretrained(tmp_path, adapter=True), IDS), run(tuned, IDS))
    assert_close(Llama.from_pretrained(tmp_path, adapter=False), built("llama"), 0)


@pytest.mark.parametrize(
    ("beside", "gone"),
    [
        ({"tokenizer.json": "more tokens"}, "vocab|chat"),
        ({"tokenizer.json": "more tokens", "chat_template.jinja": "new"}, "vocab|additional"),
        ({"chat_template.jinja": "new"}, "additional"),
    ],
    ids=str,
)
def test_the_tokenizer_beside_an_adapter_goes_with_it(beside, gone, tmp_path):
    base = from_pretrained(folder_with(tmp_path / "base", built("llama"), CARRIED))
    for name in ("plain", "adapter"):
        ex.models.save_adapter(adapted(base, 1.0), tmp_path / name)
    for name, text in beside.items():
        (tmp_path / "adapter" / name).write_text(text)
    tuned = ex.models.load_adapter(base, tmp_path / "adapter")
    ex.models.save_adapter(tuned, tmp_path / "again")
    written = {x.name: x for x in (tmp_path / "again").iterdir() if "adapter" not in x.name}
    assert {name: x.read_text() for name, x in written.items()} == beside

    nn.merge_lora(tuned).save_pretrained(tmp_path / "merged")
    kept = {name: x for name, x in CARRIED.items() if not re.search(gone, name)}
    assert others_in(tmp_path / "merged") == kept | beside
    ex.models.load_adapter(tuned, tmp_path / "plain").save_pretrained(tmp_path / "merged")
    assert others_in(tmp_path / "merged") == CARRIED


def test_a_tokenizers_settings_alone_do_not_displace_the_bases_tokenizer(tmp_path):
    base = from_pretrained(folder_with(tmp_path / "base", built("llama"), CARRIED))
    ex.models.save_adapter(adapted(base, 1.0), tmp_path / "adapter")
    (tmp_path / "adapter" / "special_tokens_map.json").write_text("{}")
    ex.models.load_adapter(base, tmp_path / "adapter").save_pretrained(tmp_path / "merged")
    assert others_in(tmp_path / "merged") == CARRIED


def test_an_old_single_file_beside_new_shards_is_refused(tmp_path):
    built("llama").save_pretrained(tmp_path, max_shard_size=4000)
    ex.save(built("llama"), tmp_path / "model.safetensors")
    with pytest.raises(ex.RecordError, match="two sets of weights"):
        from_pretrained(tmp_path)


def test_small_adapters_and_codes_on_half_precision_are_saved_whole(tmp_path):
    model = adapted(nn.quantize(ex.cast(built("llama"), jnp.bfloat16), "*.k_proj"), 1e-3)
    model.save_pretrained(tmp_path)
    stored, layer = load_file(tmp_path / "model.safetensors"), model.model.layers[0].self_attn
    query, key = (np.float64(stored[f"model.layers.0.self_attn.{x}_proj.weight"]) for x in "qk")
    update = np.float64(layer.q_proj.lora_B) @ np.float64(layer.q_proj.lora_A)
    np.testing.assert_allclose(
        query - np.float64(layer.q_proj.base_layer.weight), update, atol=2e-7
    )
    codes = np.float64(layer.k_proj.codes) * np.float64(layer.k_proj.scale)[:, None]
    np.testing.assert_array_equal(key, codes)
    assert config_of(tmp_path)["dtype"] == "float32"
    model.save_pretrained(tmp_path, dtype=jnp.bfloat16)
    assert {x.dtype.name for x in ex.list_tensors(tmp_path).values()} == {"bfloat16"}
    assert config_of(tmp_path)["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "claim",
    [
        *({"model_type": x, "num_hidden_layers": 10**9} for x in ("llama", "bert", "vit", "gpt2")),
        {"model_type": "gpt2", "n_layer": 5000},
        {"model_type": "qwen2", "num_hidden_layers": 10**9, "use_sliding_window": True},
        {"model_type": "resnet", "depths": [1, 10**9, 1, 1], "architectures": None},
        {"model_type": "llama", "head_dim": 10**10},
        {"model_type": "llama", "vocab_size": 10**30},
    ],
    ids=str,
)
def test_a_config_far_larger_than_its_file_builds_nothing(claim, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(claim))
    ex.save({"weight": np.ones(1)}, tmp_path / "model.safetensors")
    for layer in (nn.Linear, nn.Conv2d):
        monkeypatch.setattr(layer, "__init__", None)
    for load in (from_pretrained, from_config):
        with pytest.raises(ex.ConfigError, match=list(claim)[1]):
            load(tmp_path)


def test_sizes_far_larger_than_the_file_allocate_nothing(tmp_path):
    folder_with(tmp_path, built("llama"), vocab_size=10**11, intermediate_size=10**11)
    with pytest.raises(ex.RecordError, match="100000000000"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("family", [Llama, GPT2, Bert, ViT, ResNet])
def test_a_copy_of_a_familys_file_and_a_subclass_load_and_save(family, tmp_path, monkeypatch):
    file = shutil.copy(sys.modules[family.__module__].__file__, tmp_path / "mine.py")
    spec = importlib.util.spec_from_file_location("mine", file)
    monkeypatch.setitem(sys.modules, "mine", mine := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(mine)
    if family is ResNet:
        model = ResNet(50, 2, stem_channels=4, blocks=[1] * 4, channels=[4] * 4).init(KEY)
        sizes = {"embedding_size": 4, "depths": [1] * 4, "hidden_sizes": [4] * 4}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "resnet", **sizes}))
        ex.save(model, tmp_path / "model.safetensors")
    else:
        (model := FAMILIES[family.__name__.lower()]()).save_pretrained(tmp_path)

    class Sub(family):
        def __init__(self, **settings):
            super().__init__(**settings)

    for cls in (getattr(mine, family.__name__), Sub):
        loaded = cls.from_pretrained(tmp_path)
        assert type(loaded) is cls
        if family is not ResNet:
            loaded.save_pretrained(tmp_path)
            loaded = from_pretrained(tmp_path)
        assert_close(loaded, model, 0)
