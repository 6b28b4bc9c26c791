"""The models and their data. The peers share one definition of each, over their own layers.

`layers` maps a PyTorch-style path to a kind and its sizes. `net(path, x)` calls that layer, and
`net` also has the functions between layers. embrax runs its own models, on the same paths.
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 1e-2


class Workload(NamedTuple):
    family: str
    sizes: dict
    layers: dict
    batch: dict
    multiply_adds: int
    """Of the matrix products and convolutions in one forward pass."""
    loss: Callable | None = None
    """`None` for generation."""
    dropout: float = 0.0
    trained: str = ""
    """What the paths of trained layers hold. The others are frozen in bfloat16."""
    features: Callable | None = None
    """For generation: `features(net, sizes, ids, positions, attend)`."""
    cache: tuple = ()
    """For generation: the tied table's path, the layers, the heads of keys, and their size."""


def weight(path, shape):
    """The same first value for every contestant, in PyTorch's layout."""
    if len(shape) < 2:
        return np.full(shape, path.endswith(("weight", "running_var")), np.float32)
    spread = 0.02 if len(shape) == 2 else math.prod(shape[1:]) ** -0.5
    values = np.random.default_rng(zlib.crc32(path.encode())).random(shape, np.float32)
    return (values - 0.5) * np.float32(spread * 12**0.5)


def _integers(limit, *shape):
    return np.random.default_rng(0).integers(0, limit, shape, np.int32)


def _normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _split_heads(qkv, heads):
    """Three arrays `(N, L, heads, size)`."""
    qkv = qkv.reshape(*qkv.shape[:2], 3, heads, -1)
    return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]


def gpt2_features(net, sizes, ids, positions, attend):
    x = net.dropout(net("wte", ids) + net("wpe", positions))
    for index in range(sizes["n_layer"]):
        block = f"h.{index}"
        qkv = net(f"{block}.attn.c_attn", net(f"{block}.ln_1", x))
        mixed = attend(index, *_split_heads(qkv, sizes["n_head"]))
        x = x + net.dropout(net(f"{block}.attn.c_proj", mixed.reshape(x.shape)))
        hidden = net.gelu(net(f"{block}.mlp.c_fc", net(f"{block}.ln_2", x)), True)
        x = x + net.dropout(net(f"{block}.mlp.c_proj", hidden))
    return net("ln_f", x)


def gpt2(tiny, dropout=0.0, generates=False):
    vocabulary, tokens, width, depth, heads = (
        (99, 64, 32, 2, 2) if tiny else (50257, 1024, 768, 12, 12)
    )
    names = "vocab_size", "n_positions", "n_embd", "n_layer", "n_head"
    sizes = dict(zip(names, (vocabulary, tokens, width, depth, heads), strict=True))
    layers = {"wte": ("embedding", vocabulary, width), "wpe": ("embedding", tokens, width)}
    for block in (f"h.{index}" for index in range(depth)):
        layers |= {f"{block}.ln_{i}": ("layer_norm", width) for i in (1, 2)}
        layers |= {
            f"{block}.attn.c_attn": ("linear", width, 3 * width),
            f"{block}.attn.c_proj": ("linear", width, width),
            f"{block}.mlp.c_fc": ("linear", width, 4 * width),
            f"{block}.mlp.c_proj": ("linear", 4 * width, width),
        }
    layers["ln_f"] = ("layer_norm", width)
    blocks, head = depth * 12 * width**2, vocabulary * width
    if generates:
        ids = _integers(vocabulary, 8, tokens // 8)
        work = 2 * ids.size * blocks + ids.size * head
        own = {"features": gpt2_features, "cache": ("wte", depth, heads, width // heads)}
        return Workload("gpt2", sizes, layers, {"ids": ids}, work, **own)

    def loss(net, batch):
        def attend(_, *qkv):
            return net.attention(*qkv, is_causal=True)

        x = gpt2_features(net, sizes, batch["ids"], net.arange(tokens), attend)
        logits = net.tied("wte", x.reshape(-1, width))
        return net.cross_entropy(logits, batch["next"].reshape(-1))

    ids = _integers(vocabulary, 2 if tiny else 16, tokens)
    batch = {"ids": ids, "next": np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)}
    work = ids.size * (blocks + head + depth * tokens * width)  # Causal attention does half.
    return Workload("gpt2", sizes, layers, batch, work, loss, dropout)


def llama_features(net, sizes, ids, positions, attend, adapted=()):
    size = sizes["hidden_size"] // sizes["num_attention_heads"]
    cos, sin = net.cos_and_sin(
        positions[:, None, None] * 1e4 ** (-2 * net.arange(size // 2) / size)
    )

    def project(path, x):
        y = net(path, x)
        y = y + net(f"{path}.lora_B", net(f"{path}.lora_A", x)) if path.endswith(adapted) else y
        return y.reshape(*x.shape[:2], -1, size)

    def rotate(x):
        first, second = x[..., : size // 2], x[..., size // 2 :]
        return net.joined([first * cos - second * sin, second * cos + first * sin], like=x)

    x = net("model.embed_tokens", ids)
    for index in range(sizes["num_hidden_layers"]):
        at = f"model.layers.{index}"
        y = net(f"{at}.input_layernorm", x)
        query, key, value = (project(f"{at}.self_attn.{name}_proj", y) for name in "qkv")
        mixed = attend(index, rotate(query), rotate(key), value)
        x = x + net(f"{at}.self_attn.o_proj", mixed.reshape(x.shape))
        y = net(f"{at}.post_attention_layernorm", x)
        gated = net.silu(net(f"{at}.mlp.gate_proj", y)) * net(f"{at}.mlp.up_proj", y)
        x = x + net(f"{at}.mlp.down_proj", gated)
    return net("model.norm", x)


def smollm2(tiny, generates=False):
    """Training adapts the queries and values with LoRA of rank 8."""
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    values = (99, 32, 48, 2, 4, 2) if tiny else (49152, 576, 1536, 30, 9, 3)
    sizes = dict(zip((*names, "num_attention_heads", "num_key_value_heads"), values, strict=True))
    (vocabulary, width, inner, depth, heads, groups), tokens = values, 64 if tiny else 1024
    narrow, adapted = width // heads * groups, () if generates else ("q_proj", "v_proj")
    matrices = {f"self_attn.{x}_proj": (width, narrow if x in "kv" else width) for x in "qkvo"}
    matrices |= {f"mlp.{x}_proj": (width, inner) for x in ("gate", "up")}
    matrices["mlp.down_proj"] = inner, width
    for name in (f"self_attn.{x}" for x in adapted):
        matrices |= {f"{name}.lora_A": (width, 8), f"{name}.lora_B": (8, matrices[name][1])}
    layers = {"model.embed_tokens": ("embedding", vocabulary, width)}
    for at in (f"model.layers.{index}" for index in range(depth)):
        layers |= {f"{at}.{name}": ("matrix", *shape) for name, shape in matrices.items()}
        layers |= {f"{at}.{x}_layernorm": ("rms_norm", width) for x in ("input", "post_attention")}
    layers["model.norm"] = ("rms_norm", width)
    blocks, head = depth * sum(map(math.prod, matrices.values())), vocabulary * width
    if generates:
        ids = _integers(vocabulary, 8, tokens // 8)
        cache = "model.embed_tokens", depth, groups, width // heads
        own = {"features": llama_features, "cache": cache}
        return Workload("llama", sizes, layers, {"ids": ids}, ids.size * (2 * blocks + head), **own)

    def loss(net, batch):
        def attend(_, *qkv):
            return net.attention(*qkv, is_causal=True)

        x = llama_features(net, sizes, batch["ids"], net.arange(tokens), attend, adapted)
        logits = net.tied("model.embed_tokens", x.reshape(-1, width))
        return net.cross_entropy(logits, batch["next"].reshape(-1))

    ids = _integers(vocabulary, 2 if tiny else 8, tokens)
    batch = {"ids": ids, "next": np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)}
    # A frozen weight takes part in two of a step's three products.
    work = ids.size * (2 * (blocks + head) // 3 + depth * tokens * width)
    return Workload("llama", sizes, layers, batch, work, loss, trained=".lora_")


def resnet50(tiny):
    blocks, stem, images, side = ((1, 1, 1, 1), 8, 8, 32) if tiny else ((3, 4, 6, 3), 64, 256, 224)
    channels = [4 * stem << stage for stage in range(4)]
    layers, work, names = {}, [], []

    def add(conv, norm, inputs, outputs, kernel, stride, side):
        layers.update(
            {conv: ("conv", inputs, outputs, kernel, stride), norm: ("batch_norm", outputs)}
        )
        work.append(images * side**2 * inputs * outputs * kernel**2)

    add("conv1", "bn1", 3, stem, 7, 2, side // 2)
    inputs, size = stem, side // 4
    for stage, (count, outputs) in enumerate(zip(blocks, channels, strict=True)):
        for index in range(count):
            names.append(at := f"layer{stage + 1}.{index}")
            stride, narrow = 2 if stage and not index else 1, outputs // 4
            add(f"{at}.conv1", f"{at}.bn1", inputs, narrow, 1, 1, size)
            size //= stride
            add(f"{at}.conv2", f"{at}.bn2", narrow, narrow, 3, stride, size)
            add(f"{at}.conv3", f"{at}.bn3", narrow, outputs, 1, 1, size)
            if not index:
                add(f"{at}.downsample.0", f"{at}.downsample.1", inputs, outputs, 1, stride, size)
            inputs = outputs
    layers["fc"] = ("linear", inputs, 1000)

    def loss(net, batch):
        x = net.max_pool(net.relu(net("bn1", net("conv1", net.images(batch["x"])))))
        for at in names:
            y = net.relu(net(f"{at}.bn1", net(f"{at}.conv1", x)))
            y = net.relu(net(f"{at}.bn2", net(f"{at}.conv2", y)))
            if at.endswith(".0"):
                x = net(f"{at}.downsample.1", net(f"{at}.downsample.0", x))
            x = net.relu(x + net(f"{at}.bn3", net(f"{at}.conv3", y)))
        return net.cross_entropy(net("fc", x.mean(net.spatial_axes)), batch["y"])

    sizes = {"stem_channels": stem, "blocks": blocks, "channels": channels}
    batch = {"x": _normal(images, 3, side, side), "y": _integers(1000, images)}
    return Workload("resnet", sizes, layers, batch, sum(work), loss)


def bert(tiny):
    """Each row has from a quarter to all of its tokens. A head labels each real token."""
    vocabulary, tokens, width, depth, heads = (
        (99, 64, 32, 2, 2) if tiny else (30522, 512, 768, 12, 12)
    )
    layers = {
        "words": ("embedding", vocabulary, width),
        "places": ("embedding", tokens, width),
        "norm": ("layer_norm", width),
        "head": ("linear", width, 16),
    }
    blocks = [f"encoder.layers.{index}" for index in range(depth)]
    for block in blocks:
        layers |= {f"{block}.norm{i}": ("layer_norm", width) for i in (1, 2)}
        layers |= {
            f"{block}.self_attn.in_proj": ("linear", width, 3 * width),
            f"{block}.self_attn.out_proj": ("linear", width, width),
            f"{block}.linear1": ("linear", width, 4 * width),
            f"{block}.linear2": ("linear", 4 * width, width),
        }

    def loss(net, batch):
        x = net.dropout(net("norm", net("words", batch["ids"]) + net("places", net.arange(tokens))))
        for block in blocks:
            qkv = _split_heads(net(f"{block}.self_attn.in_proj", x), heads)
            mixed = net.attention(*qkv, mask=batch["real"][:, None, None]).reshape(x.shape)
            x = net(f"{block}.norm1", x + net.dropout(net(f"{block}.self_attn.out_proj", mixed)))
            hidden = net.dropout(net.gelu(net(f"{block}.linear1", x), False))
            x = net(f"{block}.norm2", x + net.dropout(net(f"{block}.linear2", hidden)))
        return net.cross_entropy(net("head", x).reshape(-1, 16), batch["y"].reshape(-1))

    ids = _integers(vocabulary, 4 if tiny else 64, tokens)
    real = np.arange(tokens) <= tokens // 4 + _integers(tokens - tokens // 4, len(ids), 1)
    batch = {"ids": ids, "real": real, "y": np.where(real, ids % 16, -100)}
    sizes = {
        "vocabulary": vocabulary,
        "tokens": tokens,
        "width": width,
        "depth": depth,
        "heads": heads,
    }
    work = depth * width * (ids.size * 12 * width + 2 * tokens * int(real.sum()))
    return Workload("bert", sizes, layers, batch, work, loss, 0.1)


def lstm(tiny):
    rows, steps, inputs, hidden = (4, 8, 8, 16) if tiny else (128, 256, 512, 1024)

    def loss(net, batch):
        return net.cross_entropy(net("head", net("rnn", batch["x"]).mean(1)), batch["y"])

    layers = {"rnn": ("lstm", inputs, hidden), "head": ("linear", hidden, 16)}
    batch = {"x": _normal(rows, steps, inputs), "y": _integers(16, rows)}
    work = rows * steps * 4 * hidden * (inputs + 3 * hidden)
    return Workload("lstm", {"inputs": inputs, "hidden": hidden}, layers, batch, work, loss)


WORKLOADS = {
    "gpt2": gpt2,
    "gpt2-dropout": functools.partial(gpt2, dropout=0.1),
    "resnet50": resnet50,
    "bert": bert,
    "lstm": lstm,
    "generate": functools.partial(gpt2, generates=True),
    "smollm2-lora": smollm2,
    "smollm2-generate": functools.partial(smollm2, generates=True),
}
"""Generation doubles the length of its prompts."""
