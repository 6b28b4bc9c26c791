"""The five models, written once over each contestant's own layers.

`layers` maps a PyTorch-style path to a kind and its sizes. `loss(net, x, y)` calls the layer at a
path as `net(path, x)`, and takes the functions between layers from `net` too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-2


class Workload(NamedTuple):
    layers: dict
    loss: Callable
    x: np.ndarray
    y: np.ndarray
    multiply_adds: int
    """Of the matrix products and convolutions in one forward pass."""


def _normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def _labels(classes, *shape):
    return np.random.default_rng(0).integers(0, classes, shape, np.int32)


def mlp(depth=48, width=32, batch=32):
    def loss(net, x, y):
        for index in range(depth - 1):
            x = net.relu(net(f"fc{index}", x))
        return ((net(f"fc{depth - 1}", x) - y) ** 2).mean()

    layers = {f"fc{index}": ("linear", width, width) for index in range(depth)}
    x = _normal(batch, width)
    return Workload(layers, loss, x, x[::-1].copy(), depth * batch * width**2)


def _image_workload(convolutions, loss):
    """`convolutions` holds (in, out, kernel, stride, groups, output side) for each name."""
    layers, multiply_adds = {}, 0
    for name, (inputs, outputs, kernel, stride, groups, side) in convolutions.items():
        layers[name] = ("conv", inputs, outputs, kernel, stride, groups)
        layers[f"{name}_norm"] = ("batch_norm", outputs)
        multiply_adds += 64 * side**2 * outputs * inputs // groups * kernel**2
    layers["head"] = ("linear", outputs, 10)
    return Workload(layers, loss, _normal(64, 3, 32, 32), _labels(10, 64), multiply_adds)


def _normed(net, name, x):
    return net(f"{name}_norm", net(name, x))


def resnet():
    convolutions = {"stem": (3, 16, 3, 1, 1, 32)}
    for i, (inputs, outputs, stride, side) in enumerate(
        [(16, 16, 1, 32), (16, 32, 2, 16), (32, 64, 2, 8)]
    ):
        if stride > 1:
            convolutions[f"skip{i}"] = (inputs, outputs, 1, stride, 1, side)
        convolutions[f"first{i}"] = (inputs, outputs, 3, stride, 1, side)
        convolutions[f"second{i}"] = (outputs, outputs, 3, 1, 1, side)

    def loss(net, x, y):
        x = net.relu(_normed(net, "stem", x))
        for i in range(3):
            branch = _normed(net, f"second{i}", net.relu(_normed(net, f"first{i}", x)))
            x = net.relu(branch + (_normed(net, f"skip{i}", x) if i else x))
        return net.cross_entropy(net("head", x.mean(net.spatial_axes)), y)

    return _image_workload(convolutions, loss)


def mobilenet():
    convolutions = {"stem": (3, 16, 3, 1, 1, 32)}
    for i, (channels, side) in enumerate([(16, 32), (32, 16), (64, 8)]):
        convolutions[f"depthwise{i}"] = (channels, channels, 3, 1, channels, side)
        convolutions[f"pointwise{i}"] = (channels, 2 * channels, 1, 1, 1, side)

    def loss(net, x, y):
        x = net.relu(_normed(net, "stem", x))
        for i in range(3):
            x = net.relu(_normed(net, f"depthwise{i}", x))
            x = net.max_pool(net.relu(_normed(net, f"pointwise{i}", x)))
        return net.cross_entropy(net("head", x.mean(net.spatial_axes)), y)

    return _image_workload(convolutions, loss)


def gpt(depth=4, width=128, heads=4, tokens=128, batch=8, vocabulary=4096):
    layers = {"wte": ("embedding", vocabulary, width), "wpe": ("embedding", tokens, width)}
    for block in (f"h.{index}" for index in range(depth)):
        layers |= {
            f"{block}.ln_1": ("layer_norm", width),
            f"{block}.attn.c_attn": ("linear", width, 3 * width),
            f"{block}.attn.c_proj": ("linear", width, width),
            f"{block}.ln_2": ("layer_norm", width),
            f"{block}.mlp.c_fc": ("linear", width, 4 * width),
            f"{block}.mlp.c_proj": ("linear", 4 * width, width),
        }
    layers["ln_f"] = ("layer_norm", width)

    def loss(net, x, y):
        x = net.dropout(net("wte", x[:, :-1]) + net.table("wpe"))
        for block in (f"h.{index}" for index in range(depth)):
            qkv = net(f"{block}.attn.c_attn", net(f"{block}.ln_1", x))
            qkv = qkv.reshape(batch, tokens, 3, heads, -1)
            mixed = net.causal_attention(*(qkv[:, :, part].swapaxes(1, 2) for part in range(3)))
            x = x + net.dropout(net(f"{block}.attn.c_proj", mixed.swapaxes(1, 2).reshape(x.shape)))
            hidden = net.gelu(net(f"{block}.mlp.c_fc", net(f"{block}.ln_2", x)))
            x = x + net.dropout(net(f"{block}.mlp.c_proj", hidden))
        logits = net("ln_f", x).reshape(-1, width) @ net.table("wte").T
        return net.cross_entropy(logits, y.reshape(-1))

    text = _labels(vocabulary, batch, tokens + 1)
    per_token = depth * (12 * width**2 + 2 * tokens * width) + vocabulary * width
    return Workload(layers, loss, text, text[:, 1:].copy(), batch * tokens * per_token)


def lstm():
    def loss(net, x, y):
        return net.cross_entropy(net("head", net("rnn", x).mean(1)), y)

    layers = {"rnn": ("lstm", 128, 256), "head": ("linear", 256, 10)}
    return Workload(layers, loss, _normal(32, 64, 128), _labels(10, 32), 32 * 64 * 384 * 1024)


WORKLOADS = {"mlp": mlp, "resnet": resnet, "mobilenet": mobilenet, "gpt": gpt, "lstm": lstm}


SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
NEW_TOKENS = 32
