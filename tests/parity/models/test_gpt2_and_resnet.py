"""Real checkpoints from the Hugging Face Hub, against PyTorch."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as T
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import embrax as ex
from embrax.models import GPT2, ResNet

run = jax.jit(lambda model, *inputs: model(*inputs))
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
# "The quick brown fox jumps over the", and "Hello, my dog is" padded on the left.
IDS = np.array([[464, 2068, 7586, 21831, 18045, 625, 262], [0, 0, 15496, 11, 616, 3290, 318]])
MASK = (IDS > 0).astype(int)


@pytest.fixture(autouse=True)
def _exact_and_without_gradients():
    with torch.no_grad(), jax.default_matmul_precision("highest"):
        yield


def resnet18_in_torch(w, x):
    def unit(x, conv, bn, stride):
        kernel = w[f"{conv}.weight"]
        x = T.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return T.batch_norm(x, *(w[f"{bn}.{name}"] for name in names))

    x = T.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        halves = f"{at}.downsample.0.weight" in w
        y = unit(x, f"{at}.conv1", f"{at}.bn1", 2 if halves else 1).relu()
        x = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if halves else x
        x = (x + unit(y, f"{at}.conv2", f"{at}.bn2", 1)).relu()
    return T.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def test_timm_resnet18_gives_pytorchs_logits():
    name = "timm/resnet18.a1_in1k"
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    expected = resnet18_in_torch(weights, torch.tensor(IMAGES))
    np.testing.assert_allclose(
        run(ResNet.from_pretrained(name), IMAGES), expected, rtol=0, atol=1e-4
    )


def test_transformers_resnet50_gives_pytorchs_logits():
    name = "microsoft/resnet-50"
    expected = transformers.ResNetForImageClassification.from_pretrained(name)(torch.tensor(IMAGES))
    logits = run(ResNet.from_pretrained(name), IMAGES)
    np.testing.assert_allclose(logits, expected.logits, rtol=0, atol=1e-4)


def test_a_headless_sharded_transformers_resnet_gives_its_features(tmp_path):
    sizes = {"embedding_size": 4, "hidden_sizes": [6, 8, 8, 12], "depths": [1, 2, 1, 1]}
    theirs = transformers.ResNetModel(transformers.ResNetConfig(layer_type="basic", **sizes)).eval()
    theirs.save_pretrained(tmp_path, max_shard_size="10KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    expected = theirs(torch.tensor(IMAGES)).pooler_output.flatten(1)
    np.testing.assert_allclose(run(ResNet.from_pretrained(tmp_path), IMAGES), expected, atol=1e-4)


@pytest.fixture(scope="module")
def gpt2():
    name = "distilbert/distilgpt2"
    return GPT2.from_pretrained(name), transformers.GPT2LMHeadModel.from_pretrained(name)


def test_distilgpt2_gives_pytorchs_logits_and_loss(gpt2):
    (ours, theirs), ids = gpt2, IDS[:1]
    expected = theirs(torch.tensor(ids), labels=torch.tensor(ids))
    # The logits are near -80, where PyTorch's own float32 head is up to 1.2e-4 from its float64.
    np.testing.assert_allclose(run(ours, ids), expected.logits, rtol=1e-6, atol=1e-4)
    np.testing.assert_allclose(jax.jit(GPT2.loss)(ours, ids), expected.loss, rtol=1e-5)


def test_distilgpt2_gives_pytorchs_logits_in_float64(x64):
    name, ids = "distilbert/distilgpt2", IDS[:1]
    expected = transformers.GPT2LMHeadModel.from_pretrained(name).double()(torch.tensor(ids)).logits
    logits = run(GPT2.from_pretrained(name, dtype="float64"), ids)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-9)


def test_distilgpt2_generates_the_same_tokens(gpt2):
    ours, theirs = gpt2
    options = {"attention_mask": torch.tensor(MASK), "do_sample": False, "pad_token_id": 50256}
    expected = theirs.generate(torch.tensor(IDS), max_new_tokens=24, **options)
    assert ours.generate(IDS, 24, attention_mask=MASK).tolist() == expected.tolist()


@pytest.mark.parametrize("tied", [True, False])
def test_an_exported_gpt2_loads_in_transformers_and_back(tied, tmp_path):
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    sizes |= {"n_inner": 8, "tie_word_embeddings": tied}
    ours = ex.map_params(GPT2(**sizes), lambda _, x: 20 * x if x.ndim == 2 else x)
    ours, file = ours.init(jax.random.key(0)).eval(), tmp_path / "model.safetensors"
    ex.save(ours, file, rename={"^(?!lm_head)": "transformer."}, transpose=["h.*.c_*.weight"])
    config = transformers.GPT2Config(**sizes)
    transformers.GPT2LMHeadModel(config).load_state_dict(load_file(file), strict=True)
    config.save_pretrained(tmp_path)
    ids = IDS % 11
    expected = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)(torch.tensor(ids)).logits
    np.testing.assert_allclose(run(ours, ids), expected, atol=1e-4)
    np.testing.assert_allclose(run(GPT2.from_pretrained(tmp_path), ids), expected, atol=1e-4)
