"""`summary`, `capture` and `find_nonfinite` beside PyTorch's counter and hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch import nn as T
from torch.utils.flop_counter import FlopCounterMode

import embrax as ex
from tests.parity.interop.support import close
from tests.support import layer_rows


def counted(build, example):
    """PyTorch's FLOPs for each module, by its path. Nothing is computed."""
    with torch.device("meta"):
        module = build().eval()
    with FlopCounterMode(display=False) as counter:
        module(example.to("meta"))
    return {k.partition(".")[2]: sum(x.values()) for k, x in counter.get_flop_counts().items()}


def test_resnet_18_has_torchs_flops():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    images = torch.zeros(2, 3, 224, 224)
    theirs = counted(lambda: transformers.ResNetForImageClassification(config), images)
    ours = layer_rows(ex.summary(ex.models.ResNet(18), images.numpy()))
    assert ours["(model)"][1:] == ("(2, 1000)", theirs[""])
    for index in range(4):
        assert ours[f"layer{index + 1}"][2] == theirs[f"resnet.encoder.stages.{index}"]


@pytest.mark.parametrize("length", [16, 1024])
def test_gpt_2_has_torchs_flops(length):
    config, ids = transformers.GPT2Config(attn_implementation="eager"), np.zeros((2, length), int)
    theirs = counted(lambda: transformers.GPT2LMHeadModel(config), torch.tensor(ids))
    ours = layer_rows(ex.summary(ex.models.GPT2(), ids))
    assert ours["(model)"][1:] == (f"(2, {length}, 50257)", theirs[""])
    for path in ("h.0", "h.11.attn", "h.7.mlp.c_fc"):
        assert ours[path][2] == theirs[f"transformer.{path}"]


class Block(T.Module):
    """With `offset=0` only its gradient is NaN, and with `offset=-1` its output is too."""

    def __init__(self):
        super().__init__()
        self.fc = T.Linear(3, 3)
        self.register_buffer("offset", torch.ones(()))

    def forward(self, x):
        y = self.fc(x)
        y += torch.sqrt(y * 0 + self.offset)
        return {"next": y.tanh().view(-1, 3), "side": y.sum(), "unused": y.cos(), "rows": len(x)}


class Net(T.Module):
    def __init__(self):
        super().__init__()
        self.blocks = T.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for block in (*self.blocks, self.blocks[0]):
            found = block(x)
            x = found["next"] * found["side"].sin() + x
        return x


X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def net():
    return ex.from_torch(Net(), X)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("is_backward", [False, True])
def test_a_fault_in_each_converted_block_in_turn_is_found(net, index, is_backward):
    model = ex.replace(net, {f"blocks.{index}.offset": jnp.float32(0 if is_backward else -1)})
    found = ex.find_nonfinite(lambda model, x: model(x) ** 2, model, X)
    assert (found.layer, found.is_backward) == (f"blocks.{index} (Block)", is_backward)


def test_a_converted_block_s_output_keeps_its_structure_and_each_call(net):
    _, inner = ex.capture(net, "blocks.*")(X)
    assert list(inner) == ["blocks.0", "blocks.1", "blocks.2", "blocks.0#2"]
    y = net.blocks[0].fc(X) + 1
    close(inner["blocks.0"]["next"], torch.tensor(np.tanh(y)))
    close(inner["blocks.0"]["side"], torch.tensor(float(y.sum())))
    assert inner["blocks.0"]["unused"] is None


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 2], layer_type="basic"
    )
    module = transformers.ResNetForImageClassification(config)
    return module, torch.randn(2, 3, 32, 32), "resnet.encoder.stages.1.layers.0"


def bert():
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, hidden_dim=8, n_layers=2, n_heads=2)
    module = transformers.DistilBertForSequenceClassification(config)
    return module, torch.randint(9, (2, 5)), "distilbert.transformer.layer.0"


@pytest.mark.parametrize("make", [resnet, bert])
def test_a_converted_block_has_the_output_gradient_and_shape_that_a_hook_sees(make):
    theirs, example, path = make()
    ours, seen = ex.from_torch(theirs.eval(), example), []
    theirs.get_submodule(path).register_forward_hook(lambda *given: seen.append(given[2]))
    (expected,) = torch.autograd.grad(theirs(example).logits[:, 1].sum(), seen)

    def score(zeros):
        output, inner = ex.capture(ours, add={path: zeros})(example.numpy())
        return output.logits[:, 1].sum(), inner[path]

    grads, output = jax.jit(jax.grad(score, has_aux=True))(jnp.zeros(expected.shape))
    close(output, seen[0])
    close(grads / abs(grads).max(), expected / expected.abs().max())
    kind = type(theirs.get_submodule(path)).__name__
    row = layer_rows(ex.summary(ours, example.numpy()))[path]
    assert row[:2] == (kind, str(tuple(expected.shape)))
