"""Every model type and option, at a tiny size, against transformers."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file
from scipy import stats

import embrax as ex
from embrax import nn
from embrax.models import from_config, from_pretrained
from embrax.models.parts import ACTIVATIONS
from tests.parity.models.tiny import (
    IDS,
    IMAGES,
    MASK,
    OWN,
    SIZES,
    assert_close,
    inputs,
    output,
    run,
    saved,
)

LM, LABELS = "ForCausalLM", {"num_labels": 3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 30.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
CASES = [
    ("Llama", LM, {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    ("Llama", LM, {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "hidden_act": "gelu"}),
    ("Llama", LM, {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "rms_norm_eps": 0.1}),
    ("Llama", LM, {"rope_parameters": LLAMA3}),
    ("Llama", "Model", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("Llama", "ForSequenceClassification", LABELS | {"pad_token_id": 1}),
    ("Mistral", LM, {"sliding_window": 3}),
    ("Mistral", "Model", {"sliding_window": None}),
    ("Qwen2", LM, {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("Qwen2", "Model", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 2}}),
    ("Qwen3", LM, {"head_dim": 16, "attention_bias": True, "rope_parameters": YARN}),
    ("GPT2", "LMHeadModel", {}),
    ("Bert", "Model", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("Bert", "ForMaskedLM", {}),
    ("Bert", "ForMaskedLM", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
    ("Bert", "ForSequenceClassification", LABELS),
    ("Bert", "ForTokenClassification", LABELS),
    ("Bert", "ForQuestionAnswering", {}),
    ("Roberta", "ForMaskedLM", {"hidden_act": "silu"}),
    ("Roberta", "ForSequenceClassification", LABELS),
    ("XLMRoberta", "ForTokenClassification", LABELS),
    ("XLMRoberta", "Model", {}),
    ("ViT", "ForImageClassification", LABELS),
    ("ViT", "Model", {"qkv_bias": False, "patch_size": (2, 4), "pooler_output_size": 5}),
]


@pytest.mark.parametrize(("family", "head", "settings"), CASES, ids=str)
def test_folders_give_the_same_outputs_both_ways(family, head, settings, tmp_path):
    theirs = saved(tmp_path / "theirs", family, head, "20KB", **json.loads(json.dumps(settings)))
    ours, arrays = from_pretrained(tmp_path / "theirs"), inputs(family)
    expected = output(theirs, *arrays)
    assert_close(run(ours, *arrays), expected, MASK)

    ours.save_pretrained(tmp_path / "ours", max_shard_size="15KB")
    again, report = type(theirs).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values()), report
    np.testing.assert_array_equal(output(again, *arrays), expected)
    assert T.AutoConfig.from_pretrained(tmp_path / "ours").architectures == [family + head]

    if head in (LM, "LMHeadModel"):
        ids, mask = IDS[:, ::-1].copy(), MASK[:, ::-1].copy()
        options = {"max_new_tokens": 9, "min_new_tokens": 9, "pad_token_id": 1}
        tokens = theirs.generate(torch.tensor(ids), attention_mask=torch.tensor(mask), **options)
        assert ours.generate(ids, attention_mask=mask, **options).tolist() == tokens.tolist()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_those_of_transformers(name):
    x = np.linspace(-7, 7, 29, dtype=np.float32)
    expected = T.activations.ACT2FN[name](torch.tensor(x))
    np.testing.assert_allclose(ACTIVATIONS[name](x), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("family", "head"), [("Qwen3", LM), ("Roberta", "ForMaskedLM"), ("ViT", "Model")]
)
def test_gradients_match_under_the_files_keys(family, head, tmp_path):
    theirs = saved(tmp_path, family, head, pad_token_id=1)
    ours, arrays = from_pretrained(tmp_path), inputs(family)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() == ex.params(ours).keys()
    weights = np.random.default_rng(0).standard_normal(output(theirs, *arrays).shape, np.float32)
    weights *= 1 if family == "ViT" else MASK[..., None]
    named = {"attention_mask": torch.tensor(MASK)} if family != "ViT" else {}
    (theirs(torch.tensor(arrays[0]), **named)[0] * torch.tensor(weights)).sum().backward()
    grads = jax.jit(ex.grad(lambda model: (model(*arrays) * weights).sum()))(ours)
    scale = max(float(np.abs(x).max()) for x in grads.values())
    for path, grad in grads.items():
        expected = theirs.get_parameter(ours.torch_name(path) if family == "ViT" else path).grad
        np.testing.assert_allclose(grad, 0 if expected is None else expected, atol=1e-5 * scale)


def edit_config(folder, *dropped, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(config))


def test_older_spellings_mean_the_same(tmp_path):
    theirs = saved(tmp_path, "Llama", LM, rope_parameters=dict(LLAMA3))
    scaling = {"type" if k == "rope_type" else k: x for k, x in LLAMA3.items() if k != "rope_theta"}
    older = {"rope_scaling": scaling, "rope_theta": 30, "torch_dtype": "bfloat16"}
    edit_config(tmp_path, "rope_parameters", "dtype", "head_dim", **older)
    assert_close(run(from_pretrained(tmp_path), IDS), output(theirs, IDS))
    assert from_pretrained(tmp_path, dtype="auto").lm_head.weight.dtype == "bfloat16"


def test_legacy_keys_of_a_pretraining_file_load(tmp_path):
    theirs = saved(tmp_path, "Bert", "ForPreTraining")
    record = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for key, x in theirs.state_dict().items()
    }
    (tmp_path / "model.safetensors").unlink()
    record["bert.embeddings.position_ids"] = torch.arange(64)[None]
    torch.save(record, tmp_path / "pytorch_model.bin")
    types = IDS % 2
    expected = output(theirs, IDS, MASK, token_type_ids=types)
    assert_close(run(from_pretrained(tmp_path), IDS, MASK, types), expected, MASK)
    body = from_pretrained(tmp_path, head=None)
    pooled = theirs.bert(torch.tensor(IDS)).pooler_output.detach()
    assert_close(body.pool(run(body, IDS)), pooled)


def test_a_vit_reads_a_state_dict_and_takes_other_sizes(tmp_path):
    theirs = saved(tmp_path, "ViT", "ForImageClassification", image_size=8)
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    ours = from_pretrained(tmp_path)
    expected = output(theirs, IMAGES, interpolate_pos_encoding=True)
    assert_close(jax.jit(lambda m: m(IMAGES, interpolate_pos_encoding=True))(ours), expected)
    with pytest.raises(ex.ShapeError, match="interpolate_pos_encoding"):
        ours(IMAGES)


@pytest.mark.parametrize(
    ("family", "head", "new"),
    [
        ("Bert", "ForMaskedLM", "ForSequenceClassification"),
        ("Roberta", "Model", "ForSequenceClassification"),
        ("Bert", "ForTokenClassification", "ForTokenClassification"),
        ("Qwen2", LM, "ForSequenceClassification"),
        ("ViT", "ForImageClassification", "ForImageClassification"),
    ],
)
def test_num_labels_gives_a_lazy_classifier_on_the_same_body(family, head, new, tmp_path):
    before = saved(tmp_path, family, head, pad_token_id=1)
    lazy = from_pretrained(tmp_path, num_labels=5)
    assert not ex.is_initialized(lazy)
    ours = lazy.init(jax.random.key(0))
    ours.save_pretrained(tmp_path)
    theirs = getattr(T, family + new).from_pretrained(tmp_path)
    expected = output(theirs, *inputs(family))
    assert expected.shape[-1] == 5
    assert_close(run(ours, *inputs(family)), expected, MASK)
    assert_close(*(output(x.base_model, *inputs(family)) for x in (theirs, before)))


def test_an_adapted_and_quantised_model_is_written_as_a_plain_one(tmp_path):
    saved(tmp_path, "Llama", LM, tie_word_embeddings=True)
    model = nn.add_lora(nn.quantize(from_pretrained(tmp_path), bits=4), "*.q_proj", "lm_head")
    model = ex.map_params(model, lambda path, x: x + 0.1 * ("lora_B" in path))
    model = model.init(jax.random.key(0))
    model.save_pretrained(tmp_path)
    assert_close(run(model, IDS), output(T.LlamaForCausalLM.from_pretrained(tmp_path), IDS))


def test_generation_follows_the_folders_settings(tmp_path):
    theirs = saved(tmp_path, "Llama", LM)
    plain = theirs.generate(torch.tensor(IDS[:, :7]), max_new_tokens=12, repetition_penalty=1.7)
    stops = [int(plain[0, 10]), int(plain[1, 12])]
    config = {"eos_token_id": stops, "pad_token_id": 0, "repetition_penalty": 1.7}
    T.GenerationConfig(max_new_tokens=12, **config).save_pretrained(tmp_path)
    expected = T.LlamaForCausalLM.from_pretrained(tmp_path).generate(torch.tensor(IDS[:, :7]))
    assert expected.shape[1] < 19
    padded = np.pad(expected, ((0, 0), (0, 19 - expected.shape[1])))
    assert from_pretrained(tmp_path).generate(IDS[:, :7]).tolist() == padded.tolist()


@pytest.mark.parametrize(
    "settings", [{"top_p": 0.6}, {"top_k": 9, "top_p": 0.8}, {"min_p": 0.3}], ids=str
)
def test_samples_follow_the_distribution_of_transformers(settings, tmp_path):
    theirs = saved(tmp_path, "Llama", LM)
    settings = {"temperature": 1.5, "repetition_penalty": 1.3, "do_sample": True} | settings
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    scores = theirs.generate(torch.tensor(IDS[:1, :4]), **options, **settings).scores[0][0]
    prompts = np.tile(IDS[0, :4], (2000, 1))
    tokens = from_pretrained(tmp_path).generate(prompts, 1, rng=jax.random.key(0), **settings)
    shares, expected = np.bincount(tokens[:, -1], minlength=37) / 2000, scores.softmax(0).numpy()
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.04)


def test_a_masked_head_that_merging_unties_keeps_its_bias(tmp_path):
    theirs = saved(tmp_path, "Bert", "ForMaskedLM")
    model = nn.add_lora(from_pretrained(tmp_path), "*.decoder").init(jax.random.key(0))
    model.save_pretrained(tmp_path)
    assert_close(output(T.BertForMaskedLM.from_pretrained(tmp_path), IDS), output(theirs, IDS))


@pytest.mark.parametrize(("family", "head"), [("Mistral", LM), ("GPT2", "LMHeadModel")])
def test_without_a_mask_padding_is_found_as_transformers_finds_it(family, head, tmp_path):
    theirs, ids = saved(tmp_path, family, head, pad_token_id=1), IDS[:, ::-1].copy()
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    expected = theirs.generate(torch.tensor(ids), **options).tolist()
    assert from_pretrained(tmp_path).generate(ids, **options).tolist() == expected


def test_rotary_settings_that_transformers_does_not_read_change_nothing(tmp_path):
    saved(tmp_path, "Qwen3", LM, rope_parameters=YARN | {"attn_factor": 0.5, "other": 3})
    expected = output(T.AutoModelForCausalLM.from_pretrained(tmp_path), IDS)
    assert_close(run(from_pretrained(tmp_path), IDS), expected)


def test_new_scaling_is_on_the_files_base_also_once_saved(tmp_path):
    base = {"rope_theta": 1e6}
    saved(tmp_path, "Qwen2", LM, rope_parameters=base | {"rope_type": "default"})
    expected = output(
        T.Qwen2ForCausalLM.from_pretrained(tmp_path, rope_parameters=YARN | base), IDS
    )
    ours = from_pretrained(tmp_path, rope_parameters=YARN)
    assert_close(run(ours, IDS), expected)
    ours.save_pretrained(tmp_path)
    assert_close(output(T.AutoModelForCausalLM.from_pretrained(tmp_path), IDS), expected)


def test_one_label_in_place_of_a_classification_gives_a_folder_that_transformers_reads(tmp_path):
    about = LABELS | {"problem_type": "single_label_classification"}
    saved(tmp_path, "Roberta", "ForSequenceClassification", **about)
    ours = from_pretrained(tmp_path, num_labels=1).init(jax.random.key(0))
    ours.save_pretrained(tmp_path)
    theirs = T.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_close(run(ours, IDS, MASK), output(theirs, IDS, MASK))


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("Qwen2", LM),
        ("Qwen3", "ForSequenceClassification"),
        ("GPT2", "LMHeadModel"),
        ("Bert", "ForMaskedLM"),
        ("Roberta", "ForSequenceClassification"),
        ("ViT", "Model"),
        ("ResNet", "ForImageClassification"),
    ],
)
def test_every_tensor_of_a_new_model_starts_as_in_transformers(family, head, tmp_path):
    settings = SIZES | OWN.get(family, {}) | {"initializer_range": 0.3, "pad_token_id": 1}
    if family == "ResNet":
        settings = {"embedding_size": 32, "hidden_sizes": [32, 64, 32, 32], "depths": [1] * 4}
    config = getattr(T, f"{family}Config")(**settings, num_labels=40)
    getattr(T, family + head)(config).save_pretrained(tmp_path)
    theirs = ex.params(from_pretrained(tmp_path))
    for path, ours in ex.params(from_config(tmp_path).init(jax.random.key(0))).items():
        ours, expected = np.asarray(ours), np.asarray(theirs[path])
        np.testing.assert_array_equal(ours == 0, expected == 0, err_msg=path)
        assert stats.ks_2samp(ours.ravel(), expected.ravel()).pvalue > 1e-5, path
