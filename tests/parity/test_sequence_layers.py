"""Recurrent layers and attention against PyTorch, on what its module table leaves out."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers import LlamaConfig
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama

import embrax as ex
from embrax import nn
from tests.parity.agreement import assert_agrees, normal


def assert_layers_agree(name, args, options, ours, theirs, *inputs):
    """`ours` and `theirs` take a layer and the inputs. Checks the parameters' gradients too."""
    twin = getattr(torch.nn, name)(*args, **options).double()
    layer = getattr(nn, name)(*args, **options)
    paths = list(twin.state_dict())
    assert list(ex.params(layer)) == paths
    weights = [normal(*x.shape, seed=i) / 2 for i, x in enumerate(twin.parameters())]

    def flat(outputs, join):
        return join([x.reshape(-1) for x in jax.tree.leaves(outputs)])

    def run_ours(*arrays):
        filled = ex.replace(layer, dict(zip(paths, arrays, strict=False)))
        return flat(ours(filled, *arrays[len(paths) :]), jax.numpy.concatenate)

    def run_theirs(*tensors):
        def filled(*args, **kwargs):
            held = dict(zip(paths, tensors, strict=False))
            return torch.func.functional_call(twin, held, args, kwargs)

        return flat(theirs(filled, *tensors[len(paths) :]), torch.cat)

    assert_agrees(run_ours, run_theirs, *weights, *inputs)


def as_tensors(options):
    return {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 2})],
)
def test_lengths_agree_with_packed_sequences(name, options):
    lengths = [2, 5, 1]
    states = [normal(4, 3, options.get("proj_size", 4)), normal(4, 3, 4, seed=2)]

    def ours(layer, x, *hx):
        return layer(x, hx if name == "LSTM" else hx[0], lengths=lengths)

    def theirs(layer, x, *hx):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, last = layer(packed, hx if name == "LSTM" else hx[0])
        return pad_packed_sequence(output, batch_first=True, total_length=6)[0], last

    options = {**options, "batch_first": True, "bidirectional": True}
    inputs = normal(3, 6, 2), *states[: 1 + (name == "LSTM")]
    assert_layers_agree(name, (2, 4, 2), options, ours, theirs, *inputs)


def mask(kind, *shape):
    """A mask of the given kind that hides some keys, but never the first."""
    hidden = normal(*shape, seed=3) > 0.3
    hidden[..., 0] = False
    return {None: None, bool: hidden, float: np.where(hidden, -np.inf, normal(*shape))}[kind]


kinds = st.sampled_from([None, bool, float])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@given(
    st.fixed_dictionaries(
        dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], st.booleans())
        | dict.fromkeys(["kdim", "vdim"], st.sampled_from([6, 5]))
    ),
    st.fixed_dictionaries(dict.fromkeys(["need_weights", "average_attn_weights"], st.booleans())),
    kinds,
    kinds,
    st.sampled_from([(), (4,)]),
)
def test_multihead_attention(options, call, padding_kind, mask_kind, per_head):
    sizes = (3, 6), (4, options["kdim"]), (4, options["vdim"])
    inputs = [normal(2, *size, seed=i) for i, size in enumerate(sizes)]
    call |= {
        "key_padding_mask": mask(padding_kind, 2, 4),
        "attn_mask": mask(mask_kind, *per_head, 3, 4),
    }
    assert_layers_agree(
        "MultiheadAttention",
        (6, 2),
        options,
        lambda layer, *x: layer(*x, **call),
        lambda layer, *x: layer(*x, **as_tensors(call)),
        *(x if options["batch_first"] else x.swapaxes(0, 1) for x in inputs),
    )


def test_functional_multihead_attention_with_static_keys():
    def through(functional):
        def run(x, in_weight, out_weight, out_bias, k, v):
            weights = in_weight, None, None, None, True, 0.0, out_weight, out_bias
            forward = functional.multi_head_attention_forward
            return forward(x, x, x, 6, 2, *weights, static_k=k, static_v=v)[0]

        return run

    arrays = normal(3, 2, 6), normal(18, 6), normal(6, 6), normal(6)
    static = normal(4, 5, 3), normal(4, 5, 3, seed=2)
    assert_agrees(through(nn.functional), through(torch.nn.functional), *arrays, *static)


def test_causal_transformer_needs_no_mask():
    masks = {"src_mask": ~np.tri(4, dtype=bool), "tgt_mask": ~np.tri(3, dtype=bool)}
    masks["memory_mask"] = ~np.tri(3, 4, dtype=bool)
    flags = {f"{name}_is_causal": True for name in ("src", "tgt", "memory")}
    assert_layers_agree(
        "Transformer",
        (4, 2, 2, 2, 5, 0.0, "gelu"),
        {"batch_first": True},
        lambda layer, *x: layer(*x, **flags),
        lambda layer, *x: layer(*x, **as_tensors(masks)),
        normal(2, 4, 4),
        normal(2, 3, 4),
    )


@given(
    st.sampled_from([1, 2, 4]),
    st.sampled_from([2, 3, 5]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([None, bool, float, "causal", "empty row"]),
)
def test_scaled_dot_product_attention(groups, source, scale, kind):
    options = {"scale": scale, "enable_gqa": True, "is_causal": kind == "causal"}
    if kind in (bool, float):
        options["attn_mask"] = mask(kind, 2, 1, 3, source)
    elif kind == "empty row":
        options["attn_mask"] = np.tri(3, source, -1, dtype=bool)
    assert_agrees(
        lambda *x: nn.functional.scaled_dot_product_attention(*x, **options),
        lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, **as_tensors(options)),
        normal(2, 4, 3, 6),
        normal(2, groups, source, 6),
        normal(2, groups, source, 2),
    )


def test_half_split_rotary_embedding_is_llamas():
    x, positions = normal(2, 2, 3, 8).astype(np.float32), np.array([[0, 1, 2], [9, 4, 70]])
    table = modeling_llama.LlamaRotaryEmbedding(LlamaConfig(hidden_size=16, num_attention_heads=2))
    tensor = torch.tensor(x)
    turns = table(tensor, torch.tensor(positions))
    expected, _ = modeling_llama.apply_rotary_pos_emb(tensor, tensor, *turns)
    np.testing.assert_allclose(nn.RotaryEmbedding(8)(x, positions), expected, atol=1e-5)


def test_interleaved_rotary_embedding_is_gptjs():
    x = normal(2, 5, 3, 8).astype(np.float32)
    sin, cos = modeling_gptj.create_sinusoidal_positions(5, 8)[None].chunk(2, -1)
    expected = modeling_gptj.apply_rotary_pos_emb(torch.tensor(x), sin, cos)
    layer = nn.RotaryEmbedding(8, interleaved=True, seq_dim=1)
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)
