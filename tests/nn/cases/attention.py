from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.testing import Case, ErrorCase

normal = np.random.default_rng(0).standard_normal


def affine(layer, x):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def multihead(module, query, key, value, key_padding_mask=None, is_causal=False):
    """For packed weights and batch-first inputs, a head at a time."""
    biases = [0] * 3 if module.in_proj_bias is None else np.split(module.in_proj_bias, 3)
    parts = zip((query, key, value), np.split(module.in_proj_weight, 3), biases, strict=True)
    q, k, v = (np.split(x @ w.T + b, module.num_heads, -1) for x, w, b in parts)
    outputs, weights = [], []
    for head in range(module.num_heads):
        scores = q[head] @ k[head].transpose(0, 2, 1) / np.sqrt(q[head].shape[-1])
        if key_padding_mask is not None:
            scores = np.where(key_padding_mask[:, None], -np.inf, scores)
        if is_causal:
            scores = scores + np.triu(np.full(scores.shape[1:], -np.inf), 1)
        weights.append(softmax(scores))
        outputs.append(weights[-1] @ v[head])
    return affine(module.out_proj, np.concatenate(outputs, -1)), np.mean(weights, 0)


def rotary(module, input, positions=None, offset=0):
    """For `(..., L, dim)`, by complex multiplication."""
    half = module.rotary_dim // 2
    places = (np.arange(input.shape[-2]) if positions is None else positions) + offset
    output = np.array(input, np.float64)
    for i in range(half):
        a, b = (2 * i, 2 * i + 1) if module.interleaved else (i, i + half)
        z = (input[..., a] + 1j * input[..., b]) * np.exp(1j * places / module.base ** (i / half))
        output[..., a], output[..., b] = z.real, z.imag
    return output


def layer_norm(norm, x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + norm.eps)
    return x * norm.weight + (0 if norm.bias is None else norm.bias)


def block(layer, x, memory=None, padding=None, is_causal=False):
    """For a layer whose activation is tanh."""
    branches = [lambda x: multihead(layer.self_attn, x, x, x, padding, is_causal)[0]]
    if memory is not None:
        branches.append(lambda x: multihead(layer.multihead_attn, x, memory, memory)[0])
    branches.append(lambda x: affine(layer.linear2, np.tanh(affine(layer.linear1, x))))
    for index, branch in enumerate(branches, 1):
        norm = partial(layer_norm, getattr(layer, f"norm{index}"))
        x = x + branch(norm(x)) if layer.norm_first else norm(x + branch(x))
    return x


def blocks(module, x, memory=None):
    for layer in module.layers:
        x = block(layer, x, memory)
    return x if module.norm is None else layer_norm(module.norm, x)


SMALL = {"dim_feedforward": 3, "dropout": 0.0, "activation": jax.numpy.tanh, "batch_first": True}
PADDING = np.array([[False, False, True], [False, False, False]])
SOURCE, TARGET = normal((2, 3, 4)), normal((2, 2, 4))

CASES = [
    Case(
        "MultiheadAttention",
        partial(nn.MultiheadAttention, 4, 2, 0.3, batch_first=True),
        (TARGET, SOURCE, normal((2, 3, 4))),
        multihead,
        kwargs={"key_padding_mask": PADDING},
        modes_differ=True,
        random=True,
    ),
    Case("RotaryEmbedding", partial(nn.RotaryEmbedding, 4), (SOURCE,), rotary, {"offset": 2}),
    Case(
        "TransformerEncoderLayer",
        partial(nn.TransformerEncoderLayer, 4, 2, **SMALL),
        (SOURCE,),
        lambda layer, x, src_key_padding_mask: block(layer, x, padding=src_key_padding_mask),
        kwargs={"src_key_padding_mask": PADDING},
    ),
    Case(
        "TransformerDecoderLayer",
        partial(nn.TransformerDecoderLayer, 4, 2, **SMALL, norm_first=True, bias=False),
        (TARGET, SOURCE),
        lambda layer, x, memory, tgt_is_causal: block(layer, x, memory, is_causal=tgt_is_causal),
        kwargs={"tgt_is_causal": True},
    ),
    Case(
        "TransformerEncoder",
        partial(nn.TransformerEncoder, nn.TransformerEncoderLayer(4, 2, **SMALL, bias=False), 1),
        (SOURCE,),
        blocks,
    ),
    Case(
        "TransformerDecoder",
        partial(nn.TransformerDecoder, nn.TransformerDecoderLayer(4, 2, **SMALL, bias=False), 1),
        (TARGET, SOURCE),
        blocks,
    ),
    Case(
        "Transformer",
        partial(nn.Transformer, 4, 2, 1, 1, **SMALL, norm_first=True, bias=False),
        (SOURCE, TARGET),
        lambda model, src, tgt: blocks(model.decoder, tgt, blocks(model.encoder, src)),
    ),
]


def call(make, *args, **kwargs):
    return lambda: jax.eval_shape(lambda: make().init(jax.random.key(0)).eval()(*args, **kwargs))


attention = partial(call, partial(nn.MultiheadAttention, 4, 2, batch_first=True))
encoder = partial(nn.TransformerEncoderLayer, 4, 2, 3)
rope = partial(call, partial(nn.RotaryEmbedding, 4))

ERRORS = [
    ErrorCase(
        "MultiheadAttention-heads", partial(nn.MultiheadAttention, 4, 3), ex.ConfigError, "4 and 3"
    ),
    ErrorCase(
        "MultiheadAttention-features",
        attention(SOURCE[..., :3], SOURCE, SOURCE),
        ex.ShapeError,
        r"\(N, L, 4\).*got \(2, 3, 3\)",
    ),
    ErrorCase(
        "MultiheadAttention-batch",
        attention(SOURCE, SOURCE[:1], SOURCE[:1]),
        ex.ShapeError,
        r"got \(2, 3, 4\), \(1, 3, 4\)",
    ),
    ErrorCase(
        "MultiheadAttention-padding",
        attention(SOURCE, SOURCE, SOURCE, PADDING.T),
        ex.ShapeError,
        r"key_padding_mask must have shape \(2, 3\), but got \(3, 2\)",
    ),
    ErrorCase(
        "MultiheadAttention-integer-mask",
        attention(SOURCE, SOURCE, SOURCE, PADDING.astype(int)),
        ex.ShapeError,
        "must be boolean",
    ),
    ErrorCase(
        "MultiheadAttention-mask",
        attention(SOURCE, SOURCE, SOURCE, attn_mask=np.zeros((2, 3, 3))),
        ex.ShapeError,
        r"\(3, 3\) or \(4, 3, 3\), but got \(2, 3, 3\)",
    ),
    ErrorCase("RotaryEmbedding-odd", partial(nn.RotaryEmbedding, 5), ex.ConfigError, "even.*5"),
    ErrorCase("RotaryEmbedding-base", partial(nn.RotaryEmbedding, 4, 0), ex.ConfigError, "base"),
    ErrorCase("RotaryEmbedding-rank", rope(np.zeros(4)), ex.ShapeError, "seq_dim=-2"),
    ErrorCase("RotaryEmbedding-count", rope(SOURCE, np.arange(1)), ex.ShapeError, r"got \(1,\)"),
    ErrorCase(
        "TransformerEncoderLayer-activation",
        partial(encoder, activation="swish"),
        ex.ConfigError,
        "'gelu', but got 'swish'",
    ),
    ErrorCase(
        "TransformerEncoderLayer-padding",
        call(encoder, SOURCE, src_key_padding_mask=PADDING),
        ex.ShapeError,
        r"src_key_padding_mask must have shape \(3, 2\)",
    ),
    ErrorCase(
        "TransformerEncoder-class",
        partial(nn.TransformerEncoder, nn.TransformerEncoderLayer, 2),
        ex.ConfigError,
        "takes an ex.Module",
    ),
    ErrorCase(
        "Transformer-batch",
        call(partial(nn.Transformer, 4, 2, 1, 1, 3), SOURCE, TARGET),
        ex.ShapeError,
        r"decoder.layers.0.multihead_attn .*got \(2, 2, 4\), \(2, 3, 4\)",
    ),
]
