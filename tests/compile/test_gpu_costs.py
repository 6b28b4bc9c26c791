"""What a GPU's compiler can show of attention, the fused loss and generation."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import embrax as ex
from embrax import nn
from embrax.kernels import attention, select
from embrax.kernels.cuda import cudnn
from embrax.models.generation.choice import Choice, choose
from embrax.nn import functional as F
from embrax.train.collectives import _NAME, _OPERATION, _bytes_of


@functools.cache
def h100():
    return NamedSharding(Mesh(ex.virtual_devices("h100:1"), "device"), PartitionSpec())


def on_h100(shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=h100())


def bytes_moved(text):
    """What the kernels of a program without loops read and write."""
    operations = _OPERATION.findall(text[text.index("\nENTRY") :])
    sizes = {name: _bytes_of(shape) for name, shape, *_ in operations}
    assert "while" not in {opcode for _, _, opcode, *_ in operations}
    return sum(
        sizes[name] + sum(map(sizes.get, _NAME.findall(operands)))
        for name, _, opcode, operands, _ in operations
        if opcode in ("fusion", "custom-call", "copy")
    )


def compiled(function, *arrays):
    return jax.jit(function).lower(*arrays).compile({"xla_gpu_enable_triton_gemm": False})


@pytest.mark.parametrize("length", [256, 250])
@pytest.mark.parametrize("option", ["attention_mask", "segment_ids"])
def test_a_llama_s_padding_and_documents_go_to_cudnn(monkeypatch, option, length):
    """Without a card, cuDNN's calls can be lowered but not compiled."""
    monkeypatch.setattr(cudnn, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91200)
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    lazy = ex.models.Llama(num_hidden_layers=1, vocab_size=64, intermediate_size=64, **sizes)
    shapes = jax.eval_shape(ex.cast(lazy, jnp.bfloat16).init, jax.random.key(0))
    model, ids = (
        jax.tree.map(lambda x: on_h100(x.shape, x.dtype), shapes),
        on_h100((2, length), "i4"),
    )
    gradient = jax.jit(jax.grad(lambda model, ids, x: model.loss(ids, **{option: x})))
    text = gradient.lower(model, ids, ids).as_text()
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in text
    assert "triton" not in text


def test_without_a_kernel_dropout_s_backward_pass_moves_fewer_bytes_than_jax_s(monkeypatch):
    monkeypatch.setitem(select._ATTENTION_KERNELS, "cuda", ())

    def moved():
        def loss(qkv, key):
            heads = F.scaled_dot_product_attention(*qkv, dropout_p=0.1, is_causal=True, rng=key)
            return jnp.sin(heads).sum()

        given = (
            [on_h100((16, 12, 1024, 64), jnp.bfloat16)] * 3,
            on_h100((), jax.random.key(0).dtype),
        )
        return bytes_moved(compiled(jax.grad(loss), *given).as_text())

    ours = moved()
    monkeypatch.setattr(attention, "blockwise_backward", lambda *_: None)
    jax.clear_caches()
    assert ours < 0.95 * moved()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("count", [8, 64])
def test_the_fused_loss_sends_the_head_once_and_its_gradient_once(count, reduction):
    def loss(head, batch):
        return F.linear_cross_entropy(batch[0], head.weight, batch[1], reduction=reduction).mean()

    head, strategy = nn.Linear(4096, 128256, False), ex.Sharded(ex.virtual_devices(f"h100:{count}"))
    shapes = ((count, 8192, 4096), jnp.bfloat16), ((count, 8192), jnp.int32)
    batch = [jax.ShapeDtypeStruct(*x) for x in shapes]
    found = ex.estimate(head, optax.sgd(1), loss, batch, strategy, autocast=jnp.bfloat16)
    # The weight and its gradient have at most four bytes a value each.
    assert 2 * 4096 * 128256 < found.sent_bytes <= 8.1 * 4096 * 128256
    assert found.temporary_bytes < 12e9


def test_a_token_s_attention_has_no_scores_for_the_whole_cache():
    shapes = jax.eval_shape(lambda: nn.KVCache.empty(2, 4, 32768, 64, jnp.bfloat16))
    cache = jax.tree.map(lambda x: on_h100(x.shape, x.dtype), shapes)
    text = compiled(
        lambda cache, x: cache.attend(x, x, x), cache, on_h100((2, 4, 1, 64), jnp.bfloat16)
    ).as_text()
    assert re.search(r"f32\[2,4,(1,)?2048\]", text)
    assert not re.search(r"f32\[2,4,(1,)?32768", text)


def test_top_p_sorts_nothing():
    sample = functools.partial(choose, choice=Choice(1.0, 0.9), top_k=None)
    scores, key = on_h100((8, 128256), jnp.float32), on_h100((), jax.random.key(0).dtype)
    text = jax.jit(sample).lower(scores, key).as_text()
    assert not re.search("stablehlo.sort|top_k|topk", text)
