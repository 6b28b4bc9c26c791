import json

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import embrax as ex
from embrax.models import ResNet

SMALL = {"stem_channels": 4, "blocks": [1, 2, 1, 1], "channels": [4, 8, 8, 12]}
CONFIG = {"model_type": "resnet", "embedding_size": 4, "num_labels": 3}
CONFIG |= {"depths": SMALL["blocks"], "hidden_sizes": SMALL["channels"]}


def draw_weights(model):
    rng, weights = np.random.default_rng(0), {}
    for path, x in (ex.params(model) | ex.buffers(model)).items():
        low = 0.5 if len(x.shape) == 1 and path.endswith(("weight", "var")) else -0.5
        weights[path] = rng.uniform(low, low + 1, x.shape).astype(np.float32)
    return weights


def reference(w, x):
    def windows(x, size, stride, fill=0.0):
        x = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2], constant_values=fill)
        return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def unit(x, conv, bn, stride):
        kernel = w[f"{conv}.weight"]
        x = np.einsum("nchwij,ocij->nhwo", windows(x, kernel.shape[-1], stride), kernel)
        x = (x - w[f"{bn}.running_mean"]) / np.sqrt(w[f"{bn}.running_var"] + 1e-5)
        return (x * w[f"{bn}.weight"] + w[f"{bn}.bias"]).transpose(0, 3, 1, 2)

    x = windows(unit(x.astype(float), "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((-1, -2))
    for block, stride in {"1.0": 1, "2.0": 2, "2.1": 1, "3.0": 2, "4.0": 2}.items():
        at, y = f"layer{block}", x
        strides = (1, stride, 1) if f"{at}.conv3.weight" in w else (stride, 1)
        for index, step in enumerate(strides, 1):
            y = unit(y.clip(0), f"{at}.conv{index}", f"{at}.bn{index}", step)
        if f"{at}.downsample.0.weight" in w:
            x = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean((2, 3)) @ w["fc.weight"].T + w["fc.bias"]


@pytest.mark.parametrize(("depth", "count"), [(18, 11689512), (34, 21797672), (50, 25557032)])
def test_parameter_counts_are_the_published_ones(depth, count):
    assert ex.num_params(ResNet(depth)) == count


@pytest.mark.parametrize(("depth", "layer_type"), [(18, "basic"), (50, "bottleneck")])
def test_a_folder_loads_and_matches_the_definition(depth, layer_type, tmp_path):
    weights = draw_weights(ResNet(depth, 3, **SMALL))
    ex.save(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"layer_type": layer_type}))
    images = np.random.default_rng(1).standard_normal((2, 3, 37, 34), np.float32)
    logits = jax.jit(ResNet.__call__)(ResNet.from_pretrained(tmp_path), images)
    np.testing.assert_allclose(logits, reference(weights, images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"architecture": "resnet50d"}, "architecture"),
        ({"architecture": "resnet18", "global_pool": "max"}, "global_pool"),
        ({"architecture": "resnet18", "model_args": {"output_stride": 8}}, "model_args"),
        (CONFIG | {"hidden_act": "gelu"}, "hidden_act"),
        (CONFIG | {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        (CONFIG | {"downsample_in_first_stage": True}, "downsample_in_first_stage"),
        ({"model_type": "vit"}, "model_type"),
        ({}, "model_type"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(config, key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ex.ConfigError, match=rf"config\.json .*'{key}'"):
        ResNet.from_pretrained(tmp_path)


def test_mistakes_are_refused():
    with pytest.raises(ex.ConfigError, match="depth must be one of"):
        ResNet(20)
    with pytest.raises(ex.ConfigError, match="four stages"):
        ResNet(blocks=[1, 1])
    with pytest.raises(ex.ShapeError, match="but got uint8"):
        ResNet(**SMALL)(np.zeros((1, 3, 8, 8), np.uint8))


def test_a_list_of_images_is_a_batch():
    model = ex.load_record(ResNet(**SMALL), draw_weights(ResNet(**SMALL))).eval()
    images = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
    np.testing.assert_array_equal(model(list(images)), model(images))
